import subprocess
import sys
from collections import Counter

import pytest
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits

from stoker.core.errors import StokerError


@pytest.mark.parametrize(("weights", "code_type"), [("int8", "u8"), ("int4", "u4")])
def test_the_graph_is_fused_and_its_weights_stay_compressed(tiny_llama, weights, code_type):
    graph = open_backend(tiny_llama, backend="openvino", weights=weights).compiled
    nodes = graph.get_runtime_model().get_ordered_ops()
    kinds = [node.get_rt_info()["layerType"].value for node in nodes]
    counts = Counter(kinds)
    assert (counts["PagedAttention"], counts["RoPE"], counts["RMS"]) == (2, 4, 5)
    matrices = Counter(
        node.get_input_element_type(1).get_type_name()
        for node, kind in zip(nodes, kinds, strict=True)
        if kind == "FullyConnected"
    )
    assert matrices[code_type] >= 8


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
