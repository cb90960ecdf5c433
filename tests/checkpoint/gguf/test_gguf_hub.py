"""ORG/REPO:TAG, against a hub on loopback."""

import pytest
from huggingface_hub import constants
from support.hub import MODEL, serve_hub, use_hub

from stoker.checkpoint.loader import locate
from stoker.protocol.errors import StokerError

NAMES = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-UD-Q2_K.gguf", "m-Q2_K.gguf", "m-BF16.gguf"]
OTHERS = ["mtp-m-Q4_K_M.gguf", "m-imatrix.gguf"]


@pytest.fixture
def hub(tiny_gguf, changed, tmp_path, monkeypatch):
    first = changed(name="Q8_0/m-Q8_0.gguf", kind="Q8_0", split_max_tensors=12)
    with serve_hub(tiny_gguf.parent) as hub:
        files = hub.revisions["main"] = dict.fromkeys(NAMES + OTHERS, tiny_gguf.read_bytes())
        files |= {f"Q8_0/{path.name}": path.read_bytes() for path in first.parent.iterdir()}
        use_hub(hub, tmp_path / "hub", monkeypatch)
        monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr("stoker.checkpoint.gguf.parts._FIRST_REQUEST_BYTES", 4096)
        yield hub


@pytest.fixture
def vision_hub(hub, smol_gguf, mmproj):
    towers = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-m-F32.gguf.txt", "mmproj-Q8_0.gguf"]
    hub.revisions["main"] = dict.fromkeys(towers, mmproj().read_bytes())
    hub.revisions["main"] |= dict.fromkeys([*NAMES, "Q8_0/m-Q8_0.gguf"], smol_gguf.read_bytes())
    return hub


def fetched(name, revision=None, **options):
    checkpoint = locate(name, revision, **options)
    checkpoint.fetch_weights()
    assert "model.norm.weight" in checkpoint.tensors()
    return [path.name for path in checkpoint.weight_files]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_s", "m-Q4_K_S.gguf"),
        (":Q2_K", "m-Q2_K.gguf"),
        (":UD-Q2_K", "m-UD-Q2_K.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_only_the_tagged_file_is_downloaded(hub, tag, file):
    assert fetched(MODEL + tag) == hub.downloads == [file]


def test_a_split_model_in_a_subfolder(hub):
    assert fetched(f"{MODEL}:Q8_0") == [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert len(hub.downloads) == 2


@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_config_and_the_tokenizer_need_only_the_header(hub, has_ranges, tiny_gguf):
    hub.has_ranges = has_ranges
    remote, local = locate(f"{MODEL}:Q4_K_M"), locate(str(tiny_gguf))
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        assert (remote.folder / name).read_text() == (local.folder / name).read_text()
    assert not remote.weight_files[0].exists()
    if has_ranges:
        assert not hub.downloads and 0 < hub.range_bytes < tiny_gguf.stat().st_size / 20


def test_a_config_beside_gguf_files_is_passed_over_but_safetensors_are_not(hub, tiny_llama):
    hub.revisions["main"]["config.json"] = (tiny_llama / "config.json").read_bytes()
    assert locate(MODEL).is_gguf
    hub.revisions["main"]["model.safetensors"] = b""
    assert not locate(MODEL).is_gguf


def test_a_processors_files_are_downloaded_but_not_needed_offline(hub, monkeypatch):
    names = ["preprocessor_config.json", "processor_config.json"]
    hub.revisions["main"] = dict.fromkeys(["config.json", *names], b"{}")
    folder = locate(MODEL).folder
    for name in names:
        (folder / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL).folder == folder


@pytest.mark.parametrize("tag", ["Q5_K_M", "F16", "Q4_K"])
def test_a_missing_tag_lists_the_choices(hub, tag):
    choices = "from Q8_0, BF16, Q2_K, Q4_K_M, Q4_K_S, UD-Q2_K"
    with pytest.raises(StokerError, match=f"has no GGUF file for {tag}; .* {choices}$"):
        locate(f"{MODEL}:{tag}")


def test_what_was_downloaded_is_served_offline(hub, monkeypatch):
    hub.revisions["old"] = {"old-Q6_K.gguf": hub.revisions["main"][NAMES[0]]}
    asked = [(f"{MODEL}:Q8_0", None), (MODEL, None), (f"{MODEL}:Q6_K", "old")]
    online = [fetched(*each) for each in asked]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [fetched(*each) for each in asked] == online
    for name, revision in (f"{MODEL}:BF16", None), (f"{MODEL}:Q8_0", "old"):
        with pytest.raises(StokerError, match="offline mode is on"):
            locate(name, revision)


def test_a_mirror_without_a_listing_needs_the_files_name(hub):
    hub.is_mirror = True
    with pytest.raises(StokerError, match=rf"name one, as in {MODEL}:FILE\.gguf"):
        locate(f"{MODEL}:Q4_K_M")
    assert fetched(f"{MODEL}:m-Q4_K_M.gguf") == ["m-Q4_K_M.gguf"]


def test_a_gated_or_damaged_file_fails_before_it_is_downloaded(hub):
    hub.revisions["main"][NAMES[0]] = hub.revisions["main"][NAMES[0]][:-100]
    with pytest.raises(StokerError, match=rf"{MODEL}:m-Q4_K_M\.gguf is cut off"):
        locate(MODEL)
    hub.token = "secret"
    with pytest.raises(StokerError, match="is gated"):
        locate(f"{MODEL}:BF16")
    assert not hub.downloads


def test_one_tower_is_downloaded_with_the_weights_and_then_served_offline(vision_hub, monkeypatch):
    assert locate(f"{MODEL}:Q8_0").config.get("model_type") == "idefics3"
    assert not vision_hub.downloads
    assert fetched(f"{MODEL}:Q8_0") == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert vision_hub.downloads == ["Q8_0/m-Q8_0.gguf", "mmproj-F16.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(f"{MODEL}:Q8_0") == ["m-Q8_0.gguf", "mmproj-F16.gguf"]


def test_a_model_that_was_downloaded_without_its_tower_is_served_offline(vision_hub, monkeypatch):
    assert fetched(MODEL, mmproj=False) == vision_hub.downloads == ["m-Q4_K_M.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(MODEL) == ["m-Q4_K_M.gguf"]


def test_a_named_tower_is_in_the_repository_or_on_this_machine(vision_hub, mmproj):
    name = f"{MODEL}:m-Q4_K_M.gguf"
    vision_hub.is_mirror = True
    assert fetched(name, mmproj="mmproj-Q8_0.gguf")[1] == "mmproj-Q8_0.gguf"
    with pytest.raises(StokerError, match=r"has no mmproj-Q2_K\.gguf on the hub"):
        locate(name, mmproj="mmproj-Q2_K.gguf")
    local = str(mmproj("own.gguf"))
    assert fetched(name, mmproj=local)[1] == "own.gguf"
    assert vision_hub.downloads == ["m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"]
    before = locate(name, mmproj=local).quick_digest()
    mmproj("own.gguf", seed=1)
    assert locate(name, mmproj=local).quick_digest() != before
