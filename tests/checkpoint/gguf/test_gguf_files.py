"""Reading a GGUF file, and refusing one that is damaged, foreign or unsupported."""

import json
import os
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.gguf_files import llama_contents

from stoker.checkpoint.generation import GenerationDefaults
from stoker.checkpoint.gguf.names import models_among
from stoker.checkpoint.gguf.parts import open_local
from stoker.checkpoint.gguf.tensors import QUANTIZED_TYPES, stored_view
from stoker.checkpoint.loader import locate, locate_tokenizer
from stoker.checkpoint.quantize import find_grid
from stoker.protocol.errors import StokerError
from stoker.text.renderer import Renderer

QUERY = "model.layers.1.self_attn.q_proj.weight"


def views_of(path):
    return locate(str(path))._read_views()


def refusal(path):
    with pytest.raises(StokerError) as caught:
        views_of(path)
    return str(caught.value)


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales may be infinite
def test_any_rows_of_any_type_are_those_of_the_whole_tensor(name, changed):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    shape = (3, 5, 512 // block_size * block_bytes)
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    part = open_local(changed(tensors={"x": (data, Type[name])}))
    view = stored_view("x", part.header.entries["x"], part.name, part.size, part.read)
    assert view.shape == (3, 5, 512) and view.bits == 8 * data.size / (3 * 5 * 512)
    whole = gguf.dequantize(data, Type[name])
    experts, rows, columns = slice(1, 3), slice(2, 4), slice(100, 300)
    for index in (), (experts,), (experts, rows), (experts, rows, columns):
        np.testing.assert_array_equal(view.read(index), whole[index])


def test_any_run_of_rows_is_the_checkpoints(tiny_gguf, tiny_llama):
    actual, expected = views_of(tiny_gguf), views_of(tiny_llama)
    assert actual.keys() == expected.keys()
    for name, view in expected.items():
        assert actual[name].bits is None
        for rows in slice(0, view.shape[0]), slice(5, 6), slice(17, 50):
            np.testing.assert_array_equal(actual[name].read((rows,)), view.read((rows,)), name)


def test_a_permuted_matrix_keeps_its_bits(changed):
    views = views_of(changed(kind="Q4_0"))
    assert views[QUERY].bits == 4.5 and views["model.norm.weight"].bits is None


def test_stop_tokens_sampling_defaults_and_named_templates(changed, caplog):
    stored = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.05, "mirostat": 2}
    metadata = {f"general.sampling.{key}": value for key, value in stored.items()} | {
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.eom_token_id": 8,
        "tokenizer.ggml.suppress_tokens": [9],
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    checkpoint = locate(str(changed(metadata)))
    defaults = GenerationDefaults.read(checkpoint, 403, None)
    assert defaults.eos_token_ids == {0, 2, 7, 8}  # 0 is <|endoftext|>, which is known by its text
    assert defaults.sampling == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert defaults.suppressed_ids == (9,)
    assert "not used: ['mirostat']" in caplog.text
    templates = Renderer.load(checkpoint.tokenizer_folder).tokenizer.config["chat_template"]
    assert [each["name"] for each in templates] == ["default", "tool_use"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "is a web page"),
        (b"tjgg\3\0\0\0" + bytes(64), "GGML's format"),
        (b"PK\3\4" + bytes(64), "is not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(64), "GGUF version 1"),
        (b"GGUF\0\0\0\3" + bytes(64), "big-endian"),
        (b"GGUF\3\0\0\0" + bytes(16), "lacks general.architecture"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(data, message, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(data)
    assert message in refusal(path) and str(path) in refusal(path)


def test_a_file_that_is_cut_anywhere_is_said_to_be(tiny_gguf, tmp_path):
    data = tiny_gguf.read_bytes()
    for size in 3, 20, 30, 100, 2000, 9000, len(data) // 2, len(data) - 1:
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        assert "is cut off" in refusal(path), size


def test_a_file_that_shrinks_while_it_is_read(changed):
    views = views_of(path := changed())
    os.truncate(path, 20_000)
    with pytest.raises(StokerError, match="is cut off"):
        views[QUERY].read_all()


def string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize("count", [2**21, 2**40, 2**64 - 1])
@pytest.mark.parametrize(
    "header",
    [
        lambda n: struct.pack("<QQ", n, 0),
        lambda n: struct.pack("<QQQ", 0, 1, n),
        lambda n: struct.pack("<QQ", 0, 1) + string(b"k") + struct.pack("<IIQ", 9, 0, n),
        lambda n: struct.pack("<QQ", 0, 1) + string(b"k") + struct.pack("<IIQ", 9, 8, n),
        lambda n: struct.pack("<QQ", 0, 1) + string(b"k") + struct.pack("<IIQQ", 9, 8, 2, n),
        lambda n: struct.pack("<QQ", 1, 0) + string(b"t") + struct.pack("<I", min(n, 2**32 - 1)),
    ],
    ids=["tensors", "key", "bytes", "strings", "string", "axes"],
)
def test_a_count_sizes_no_allocation(header, count, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + header(count) + bytes(99))
    tracemalloc.start()
    message = refusal(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "download it again" in message and peak < 2**20


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, "the GGUF architecture rwkv7 is not supported"),
        ({"general.architecture": "clip"}, "an mmproj file"),
        ({"general.type": "adapter"}, "a LoRA adapter in GGUF"),
        ({"prism.hadamard.version": 1}, "rotated weights"),
        ({"tokenizer.ggml.pre": "viking"}, "the pre-tokenizer 'viking' is not supported"),
        ({"tokenizer.ggml.pre": None}, "does not say how its tokenizer splits text"),
        ({"tokenizer.ggml.model": "rwkv"}, "the tokenizer model 'rwkv' is not supported"),
        ({"tokenizer.ggml.tokens": None}, "has no tokenizer"),
        ({"tokenizer.ggml.merges": ["no such"]}, "the merge 'no such' is not of its tokens"),
        ({"tokenizer.ggml.add_bos_token": True}, "has no bos_token"),
        ({"llama.block_count": 2**30}, "block_count is 1073741824, but at most 1024"),
        ({"llama.block_count": 1}, "the tensor blk.1."),
        ({"llama.context_length": "long"}, "context_length must be a positive integer"),
        ({"llama.attention.key_length": 48}, "which does not fit the metadata"),
        ({"llama.rope.scaling.type": "spiral"}, "the rope scaling 'spiral' is not supported"),
        ({"general.sampling.top_p": 7.0}, "a sampling default is invalid"),
    ],
)
def test_unsupported_metadata_is_refused_by_name(metadata, message, changed):
    assert message in refusal(changed(metadata))


def test_a_tensor_that_would_go_unused_is_refused(changed):
    path = changed(tensors={"blk.0.attn_q.scale": np.ones(1, np.float32)})
    assert "the tensor blk.0.attn_q.scale is not supported" in refusal(path)


@pytest.mark.parametrize(("type_id", "name"), [(40, "NVFP4"), (31, "Q4_0_4_4"), (139, "139")])
def test_another_type_is_refused_by_name(type_id, name, changed):
    data = (path := changed()).read_bytes()
    entry = string(b"output_norm.weight") + struct.pack("<IQ", 1, 128)
    path.write_bytes(data.replace(entry + bytes(4), entry + struct.pack("<I", type_id)))
    assert f"output_norm.weight has the type {name}" in refusal(path)


def test_any_part_of_a_split_file_stands_for_the_whole(changed, tiny_llama, tmp_path):
    first = changed(split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for given in first, parts[2], tmp_path:
        assert locate(str(given)).weight_files == parts
        assert views_of(given).keys() == views_of(tiny_llama).keys()
    renamed = parts[1].rename(tmp_path / "alone.gguf")
    assert f"{parts[1]}, a part of the split model" in refusal(first)
    assert "its name must end in -00002-of-00003.gguf" in refusal(renamed)


def test_a_folder_gives_its_only_model_or_the_one_with_the_tag(tiny_gguf, tiny_llama, tmp_path):
    def found(given):
        return locate(given).weight_files[0].name

    shutil.copy(tiny_llama / "config.json", tmp_path)
    for name in "m.Q4_K_M.GGUF", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "._m.Q4_K_M.gguf":
        (tmp_path / name).symlink_to(tiny_gguf)
    assert found(str(tmp_path)) == "m.Q4_K_M.GGUF"
    (tmp_path / "m.Q8_0.gguf").symlink_to(tiny_gguf)
    assert found(f"{tmp_path}:q8_0") == "m.Q8_0.gguf"
    assert refusal(tmp_path).endswith(f"as in {tmp_path}:Q4_K_M from Q4_K_M, Q8_0")
    assert "has no GGUF file for Q4_K;" in refusal(f"{tmp_path}:Q4_K")
    shutil.copy(tiny_llama / "model.safetensors", tmp_path)
    assert found(str(tmp_path)) == "model.safetensors"


def test_a_file_without_the_suffix_and_one_that_is_not_there(tiny_gguf, tmp_path):
    (blob := tmp_path / "sha256:0123").symlink_to(tiny_gguf)
    assert locate(str(blob)).is_gguf
    assert "there is no file absent.gguf" in refusal("absent.gguf")


def test_the_small_files_are_made_once_and_again_for_a_changed_file(changed, tmp_path, monkeypatch):
    path, cache = changed(), str(tmp_path / "cache")
    first = locate(str(path), cache_dir=cache)
    assert first.folder.is_relative_to(cache)
    with monkeypatch.context() as patch:
        patch.setattr("stoker.checkpoint.gguf.small_files.tokenizer_json", None)
        again = locate(str(path), cache_dir=cache)
    assert (again.folder, again.quick_digest()) == (first.folder, first.quick_digest())
    assert locate(str(first.folder)).weight_files == [path]  # as a host gives it back
    os.utime(first.folder, (0, 0))
    second = locate(str(changed({"llama.context_length": 64})), cache_dir=cache)
    assert second.config.get("max_position_embeddings") == 64
    assert list(second.folder.parent.iterdir()) == [second.folder]
    (second.folder / "stoker_gguf.json").write_text(json.dumps({"version": 2}))
    assert "is not of version 1" in refusal(second.folder)


def test_a_cache_that_cannot_be_written_is_done_without(tiny_gguf, tiny_llama, caplog):
    checkpoint = locate(str(tiny_gguf), cache_dir=str(tiny_gguf / "cache"))
    metadata, _ = llama_contents(tiny_llama)
    assert checkpoint.config.get("hidden_size") == metadata["llama.embedding_length"]
    assert "kept only for this run" in caplog.text


@pytest.mark.parametrize(("stored", "gain"), [(0.878, None), (1.25, 1.25)])
def test_a_yarn_factor_that_transformers_ignores_is_ignored(stored, gain, changed):
    scaling = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": stored}
    path = changed({f"llama.rope.scaling.{key}": value for key, value in scaling.items()})
    assert locate(str(path)).config.section("rope_parameters").get("attention_factor") == gain


def test_turn_marks_that_were_exported_as_ordinary_tokens_stay_whole_and_stop(changed):
    types = {"tokenizer.ggml.token_type": [1] * 400 + [5] * 3, "tokenizer.ggml.eos_token_id": 0}
    checkpoint = locate(str(changed(types)))
    assert GenerationDefaults.read(checkpoint, 403, None).eos_token_ids == {0, 2}
    tokenizer = Renderer.load(checkpoint.tokenizer_folder).tokenizer
    assert tokenizer.encode("<|im_start|><|im_end|>", add_special_tokens=False) == [1, 2]


def test_which_files_of_a_repository_are_models():
    files = ["m-q4_k_m.gguf", "m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf"]
    files += ["m-Q5_K_M-imatrix.gguf", "m-imatrix.gguf", "m-bf16-imatrix.gguf", "mmproj-F16.gguf"]
    assert models_among(files) == ["m-Q5_K_M-imatrix.gguf", "m-q4_k_m.gguf"]


def test_a_folder_that_has_a_tokenizer_gives_it_to_a_router(changed, tiny_llama, tmp_path):
    changed(name="one.gguf"), changed(name="other.gguf")
    shutil.copy(tiny_llama / "tokenizer.json", tmp_path)
    assert locate_tokenizer(str(tmp_path)) == tmp_path


def test_a_cache_entry_that_lost_a_file_is_made_again(changed):
    path = str(changed())
    (locate(path).tokenizer_folder / "tokenizer.json").unlink()
    assert (locate(path).tokenizer_folder / "tokenizer.json").exists()


def test_a_file_that_is_replaced_while_it_is_read(changed):
    views = views_of(path := changed())
    changed(name="new.gguf", kind="F16").replace(path)
    with pytest.raises(StokerError, match="was replaced"):
        views[QUERY].read((slice(0, 1),))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q4_K", "Q3_K", "Q2_K"])
def test_these_types_lie_on_a_grid_that_openvino_keeps(name):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    data = np.random.default_rng(0).integers(0, 256, (512 // block_size * 8, block_bytes), np.uint8)
    start = {"Q3_K": -2, "Q2_K": -4}.get(name, 0) % block_bytes  # of a block's float16 scales
    data[:, start : start + (2 if name in ("Q4_0", "Q3_K") else 4)] = 0x20
    values = gguf.dequantize(data.reshape(8, -1), Type[name])
    grid = find_grid(values, 16)
    again = grid.codes * grid.steps.repeat(16, 1) + grid.lowest.repeat(16, 1)
    np.testing.assert_allclose(again, values, atol=1e-6 * abs(values).max())
