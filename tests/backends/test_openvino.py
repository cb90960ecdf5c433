import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import quantized
from support.families import FAMILIES
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker.checkpoint.quantize import quantize_signed
from stoker.protocol.errors import StokerError


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, {"u8": 8}),
        ({"weights": "int4", "calibration": False}, {"u4": 8}),
        ({"weights": "int4"}, {"u4": 6, "u8": 3}),  # two matrices have 8 bits, beside the head
    ],
)
def test_the_graph_is_fused_and_its_weights_stay_compressed(tiny_llama, options, least):
    backend = open_backend(tiny_llama, backend="openvino", **options)
    nodes = backend.compiled.get_runtime_model().get_ordered_ops()
    kinds = [node.get_rt_info()["layerType"].value for node in nodes]
    counts = Counter(kinds)
    assert (counts["PagedAttention"], counts["RoPE"], counts["RMS"]) == (2, 4, 5)
    matrices = Counter(
        node.get_input_element_type(1).get_type_name()
        for node, kind in zip(nodes, kinds, strict=True)
        if kind == "FullyConnected"
    )
    assert matrices >= Counter(least)


@pytest.mark.parametrize(
    ("weights", "stored_type"), [("float", "f32"), ("int8", "i8"), ("int4", "i4")]
)
def test_experts_and_recurrent_layers_run_on_their_own_kernels(tmp_path, weights, stored_type):
    save_tiny_checkpoint(tmp_path, **FAMILIES["qwen3.5-moe"])
    backend = open_backend(tmp_path, backend="openvino", weights=weights)
    nodes = backend.compiled.get_runtime_model().get_ordered_ops()
    kinds = [node.get_rt_info()["layerType"].value for node in nodes]
    assert (kinds.count("PagedCausalConv1D"), kinds.count("PagedGatedDeltaNet")) == (1, 1)
    matrices = [
        node.get_input_element_type(1).get_type_name()
        for node, kind in zip(nodes, kinds, strict=True)
        if kind == "GatherMatmul"  # reads only the chosen experts
    ]
    assert matrices == [stored_type] * 6
    assert not {"Tile", "SearchSorted"} & set(kinds)


@pytest.mark.parametrize(
    ("family", "options", "searches"),
    [
        ("gemma4-moe", {}, False),  # its gate is a GELU
        ("deepseek-v3", {}, False),  # it also has a matrix for each head
        ("gpt-oss", {}, False),  # it has biases, and clamps its gates
        ("gpt-oss", {"weights": "float"}, False),
        ("mixtral", {"calibration": False}, True),
    ],
)
def test_no_layer_runs_every_expert(tmp_path, family, options, searches):
    save_tiny_checkpoint(tmp_path, **FAMILIES[family])
    backend = open_backend(tmp_path, backend="openvino", **options)
    nodes = backend.compiled.get_runtime_model().get_ordered_ops()
    counts = Counter(node.get_rt_info()["layerType"].value for node in nodes)
    assert not counts["Tile"] and counts["GatherMatmul"]
    assert bool(counts["SearchSorted"]) == searches


def test_nor_does_one_whose_biases_are_zero(tmp_path):
    tensors = quantized.load(save_tiny_checkpoint(tmp_path, **FAMILIES["gpt-oss"]))
    zeros = {name: 0 * each for name, each in tensors.items() if name.endswith("_proj_bias")}
    assert zeros
    backend = open_backend(quantized.save(tmp_path, tensors | zeros), backend="openvino")
    nodes = backend.compiled.get_runtime_model().get_ordered_ops()
    assert "Tile" not in {node.get_rt_info()["layerType"].value for node in nodes}


@pytest.mark.parametrize("bits", [4, 8])
def test_signed_codes_are_within_a_step_and_keep_each_extreme(bits):
    values = np.random.default_rng(0).normal(size=(50, 4, 32)).astype(np.float32)
    values[7] = 0
    codes, scales = quantize_signed(values.reshape(50, -1).copy(), bits, 32)
    assert (codes.min(), codes.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert (np.abs(codes * scales - values) <= np.abs(scales)).all()
    assert np.array_equal(np.abs(codes * scales).max(2), np.abs(values).max(2))


@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.parametrize("kv_cache_dtype", ["u8", "f16", "f32"])
def test_each_cache_precision(tiny_llama, weights, kv_cache_dtype):
    options = {"backend": "openvino", "weights": weights, "kv_cache_dtype": kv_cache_dtype}
    backend = open_backend(tiny_llama, **options)
    prompts = [random_tokens(80)]
    (actual,) = run_together(backend, prompts, [40, 1, 1])
    assert f"{kv_cache_dtype} KV cache" in backend.description
    assert relative_error(actual, reference_logits(tiny_llama, prompts)[0]).mean() < 0.07


def test_a_bf16_cache_is_refused_where_attention_is_in_f32(tiny_llama):
    with pytest.raises(StokerError, match="use f16"):
        open_backend(tiny_llama, weights="float", kv_cache_dtype="bf16")


@pytest.mark.parametrize(("has_amx", "calibration"), [(False, True), (False, False), (True, False)])
def test_experts_are_computed_as_dense_layers_unless_release_0_1_differed(
    tmp_path, tiny_llama, monkeypatch, has_amx, calibration
):
    options = {"backend": "openvino", "calibration": calibration}
    monkeypatch.setattr("stoker.utils.host.cpu_flags", lambda: {"amx_bf16"} if has_amx else set())
    dense, sparse = (
        "bf16 activations" in open_backend(folder, **options).description
        for folder in (tiny_llama, save_tiny_checkpoint(tmp_path, **FAMILIES["mixtral"]))
    )
    assert sparse == (dense and (has_amx or calibration))


def test_an_absent_device_is_named(tiny_llama):
    with pytest.raises(StokerError, match=r"GPU\.7 is not available; OpenVINO can use CPU"):
        open_backend(tiny_llama, device="GPU.7")


def test_openvino_is_imported_without_its_telemetry():
    code = (
        "import sys, stoker.backends.openvino.backend\n"
        "print('openvino' in sys.modules, [m for m in sys.modules if 'telemetry' in m])"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == "True []\n"


def test_an_exported_hybrid_is_refused(tmp_path):
    save_tiny_checkpoint(tmp_path, **FAMILIES["qwen3.5"])
    (tmp_path / "model.safetensors").rename(tmp_path / "openvino_model.bin")
    (tmp_path / "openvino_model.xml").touch()
    with pytest.raises(StokerError, match="export of a model with recurrent layers"):
        open_backend(tmp_path)


FREED_IN_LOADING_ORDER = """
import ctypes, gc, signal, sys
from support.steps import open_backend

def signal_stack():
    description = (ctypes.c_size_t * 3)()
    assert ctypes.CDLL(None).sigaltstack(None, description) == 0
    return description[0]

first = open_backend(sys.argv[1], backend="openvino")
stack = signal_stack()
second = open_backend(sys.argv[1], backend="openvino")
assert signal_stack() == stack, "the second model swapped the signal stack"
del first, second
gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_signal_is_handled_after_two_models_are_freed(tiny_llama):
    command = [sys.executable, "-c", FREED_IN_LOADING_ORDER, tiny_llama]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "handled\n"), result.stderr
