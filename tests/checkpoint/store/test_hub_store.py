"""Pulling, listing and removing models in the Hub's cache, against a hub on loopback."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from safetensors.numpy import load_file
from support.adapters import save_adapter
from support.gguf_files import idefics3_contents, llama_contents, with_tokens, write_gguf
from support.hub import MODEL
from support.steps import open_backend
from support.tiny import save_tiny_checkpoint

from stoker.checkpoint import store
from stoker.checkpoint.loader import locate
from stoker.checkpoint.store import details
from stoker.models import ENCODERS, LANGUAGE_FAMILIES
from stoker.protocol.errors import StokerError

WEIGHTS = "model.safetensors"


def names():
    return sorted(model.name for model in store.list_stored())


def stored_weights(name=MODEL):
    with store.offline():
        checkpoint = locate(name)
        checkpoint.fetch_weights()
    return checkpoint.weight_files[0].read_bytes()


def bytes_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files)


def pull_half(hub, monkeypatch, name=MODEL):
    """Stops as Ctrl-C would, once some of the weights have come."""

    def interrupt(event):
        if event.total and event.completed > event.total / 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("stoker.checkpoint.store.download._REPORT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        store.pull(name, interrupt)
    hub.range_bytes = 0


@pytest.fixture
def files(hub):
    return hub.revisions["main"]


@pytest.fixture
def with_ggufs(files, ggufs):
    files |= {path.name: path.read_bytes() for path in ggufs.values()}


def test_the_store_knows_the_families_that_load():
    assert {each for f in LANGUAGE_FAMILIES for each in f.model_types} == details.DECODER_TYPES
    assert set(ENCODERS) == details.ENCODER_TYPES


def test_a_pull_brings_only_what_serves_and_the_library_finds_it(hub, files, tiny_llama, tmp_path):
    wanted = dict(files)
    files |= {"pytorch_model.bin": b"x", "modeling.py": b"x"}
    events = []
    model = store.pull(MODEL, events.append)
    assert store.list_stored() == [model]
    assert model.size == sum(map(len, wanted.values()))
    assert model.num_parameters == sum(t.size for t in load_file(tiny_llama / WEIGHTS).values())
    assert (model.name, model.task, model.quantization) == (MODEL, "generate", "F32")
    counts = [event.completed for event in events if event.file == WEIGHTS]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, len(files[WEIGHTS]))
    assert events[-1].status == "success"

    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    ((revision,),) = (each.revisions for each in scan.repos)
    assert not scan.warnings and revision.refs == {"main"}
    assert {each.file_name: each.file_path.read_bytes() for each in revision.files} == wanted

    hub.range_bytes, hub.downloads = 0, []
    assert store.pull(MODEL, events.append) == model
    assert not any("cannot" in event.status for event in events)
    assert (hub.range_bytes, hub.downloads) == (0, [])


@pytest.mark.parametrize("spelling", ["ACME/Tiny", f"{MODEL}:latest", f"https://hf.co/{MODEL}/"])
def test_a_name_as_people_type_it(spelling):
    model = store.pull(MODEL)
    assert store.find_stored(spelling) == store.pull(spelling) == model
    store.remove(spelling)
    assert names() == []


@pytest.mark.parametrize("name", ["", "../x", "a/b/c", "/etc", "acme/tiny model", "a/..", "*/*"])
def test_what_is_no_name_is_refused(name):
    store.pull(MODEL)
    with pytest.raises(StokerError, match="is not a model's name"):
        store.pull(name)
    with pytest.raises(StokerError, match="there is no model"):
        store.remove(name)
    assert names() == [MODEL]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_stopped_pull_is_not_listed_and_goes_on(hub, files, monkeypatch, has_ranges):
    pull_half(hub, monkeypatch)
    assert names() == []
    assert store.list_faults() == [store.why_not_served(MODEL)]
    assert f"`stoker pull {MODEL}` goes on" in store.why_not_served(MODEL)
    hub.has_ranges = has_ranges
    store.pull(MODEL)
    assert hub.range_bytes < len(files[WEIGHTS]) / 2
    assert stored_weights() == files[WEIGHTS] and store.list_faults() == []


def test_a_broken_connection_is_renewed_while_it_brings_bytes(hub, files):
    hub.max_range_bytes = 0
    with pytest.raises(StokerError, match="cannot be downloaded"):
        store.pull(MODEL)
    hub.max_range_bytes = len(files[WEIGHTS]) // 5
    store.pull(MODEL)
    assert stored_weights() == files[WEIGHTS]


def test_two_pulls_at_once_download_it_once(hub, files):
    with ThreadPoolExecutor(2) as pool:
        assert [model.name for model in pool.map(store.pull, [MODEL] * 2)] == [MODEL] * 2
    assert hub.range_bytes == len(files[WEIGHTS]) and stored_weights() == files[WEIGHTS]


def test_a_damaged_download_is_thrown_away(hub, files):
    whole = files[WEIGHTS]
    hub.etags[WEIGHTS], files[WEIGHTS] = hashlib.sha256(whole).hexdigest(), whole[:-4] + bytes(4)
    with pytest.raises(StokerError, match="arrived damaged"):
        store.pull(MODEL)
    assert names() == store.list_faults() == []
    files[WEIGHTS] = whole
    store.pull(MODEL)
    assert stored_weights() == whole


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_a_model_that_cannot_serve_or_fit_is_refused_before_its_weights(hub, files, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StokerError, match=f"{WEIGHTS} needs .* free"):
        store.pull(MODEL)
    hub.version = "2"
    files["config.json"] = json.dumps({"model_type": "gpt2"}).encode()
    with pytest.raises(StokerError, match="'gpt2' is not supported"):
        store.pull(MODEL)
    assert hub.range_bytes == 0 and WEIGHTS not in hub.downloads


def test_the_old_commit_serves_until_the_new_one_is_whole(hub, files, monkeypatch, tmp_path):
    old, old_weights = store.pull(MODEL), files[WEIGHTS]
    hub.version, files[WEIGHTS] = "2", old_weights[:-4] + bytes(4)
    pull_half(hub, monkeypatch)
    assert store.find_stored(MODEL) == old and stored_weights() == old_weights
    assert store.pull(MODEL).digest != old.digest and stored_weights() == files[WEIGHTS]
    assert store.remove(MODEL) > 2 * len(old_weights)
    assert not list((tmp_path / "hub").glob("models--*"))


def test_a_pull_that_cannot_look_for_a_newer_commit_says_so(hub, files):
    model = store.pull(MODEL)
    hub.refused = dict.fromkeys(files, 500)
    events = []
    assert store.pull(MODEL, events.append) == model
    assert "the Hub cannot be asked for a newer version" in [event.status for event in events]


def test_a_part_of_an_outdated_file_is_not_kept(hub, files, monkeypatch):
    pull_half(hub, monkeypatch)
    hub.version, files[WEIGHTS] = "2", files[WEIGHTS][:-4] + bytes(4)
    store.pull(MODEL)
    assert stored_weights() == files[WEIGHTS] and store.list_faults() == []


def test_a_model_in_shards_is_listed_only_when_it_is_whole(hub, tmp_path):
    folder = save_tiny_checkpoint(tmp_path / "shards", shard_size="600KB")
    hub.revisions["main"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    last = max(path.name for path in folder.glob("*.safetensors"))
    hub.refused = {last: 403}
    with pytest.raises(StokerError, match=f"refuses {last}"):
        store.pull(MODEL)
    assert names() == []
    assert "is not wholly downloaded" in store.list_faults()[0]
    hub.refused = {}
    assert store.pull(MODEL).size == bytes_under(folder) and store.list_faults() == []


def test_each_format_of_a_repository_is_a_model_of_its_own(with_ggufs, files, ggufs, tmp_path):
    for name in MODEL, f"{MODEL}:q8_0", f"{MODEL}:m-F32.gguf":
        store.pull(name)
    assert names() == [MODEL, f"{MODEL}:F32", f"{MODEL}:Q8_0"]
    with pytest.raises(StokerError, match="no GGUF file for Q2_K"):
        store.remove(f"{MODEL}:Q2_K")
    assert store.remove(MODEL) == len(files[WEIGHTS])
    with pytest.raises(StokerError, match="several GGUF models"):
        store.remove(MODEL)
    store.remove(f"{MODEL}:F32")
    assert names() == [f"{MODEL}:Q8_0"]
    assert stored_weights(f"{MODEL}:Q8_0") == ggufs["Q8_0"].read_bytes()
    store.remove(MODEL)
    assert not list((tmp_path / "hub").glob("models--*")) and bytes_under(tmp_path / "cache") == 0


@pytest.mark.parametrize("tag", ["", ":Q8_0"])
def test_an_unfinished_pull_can_be_removed(hub, with_ggufs, monkeypatch, tmp_path, tag):
    pull_half(hub, monkeypatch, MODEL + tag)
    assert f"`stoker pull {MODEL}{tag}`" in store.list_faults()[0]
    assert store.remove(MODEL + tag) > 0
    assert not list((tmp_path / "hub").glob("models--*"))


def test_removal_takes_its_packed_weights_and_leaves_all_else(hub, files, tiny_llama, tmp_path):
    hub.revisions["other"] = dict(files)
    files["pytorch_model.bin"] = b"of another program"
    store.pull(MODEL)
    kept = [
        huggingface_hub.hf_hub_download(MODEL, WEIGHTS, revision="other"),
        huggingface_hub.hf_hub_download(MODEL, "pytorch_model.bin"),
        huggingface_hub.hf_hub_download(MODEL, "config.json"),
    ]
    open_backend(tiny_llama, backend="native", threads=1, calibration=False)
    others = bytes_under(tmp_path / "cache")
    open_backend(MODEL, backend="native", threads=1, calibration=False)
    packed = bytes_under(tmp_path / "cache") - others
    assert store.remove(MODEL) == packed > 0  # the other branch shares the blob
    assert bytes_under(tmp_path / "cache") == others and names() == []
    assert all(map(os.path.exists, kept))


def test_a_vision_tower_comes_with_a_gguf_model_and_goes_with_the_last(hub, tiny_llama, tmp_path):
    metadata, tensors = llama_contents(tiny_llama)
    metadata |= with_tokens(metadata, "<image>", "<fake_token_around_image>")
    hub.revisions["main"] = {
        name: write_gguf(tmp_path / name, *contents).read_bytes()
        for name, contents in {
            "m-F32.gguf": (metadata, tensors),
            "m-F16.gguf": (metadata, tensors, "F16"),
            "mmproj-F16.gguf": idefics3_contents(128),
        }.items()
    }
    first, second = (store.pull(f"{MODEL}:{tag}") for tag in ("F32", "F16"))
    assert first.has_vision and second.has_vision
    store.remove(first.name)
    assert store.list_stored() == [second]
    assert store.remove(second.name) >= second.size
    assert not list((tmp_path / "hub").glob("models--*"))


def test_an_adapter_is_no_model(hub, tmp_path):
    save_adapter(tmp_path / "lora")
    hub.revisions["main"] = {path.name: path.read_bytes() for path in (tmp_path / "lora").iterdir()}
    with pytest.raises(StokerError, match="adapter"):
        store.pull(MODEL)
    assert names() == []
