"""Finding a local model's mmproj file, and what a faulty one does."""

import logging

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.gguf_files import idefics3_contents

from stoker.checkpoint.loader import locate, locate_tokenizer
from stoker.plugins.runner import gguf_folder
from stoker.protocol.errors import StokerError
from stoker.text.tokenizer import Tokenizer

MODEL = "smol-1B-Q4_K_M.gguf"
OTHER = "smol-1B-tuned-Q4_K_M.gguf"


@pytest.fixture
def model(smol_gguf, tmp_path, caplog):
    caplog.set_level(logging.INFO, "stoker")
    (tmp_path / MODEL).symlink_to(smol_gguf)
    return str(tmp_path / MODEL)


def tower_of(model, **options):
    _, *towers = locate(model, **options).weight_files
    return towers[0].name if towers else None


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        (["mmproj-model-f16.gguf"], 0),
        (["mmproj-model-f16-1B.gguf"], 0),
        (["mmproj-F32.gguf", "mmproj-Q8_0.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], 3),
        (["mmproj-Q8_0.gguf", "mmproj-F32.gguf", "._mmproj-F16.gguf"], 1),
        (["smol-1B-Q8_0.gguf", "mmproj-F16.gguf"], 1),
        (["mmproj-F16.gguf", "mmproj-Smol_1b-Q8_0.gguf"], 1),
        ([OTHER, "smol-1B-tuned.mmproj-f16.gguf", "smol-1B.mmproj-Q8_0.gguf"], 2),
        ([OTHER, "mmproj-smol-1B-tuned-F16.gguf"], None),
        ([OTHER, "mmproj-F16.gguf"], None),
        (["mmproj-large-F16.gguf"], None),
    ],
)
def test_the_tower_is_chosen_by_name_and_then_by_precision(names, taken, model, mmproj, caplog):
    for name in names:
        mmproj(name)
    assert tower_of(model) == (None if taken is None else names[taken])
    assert ("serves only text" if taken is None else names[taken]) in caplog.text
    assert not warnings(caplog)


def test_the_name_in_the_metadata_settles_what_the_files_names_do_not(model, mmproj, caplog):
    mmproj(metadata={"general.name": "Smol 1B Tuned"})
    assert tower_of(model) == "mmproj-F16.gguf"
    assert "though it is of 'Smol 1B Tuned' and the model is 'Smol 1B'" in warnings(caplog)[0]
    mmproj(OTHER)
    assert tower_of(model) is None
    mmproj("mmproj-Q8_0.gguf", {"general.name": "smol-1b"})
    assert tower_of(model) == "mmproj-Q8_0.gguf"


def test_a_tower_is_found_above_a_subfolder_for_a_type(smol_gguf, mmproj, tmp_path):
    mmproj()
    for folder in "Q8_0", "other":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}.gguf").symlink_to(smol_gguf)
    assert tower_of(f"{tmp_path}:Q8_0") == "mmproj-F16.gguf"
    assert tower_of(str(tmp_path / "other")) is None


FAULTS = {
    "the projector type 'ldp' is not supported": {"metadata": {"clip.projector_type": "ldp"}},
    "is for the architecture gemma3, not llama": {"metadata": {"clip.projector_type": "gemma3"}},
    "holds no vision tower": {"metadata": {"clip.has_vision_encoder": None}},
    "is not an mmproj file": {"metadata": {"general.architecture": "llama"}},
    "lacks patch_size": {"metadata": {"clip.vision.patch_size": None}},
    "image_std must hold positive": {"metadata": {"clip.vision.image_std": [1.0, 0.0, 1.0]}},
    "head_count does not divide": {"metadata": {"clip.vision.attention.head_count": 5}},
    "factor 3 does not divide": {"metadata": {"clip.vision.projector.scale_factor": 3}},
    "has 64 values a token, and the model takes 128": {"text_width": 64},
    "lacks the tensor v.post_ln.bias": {"tensors": {"v.post_ln.bias": None}},
    "v.post_ln.bias has shape": {"tensors": {"v.post_ln.bias": np.ones(8, np.float32)}},
    "v.class_embd is not supported": {"tensors": {"v.class_embd": np.ones(32, np.float32)}},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_tower_is_a_warning_unless_it_was_asked_for(cause, model, mmproj, caplog):
    path = mmproj(**FAULTS[cause])
    assert locate(model).config.get("model_type") == "llama"
    (warning,) = warnings(caplog)
    assert cause in warning and str(path) in warning
    with pytest.raises(StokerError, match=cause):
        locate(model, mmproj=str(path))


def test_a_tower_that_is_cut_off_or_gone_gives_way_to_the_next(model, mmproj, tmp_path, caplog):
    path = mmproj()
    path.write_bytes(path.read_bytes()[:-100])
    (tmp_path / "mmproj-BF16.gguf").symlink_to(tmp_path / "absent")
    mmproj("mmproj-Q8_0.gguf")
    assert tower_of(model) == "mmproj-Q8_0.gguf"
    cut, gone = warnings(caplog)
    assert "is cut off" in cut and "cannot read" in gone


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [({}, "the model's vocabulary lacks <"), ({"llama.pooling_type": 3}, "in an embedder")],
)
def test_a_model_of_the_same_width_may_take_no_images(metadata, cause, changed, mmproj, caplog):
    mmproj()
    assert tower_of(str(changed(metadata))) is None
    assert cause in warnings(caplog)[0]


