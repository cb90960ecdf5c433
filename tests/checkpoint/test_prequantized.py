"""Each format decodes to the matrix that it stands for, in any run of rows."""

import itertools
import logging
import tracemalloc

import numpy as np
import pytest
import torch
from support import quantized
from support.quantized import compressed, compressed_config

from stoker import StokerError
from stoker.checkpoint import safetensors as reader
from stoker.checkpoint.loader import locate
from stoker.checkpoint.prequantized import matrices
from stoker.checkpoint.quantize import slabs
from stoker.checkpoint.weights import Weight
from stoker.models.weights_mapper import WeightsMapper

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
INT4 = {"num_bits": 4, "group_size": 32}
FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}


def random_matrix(rows=96, columns=160):
    torch.manual_seed(0)
    weight = torch.randn(rows, columns) * (torch.rand(rows, 1) + 0.1) * (torch.rand(columns) + 0.1)
    weight[3] = weight[3].abs()  # its zero points are the lowest, and the next row's the highest
    weight[4] = -weight[4].abs()
    return weight


def opened(folder, stored, settings, **config):
    tensors = {f"a.{name}": each for name, each in stored.items()}
    folder = quantized.save(folder, tensors, quantization_config=settings, **config)
    stacked = (r"block_sparse_moe\.input_linear\.weight", "mlp.experts.gate_up_proj")
    return locate(str(folder)).tensors(WeightsMapper((stacked,)))


def assert_decodes(tensors, meant, name="a.weight", tolerance=1e-6):
    weight = Weight(name, tuple(meant.shape))
    tensors.check([weight])
    cuts = [0, 1, 13, 32, 43, len(meant)]
    runs = [tensors.read(weight.rows(low, high - low)) for low, high in itertools.pairwise(cuts)]
    for values in (np.concatenate(runs), tensors.read(weight)):
        np.testing.assert_allclose(values, meant, rtol=tolerance, atol=1e-7)


@pytest.fixture
def narrow_strips(monkeypatch):
    """So that tiny matrices are cut up as large ones are."""
    monkeypatch.setattr(matrices, "_STRIP_WORDS", 500)
    monkeypatch.setattr(reader, "_MAPPED_BYTES", 3000)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "settings",
    [
        {"group_size": 32},
        {"group_size": -1},
        {"group_size": 64},  # the last group is short
        {"group_size": 32, "desc_act": True},
        {"group_size": 32, "checkpoint_format": "gptq_v2"},
    ],
    ids=str,
)
def test_gptq(tmp_path, narrow_strips, bits, settings):
    stored, meant = quantized.gptq(random_matrix(), bits, **settings)
    assert_decodes(opened(tmp_path, stored, GPTQ | settings | {"bits": bits}), meant)


def test_gptq_with_an_override_and_no_g_idx(tmp_path):
    stored, meant = quantized.gptq(random_matrix(), bits=8, group_size=16)
    del stored["g_idx"]
    overrides = {"-:.*gate": {}, "+:a": {"bits": 8, "group_size": 16}}
    assert_decodes(opened(tmp_path, stored, GPTQ | {"dynamic": overrides}), meant)


