"""Calibration and the weight cache on OpenVINO. native/ has more of the disk's faults."""

import gc
import logging
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.families import FAMILIES
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint, unbalanced_copy

from stoker.checkpoint.weights import Tensors
from stoker.config.engine import EngineConfig
from stoker.runtime.model_plan import plan_model

PROMPT = random_tokens(60)


@pytest.fixture(scope="module")
def tiny_moe(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("moe"), **FAMILIES["qwen3-moe"])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.backends.openvino.loading._LEAST_KEPT_BYTES", 0)
    return tmp_path / "cache"


def start(folder, **options):
    return open_backend(folder, backend="openvino", threads=1, **options)


def logits(backend):
    return run_together(backend, [PROMPT], [60])[0]


def entries(cache):
    """Of weights, and not of compiled graphs."""
    return sorted(path for path in cache.glob("weights-v1/*") if b"<net " not in path.read_bytes())


@pytest.mark.parametrize(("model", "weights"), [("tiny_llama", "int4"), ("tiny_moe", "int8")])
def test_large_channels_lose_their_cost(request, tmp_path, model, weights):
    even = request.getfixturevalue(model)
    uneven = unbalanced_copy(even, tmp_path / "uneven")
    (expected,) = reference_logits(even, [PROMPT])
    options = {"weights": weights, "kv_cache_dtype": "f16"}  # so that all compute in f32
    least, calibrated, plain = (
        np.median(relative_error(logits(start(each, calibration=on, **options)), expected))
        for each, on in ((even, True), (uneven, True), (uneven, False))
    )
    assert calibrated < 1.3 * least < plain / 1.5


def test_without_the_native_kernels_weights_are_not_calibrated(tiny_llama, monkeypatch, caplog):
    calibrated, plain = start(tiny_llama), start(tiny_llama, calibration=False)
    monkeypatch.delattr("stoker.backends.native._kernels")
    monkeypatch.setitem(sys.modules, "stoker.backends.native._kernels", None)
    with caplog.at_level(logging.WARNING):
        unbuilt = start(tiny_llama)
    assert "not calibrated, since the native kernels are not built" in caplog.text
    assert np.array_equal(logits(unbuilt), logits(plain))
    # The description is in the identity of KV blocks, and the plain one is release 0.1's.
    assert calibrated.description.startswith("OpenVINO on CPU, calibrated int8 weights, ")
    for each in (plain, unbuilt):
        assert each.description.startswith("OpenVINO on CPU, int8 weights, ")
    card = plan_model(EngineConfig(model=str(tiny_llama), backend="openvino")).describe_weights
    assert card(calibrated.description).endswith(" as calibrated int8 on openvino")
    assert card(unbuilt.description).endswith(" as int8 on openvino")


def test_the_slow_calibration_of_the_portable_kernels_is_announced(tiny_llama, monkeypatch, caplog):
    expected = logits(start(tiny_llama))
    monkeypatch.setattr("stoker.backends.native._kernels.instruction_sets", lambda: ["portable"])
    assert np.array_equal(logits(start(tiny_llama)), expected)
    assert "--no-calibration skips it" in caplog.text


def test_a_second_start_reads_no_large_matrix(tiny_moe, cache, monkeypatch):
    formats = [{}, {"weights": "int4"}, {"weights": "float"}, {"calibration": False}]
    unkept = [logits(start(tiny_moe, weight_cache_size=0, **each)) for each in formats]
    for options, expected in zip(formats, unkept, strict=True):
        assert np.array_equal(logits(start(tiny_moe, cache_dir=str(cache), **options)), expected)
    assert len(entries(cache)) == len(formats)

    shapes, read = [], Tensors._read
    monkeypatch.setattr(Tensors, "_read", lambda it, w: shapes.append(w.shape) or read(it, w))
    for options, expected in zip(formats, unkept, strict=True):
        assert np.array_equal(logits(start(tiny_moe, cache_dir=str(cache), **options)), expected)
    assert {len(shape) for shape in shapes} == {1}


def test_a_damaged_entry_or_an_unusable_folder_changes_no_answer(tiny_llama, cache, caplog):
    expected = logits(start(tiny_llama, cache_dir=str(cache)))
    (path,) = entries(cache)
    whole = path.read_bytes()
    path.write_bytes(whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:])
    with caplog.at_level(logging.WARNING):
        for folder in (cache, path):
            assert np.array_equal(logits(start(tiny_llama, cache_dir=str(folder))), expected)
    assert "checksum is wrong" in caplog.text and "are not kept" in caplog.text
    assert path.read_bytes() == whole


def test_once_warm_only_the_repacked_weights_are_resident(tiny_llama, cache, monkeypatch):
    monkeypatch.setattr("stoker.utils.host.free_memory", lambda: 2**34)
    backend = start(tiny_llama, weights="float", cache_dir=str(cache))
    gc.collect()
    (path,) = entries(cache)
    before = backend.free_memory()
    backend.warm_up()
    assert backend.free_memory() - before == path.stat().st_size
    maps = Path("/proc/self/smaps").read_text()
    assert re.findall(rf"{path.name}\n.*?Rss: +(\d+)", maps, re.DOTALL) == ["0"]