def test_files_without_names_are_paired_when_both_are_given(smol_gguf, mmproj, tmp_path):
    (blob := tmp_path / "sha256-01").symlink_to(smol_gguf)
    tower = mmproj("sha256-02")
    assert tower_of(str(blob)) is None
    assert tower_of(str(blob), mmproj=str(tower)) == tower_of(str(blob), mmproj=tower.name)
    assert tower_of(str(blob), mmproj=tower.name) == tower.name


def test_a_tower_that_is_asked_for_must_exist_and_have_a_gguf_model(model, mmproj, tiny_llama):
    for name in "absent.gguf", "/absent.gguf", "~absent/a.gguf", "":
        with pytest.raises(StokerError, match="there is no mmproj file"):
            locate(model, mmproj=name)
    with pytest.raises(StokerError, match="goes with a GGUF model"):
        locate(str(tiny_llama), mmproj=str(mmproj()))


def test_what_wants_only_text_is_given_no_tower(model, mmproj):
    plain = locate(model).folder
    mmproj()
    paired = locate(model)
    assert locate(model, mmproj=False).folder == locate_tokenizer(model) == plain != paired.folder
    assert gguf_folder(model, None) == str(plain)
    assert locate(str(plain)).folder == plain
    assert locate(str(paired.folder)).weight_files == paired.weight_files


def test_another_tower_gives_other_digests(model, mmproj):
    def digests():
        checkpoint = locate(model)
        own = checkpoint.content_digest(), checkpoint.sample_digest(), checkpoint.quick_digest()
        return {checkpoint.folder, *own}

    mmproj()
    first = digests()
    assert digests() == first
    mmproj(seed=1)
    assert not digests() & first


def test_image_tokens_are_special_and_a_lost_settings_file_is_made_again(model, mmproj):
    mmproj()
    (locate(model).folder / "preprocessor_config.json").unlink()
    checkpoint = locate(model)
    assert (checkpoint.folder / "preprocessor_config.json").exists()
    ids = Tokenizer.read(checkpoint.tokenizer_folder).encode("<image>", add_special_tokens=False)
    assert ids == [checkpoint.config.get("image_token_id")]


def test_an_early_files_swapped_mlp_is_put_right_and_audio_is_passed_over(model, mmproj):
    _, tensors = idefics3_contents(128)
    changes = {"a.conv1d.0.weight": (np.ones(4, np.int32), Type.I32)}
    for suffix in "weight", "bias":
        up, down = (f"v.blk.0.ffn_{part}.{suffix}" for part in ("up", "down"))
        changes |= {up: tensors[down], down: tensors[up]}
    mmproj(tensors=changes)
    views = locate(model)._read_views()
    for own, stem in ("fc1", "ffn_up"), ("fc2", "ffn_down"):
        for suffix in "weight", "bias":
            view = views[f"model.vision_model.encoder.layers.0.mlp.{own}.{suffix}"]
            np.testing.assert_array_equal(view.read_all(), tensors[f"v.blk.0.{stem}.{suffix}"])
