"""Compiled graphs between starts. native/test_weight_cache.py has more of the disk's faults."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.embedders import save_pooled_model
from support.families import FAMILIES
from support.steps import open_backend, run_together
from support.tiny import random_tokens, rewrite, save_tiny_checkpoint
from support.vision import logits_of_a_chat, random_picture, save_vision_checkpoint

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.choice import load_backend
from stoker.backends.openvino import compiled
from stoker.backends.openvino.entries import Entries
from stoker.backends.openvino.nodes import parameter
from stoker.backends.openvino.runtime import opset, ov
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.models import describe_encoder, describe_model

PROMPT = random_tokens(45)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.backends.openvino.loading._LEAST_KEPT_BYTES", 0)
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one with each."""
    devices, compile_model = [], compiled._compile
    monkeypatch.setattr(compiled, "_compile", lambda *a: devices.append(a[1]) or compile_model(*a))
    return devices


def logits(folder, threads=1, **options):
    backend = open_backend(folder, backend="openvino", threads=threads, **options)
    return run_together(backend, [PROMPT], [40, 1])[0]


def first_row(folder, describe):
    checkpoint, config = locate(str(folder)), EngineConfig(model=str(folder), backend="openvino")
    backend = load_backend(config, checkpoint, describe(checkpoint.config), 64, 1)
    return backend.forward(StepBatch.from_chunks([Chunk(PROMPT, 0, [0], 1)])).to_array().copy()


def graphs(cache):
    return [path for path in cache.glob("weights-v1/*") if b"<net " in path.read_bytes()]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", {"kv_cache_dtype": "u8"}),
        ("llama3", {"weights": "float", "enable_lora": True}),
        ("gemma4-edge", {}),  # windows, borrowed caches and two sizes of head
        ("qwen4", {}),  # recurrence and sparse attention
    ],
)
def test_a_second_start_compiles_nothing(tmp_path, cache, compilations, family, options):
    folder = save_tiny_checkpoint(tmp_path / "model", **FAMILIES[family])
    assert np.array_equal(logits(folder, **options), logits(folder, **options))
    assert len(compilations) == 1


def test_nor_does_an_encoder(tmp_path, compilations):
    folder = save_pooled_model(tmp_path / "model")
    assert np.array_equal(*(first_row(folder, describe_encoder) for _ in range(2)))
    assert len(compilations) == 1


def test_nor_a_tower(tmp_path, compilations):
    folder, content = save_vision_checkpoint(tmp_path / "m", "idefics3"), [random_picture(24, 24)]
    # In float32: with fewer bits, the logits vary from run to run, imported or not.
    options = {"backend": "openvino", "threads": 1, "kv_cache_dtype": "f16"}
    first = logits_of_a_chat(folder, content, 1, **options)[2]
    assert len(compilations) > 2
    compilations.clear()
    second = logits_of_a_chat(folder, content, 1, **options)[2]
    assert np.array_equal(first, second) and not compilations


@pytest.mark.parametrize("weights", ["int8", "float"])
def test_weights_are_stored_once(tiny_llama, cache, weights):
    backend = open_backend(tiny_llama, backend="openvino", threads=1, weights=weights)
    (graph,) = (path.read_bytes() for path in graphs(cache))
    arrays = [
        each.data for matrix in backend._constants._matrices.values() for each in matrix.values()
    ]
    large = [data.tobytes() for data in arrays if len(data) >= 4096]
    assert graph.count(b'type="KeptConst"') == len(large) > 4
    assert not any(data in graph for data in large)


@pytest.mark.parametrize(
    ("family", "weights"), [("qwen3-moe", "float"), ("deepseek-v3", "float"), ("llama3", "int4")]
)
def test_what_cannot_be_kept_is_compiled_without_a_word(tmp_path, cache, caplog, family, weights):
    dense = {"first_k_dense_replace": 99} if family == "deepseek-v3" else {}
    logits(save_tiny_checkpoint(tmp_path / "model", **FAMILIES[family] | dense), weights=weights)
    assert not graphs(cache) and "WARNING" not in caplog.text