def test_awq(tmp_path, narrow_strips):
    stored, meant = quantized.awq(random_matrix())
    assert_decodes(opened(tmp_path, stored, AWQ), meant)


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", INT4),
        ("pack-quantized", INT4 | {"symmetric": False}),
        ("pack-quantized", INT4 | {"symmetric": False, "num_bits": 3}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 6, "strategy": "tensor", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", INT4 | {"symmetric": False}),
        ("float-quantized", FLOAT8 | {"strategy": "tensor"}),
        ("float-quantized", FLOAT8 | {"strategy": "channel"}),
        ("float-quantized", FLOAT8 | {"strategy": "block", "block_structure": [64, 64]}),
        ("mxfp8-quantized", FLOAT8 | {"group_size": 32, "scale_dtype": "torch.uint8"}),
        ("mxfp4-pack-quantized", FLOAT4 | {"group_size": 32, "scale_dtype": "torch.uint8"}),
        (
            "nvfp4-pack-quantized",
            FLOAT4
            | {"group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
        ),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, layout, weights):
    stored, meant = compressed(random_matrix(rows=90), layout, **weights)
    tensors = opened(tmp_path, stored, compressed_config(layout, **weights))
    # The package decodes NVFP4 in bfloat16.
    assert_decodes(tensors, meant, tolerance=2**-7 if "nvfp4" in layout else 1e-6)


@pytest.mark.parametrize("is_reordered", [True, False])
def test_compressed_tensors_with_g_idx(tmp_path, is_reordered):
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

    stored, meant = compressed(random_matrix(), "pack-quantized", **INT4)
    order = torch.randperm(160) if is_reordered else torch.arange(160)
    codes = unpack_from_int32(stored["weight_packed"], 4, meant.shape)
    stored["weight_packed"] = pack_to_int32(codes[:, order], 4)
    stored["weight_g_idx"] = (order // 32 if is_reordered else torch.full([160], -1)).int()
    settings = compressed_config("pack-quantized", **INT4)
    assert_decodes(opened(tmp_path, stored, None, compression_config=settings), meant[:, order])


@pytest.mark.parametrize("block", [None, [32, 16]])
def test_fp8(tmp_path, block):
    stored, meant = quantized.fp8(random_matrix(), block)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    assert_decodes(opened(tmp_path, stored, settings), meant)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_with_a_scalar_scale(tmp_path, dtype):
    codes = random_matrix().to(dtype)
    stored = {"weight": codes, "weight_scale": torch.tensor(0.3), "input_scale": torch.tensor(9.0)}
    assert_decodes(opened(tmp_path, stored, {"quant_method": "fp8"}), codes.float() * 0.3)


def test_a_stack_of_packed_experts(tmp_path):
    weights = INT4 | {"symmetric": False}
    experts = [compressed(random_matrix() + n, "pack-quantized", **weights) for n in range(2)]
    stack = {name: torch.stack([each[name] for each, _ in experts]) for name in experts[0][0]}
    stack["weight_shape"] = torch.tensor([2, 96, 160])
    stored = {f"block_sparse_moe.input_linear.{name}": each for name, each in stack.items()}
    tensors = opened(tmp_path, stored, compressed_config("pack-quantized", **weights))
    assert_decodes(tensors, experts[0][1][:48], "a.mlp.experts.0.gate_proj.weight")
    assert_decodes(tensors, experts[1][1][48:], "a.mlp.experts.1.up_proj.weight")


def test_float_weights_take_the_models_dtype_and_the_log_says_what_happens(tmp_path, caplog):
    stored, meant = quantized.awq(random_matrix())
    with caplog.at_level(logging.INFO, "stoker"):
        tensors = opened(tmp_path, stored, AWQ, torch_dtype="float16")
    values = tensors.read_stored(Weight("a.weight", (96, 160)))
    np.testing.assert_array_equal(values, meant.half().numpy(), strict=True)
    assert "awq" in caplog.text
    assert "--weights" in caplog.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"qzeros": None}, "lacks the tensor a.qzeros"),
        ({"g_idx": None}, "lacks the tensor a.g_idx"),
        ({"scales": torch.ones(4, 96)}, r"a.qzeros has shape \[5, 12\]"),
        ({"qweight": torch.ones(20, 96)}, "a.qweight is stored as F32"),
        ({"qweight": torch.ones(10, 192).int()}, r"a.qweight has shape \[10, 192\]"),
        ({"g_idx": torch.full([160], 5)}, "a.g_idx names a group that has no scale"),
    ],
)
def test_parts_that_do_not_fit_together(tmp_path, change, words):
    stored, meant = quantized.gptq(random_matrix())
    stored = {name: each for name, each in (stored | change).items() if each is not None}
    with pytest.raises(StokerError, match=words):
        assert_decodes(opened(tmp_path, stored, GPTQ | {"desc_act": True}), meant)


@pytest.mark.parametrize(
    ("quantize", "settings", "words"),
    [
        (quantized.gptq, GPTQ | {"bits": 8}, "a.qzeros has shape"),
        (quantized.gptq, GPTQ | {"group_size": 128}, "a.scales has shape"),
        (quantized.gptq, AWQ, "a.scales has shape"),
        (quantized.gptq, None, "a.qweight is quantised, but config.json has no"),
        (quantized.fp8, None, "a.weight is stored as F8_E4M3"),
        (
            lambda weight: compressed(weight, "pack-quantized", **INT4),
            compressed_config("pack-quantized", **INT4, symmetric=False),
            "lacks the tensor a.weight_zero_point",
        ),
        (
            lambda weight: compressed(weight, "pack-quantized", **INT4),
            compressed_config("pack-quantized", **INT4, actorder="group"),
            "lacks the tensor a.weight_g_idx",
        ),
    ],
)
def test_a_config_that_does_not_fit_the_tensors(tmp_path, quantize, settings, words):
    stored, meant = quantize(random_matrix())
    with pytest.raises(StokerError, match=words):
        assert_decodes(opened(tmp_path, stored, settings), meant)


def test_a_large_matrix_is_neither_widened_whole_nor_read_again_for_each_slab(
    tmp_path, monkeypatch
):
    size = 8192
    stored = {
        "qweight": torch.zeros(size, size // 8, dtype=torch.int32),
        "qzeros": torch.zeros(1, size // 8, dtype=torch.int32),
        "scales": torch.ones(1, size),
    }
    passes, read = [], reader._read

    def counting(path, start, entry, index):
        passes.append(entry.shape == stored["qweight"].shape)
        return read(path, start, entry, index)

    monkeypatch.setattr(reader, "_read", counting)
    tensors = opened(tmp_path, stored, AWQ | {"group_size": -1})
    tracemalloc.start()
    try:
        for slab in slabs(Weight("a.weight", (size, size))):
            tensors.read(slab)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size * size  # a quarter of the matrix as float32
    assert 0 < sum(passes) <= 4  # of 64 slabs
