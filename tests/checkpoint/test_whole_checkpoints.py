"""Quantised and multimodal checkpoints give the logits that transformers gives."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from support import quantized
from support.families import FAMILIES
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker.checkpoint.quantize import find_grid

PROMPT = random_tokens(60)
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": False}
SCHEMES = {
    "gptq": (
        partial(quantized.gptq, desc_act=True),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    ),
    "awq": (quantized.awq, {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "compressed-tensors": (
        partial(quantized.compressed, layout="pack-quantized", **INT4),
        quantized.compressed_config("pack-quantized", **INT4),
    ),
    "fp8": (
        partial(quantized.fp8, weight_block_size=[32, 32]),
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
    ),
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_QWEN = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
VISION = {
    "gemma3": _SIGLIP,
    "gemma4-edge": _SIGLIP | {"num_key_value_heads": 2, "position_embedding_size": 16},
    "gemma4-moe": _SIGLIP | {"num_key_value_heads": 2, "position_embedding_size": 16},
    "qwen3.5": _QWEN,
    "qwen3.5-moe": _QWEN,
}


def assert_logits(folder, expected):
    backend = open_backend(folder, backend="openvino", weights="float", kv_cache_dtype="f32")
    assert relative_error(run_together(backend, [PROMPT], [60])[0], expected).max() < 1e-4


def save_multimodal(tmp_path, variant):
    """The folder, and the whole model's logits."""
    folder = save_tiny_checkpoint(tmp_path / "source", **FAMILIES[variant])
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=VISION[variant],
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    with torch.no_grad():
        return folder, model(torch.tensor([PROMPT]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("variant", VISION)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, variant):
    assert_logits(*save_multimodal(tmp_path, variant))


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("model.language_model.", "lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.model.", "model.language_model.lm_head."),
    ],
)
def test_each_spelling_of_a_multimodal_prefix_with_quantised_weights(tmp_path, body, head):
    source = save_tiny_checkpoint(tmp_path / "source", **FAMILIES["qwen3.5"])
    folder, floats = quantized.save_twins(source, tmp_path, *SCHEMES["awq"])
    tensors = {
        name.replace("language_model.", "").replace("model.", body).replace("lm_head.", head): each
        for name, each in quantized.load(folder).items()
    }
    assert_logits(quantized.save(folder, tensors), reference_logits(floats, [PROMPT])[0])


@pytest.mark.parametrize(
    ("variant", "scheme"),
    [
        ("phi3-window", "gptq"),  # fused projections
        ("mixtral", "awq"),
        ("qwen3-moe", "compressed-tensors"),
        ("gemma4-moe", "fp8"),  # stacked experts
    ],
)
def test_a_quantised_checkpoint(tmp_path, variant, scheme):
    source = save_tiny_checkpoint(tmp_path / "source", **FAMILIES[variant])
    folder, floats = quantized.save_twins(source, tmp_path, *SCHEMES[scheme])
    assert_logits(folder, reference_logits(floats, [PROMPT])[0])


def test_gpt_oss_with_mxfp4_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = save_tiny_checkpoint(tmp_path / "source", **FAMILIES["gpt-oss"])
    stored, floats = quantized.load(source), quantized.load(source)
    for name in [name for name in floats if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = shutil.copytree(source, tmp_path / "quantized")
    quantized.save(folder, stored, quantization_config={"quant_method": "mxfp4"})
    (expected,) = reference_logits(quantized.save(source, floats), [PROMPT])
    assert_logits(folder, expected)

    def error(**options):
        options["kv_cache_dtype"] = "f16"  # so that both compute in f32
        (actual,) = run_together(
            open_backend(folder, backend="openvino", **options), [PROMPT], [60]
        )
        return np.median(relative_error(actual, expected))

    assert error() < error(weights="int8", calibration=False)  # which rotates all the matrices


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
def test_every_back_end_serves_it_as_it_serves_the_same_values_in_floats(tmp_path, backend):
    source = save_tiny_checkpoint(tmp_path / "source")
    packed, floats = (
        run_together(open_backend(folder, backend=backend, weights="int8"), [PROMPT], [60])[0]
        for folder in quantized.save_twins(source, tmp_path, *SCHEMES["gptq"])
    )
    assert relative_error(packed, floats).max() < 1e-5


@pytest.mark.parametrize("variant", ["phi3-window", "mixtral"])
def test_a_4_bit_checkpoint_is_neither_widened_nor_rounded_coarsely_again(tmp_path, variant):
    source = save_tiny_checkpoint(tmp_path / "source", **FAMILIES[variant])
    folder, floats = quantized.save_twins(source, tmp_path, *SCHEMES["awq"])
    (expected,), (original,) = (reference_logits(each, [PROMPT]) for each in (floats, source))

    def error(**options):
        backend = open_backend(folder, **options)
        (actual,) = run_together(backend, [PROMPT], [60])
        return np.median(relative_error(actual, expected)), backend

    own = np.median(relative_error(expected, original))
    native, backend = error(backend="native")
    assert native < 0.65 * own  # so the two together are at most a fifth more than its own
    assert "stored weights" in backend.description
    assert backend.weight_bytes < 0.8 * error(backend="native", weights="int8")[1].weight_bytes

    kept, backend = error(backend="openvino")
    assert kept < error(backend="openvino", weights="int8")[0]
    constants = (
        op for op in backend.compiled.get_runtime_model().get_ops() if op.get_output_size()
    )
    assert {"u4"} <= {op.get_output_element_type(0).get_type_name() for op in constants}
    kinds = {
        op.get_rt_info()["layerType"].value for op in backend.compiled.get_runtime_model().get_ops()
    }
    assert ("GatherMatmul" in kinds) == (variant == "mixtral")
    assert not kinds & {"Tile", "SearchSorted"}
    assert "int8 weights" in error(backend="torch")[1].description


@pytest.mark.parametrize("levels", [2, 7, 11, 16])
def test_a_grid_is_recovered_from_its_values(levels):
    rng = np.random.default_rng(0)
    steps, offsets = rng.normal(size=(2, 40, 3, 1))
    values = (rng.integers(levels, size=(40, 3, 32)) * steps + offsets).astype(np.float32)
    values[0, 0] = 5
    grid = find_grid(values.reshape(40, -1), 32)
    again = grid.codes.reshape(values.shape) * grid.steps[..., None] + grid.lowest[..., None]
    assert grid.codes.max() < 16 and np.allclose(again, values, atol=1e-5)
    values[3, 1] = np.arange(32)
    assert find_grid(values.reshape(40, -1), 32) is None