def test_no_stale_graph_is_imported(tiny_llama, tmp_path, compilations, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")

    def compiles(start=open_backend, **options):
        compilations.clear()
        start(folder, **{"backend": "openvino", "threads": 1} | options)
        return bool(compilations)

    def with_scaled_logits(folder, **options):
        checkpoint = locate(str(folder))
        model = replace(describe_model(checkpoint.config), logit_scale=0.5)
        config = EngineConfig(model=str(folder), backend="openvino")
        load_backend(config, checkpoint, model, model.default_len, 1)

    assert compiles() and not compiles()
    for options in ({"threads": 2}, {"kv_cache_dtype": "u8"}, {"enable_lora": True}):
        assert compiles(**options)
    assert compiles(with_scaled_logits)
    flags = compiled.host.cpu_flags()
    with monkeypatch.context() as patch:
        patch.setattr(compiled.host, "cpu_flags", lambda: flags | {"another"})
        assert compiles()
    with monkeypatch.context() as patch:
        patch.setattr(ov, "get_version", lambda: "another")
        assert compiles()
    assert not compiles()
    rewrite(folder, lambda tensors: tensors["model.norm.weight"].fill(2))  # in no packed matrix
    assert compiles()


def test_a_graph_that_cannot_be_read_is_compiled(tiny_llama, cache, caplog, monkeypatch):
    expected = logits(tiny_llama)
    (path,) = graphs(cache)
    path.write_bytes(path.read_bytes()[:-5000])
    with caplog.at_level(logging.INFO):
        for message in ("Making the compiled graphs again", "Imported the graph"):
            assert np.array_equal(logits(tiny_llama), expected) and message in caplog.text
        monkeypatch.setattr("stoker.backends.openvino.paged_attention._HEAD_SIZES", ())
        assert np.array_equal(logits(tiny_llama), expected) and "OpenVINO refuses" in caplog.text


def test_a_folder_that_has_become_read_only(tiny_llama, cache, compilations, caplog, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(13, "Permission denied")  # as no mode would, for root

    expected = logits(tiny_llama)
    monkeypatch.setattr("pathlib.Path.touch", refuse)
    monkeypatch.setattr("tempfile.mkdtemp", refuse)
    assert np.array_equal(logits(tiny_llama), expected) and len(compilations) == 1
    logits(tiny_llama, kv_cache_dtype="u8")
    assert "compiled graphs are not kept" in caplog.text


def test_two_starts_at_once(tiny_llama, cache, compilations):
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(logits, [tiny_llama] * 2))
    compilations.clear()
    assert all(np.array_equal(each, logits(tiny_llama)) for each in both) and not compilations
    assert len(list(cache.glob("weights-v1/*"))) == 2


def test_a_graph_never_pushes_out_its_weights(tiny_llama, cache):
    logits(tiny_llama)
    sizes = {path: path.stat().st_size for path in cache.glob("weights-v1/*")}
    (graph,) = graphs(cache)
    graph.unlink()
    logits(tiny_llama, weight_cache_size=(max(sizes.values()) + 1000) / 2**30)
    assert set(cache.glob("weights-v1/*")) == sizes.keys() - {graph}


def test_another_device_s_graph_is_kept_whole(tiny_llama, compilations, monkeypatch):
    """To Stoker, `HETERO:CPU` is not the CPU, so this takes a GPU's path."""
    target = compiled._target("CPU")
    monkeypatch.setattr(compiled, "_target", lambda device: target)
    matrix = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    for _ in range(2):
        x = parameter("x", [-1, 64], ov.Type.f32)
        model = ov.Model([opset.matmul(x, opset.constant(matrix), False, False)], [x])
        entries = Entries(EngineConfig(model=str(tiny_llama)), locate(str(tiny_llama)))
        source = compiled.Source(np.zeros(8, np.uint8), "")
        exact = {"INFERENCE_PRECISION_HINT": "f32"}
        loaded = compiled.load_compiled(entries, model, source, "HETERO:CPU", exact)
        assert np.array_equal(loaded.model(np.eye(64, dtype=np.float32))[0], matrix)
    assert compilations == ["HETERO:CPU"]
