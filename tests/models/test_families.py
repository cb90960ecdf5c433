"""Every family against transformers, on every back end."""

import json
import shutil

import numpy as np
import pytest
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(2, 9, 12).tolist(),
    "partial_rotary_factor": 0.75,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 4.0,
}
GRANITE4 = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
}
FAMILIES = {
    "llama2": {"num_key_value_heads": 4, "dtype": "float16", "shard_size": "200KB"},
    "llama3": {
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama-biased-linear-rope": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0},
    },
    "llama-odd-sizes": {
        "hidden_size": 120,
        "intermediate_size": 100,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 48,
    },
    "mistral-window": {"model_type": "mistral", "sliding_window": 40, "head_dim": 64},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2-yarn": {
        "model_type": "qwen2",
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen2-late-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    "phi3-window": {"model_type": "phi3", "sliding_window": 47, "head_dim": 96},
    "phi4-longrope": {
        "model_type": "phi3",
        "original_max_position_embeddings": 256,
        "rope_parameters": LONGROPE,
    },
    "granite": GRANITE | {"model_type": "granite"},
    "granite4": GRANITE4 | {"position_embedding_type": "rope", "tie_word_embeddings": True},
    "granite4-no-rope": GRANITE4 | {"position_embedding_type": "nope"},
}
EXACT = {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"}
# With the relative error that each may reach: in the mean row of logits, and in the worst. Random
# weights amplify rounding far more than trained ones do.
VARIANTS = {
    "openvino-float": (EXACT, 1e-4, 1e-4),
    "openvino-int8": ({"backend": "openvino"}, 0.07, 0.25),
    "openvino-int4": ({"backend": "openvino", "weights": "int4"}, 0.5, 1.1),
    "torch-float32": ({"backend": "torch"}, 1e-4, 1e-4),
    "torch-padded": ({"backend": "torch", "static_shapes": True}, 1e-4, 1e-4),
    "torch-int8": ({"backend": "torch", "weights": "int8"}, 0.07, 0.25),
    "torch-bf16": ({"backend": "torch", "dtype": "bf16"}, 0.07, 0.25),
    "torch-f16": ({"backend": "torch", "dtype": "f16"}, 0.01, 0.04),
    "cuda-float32": ({"device": "cuda", "dtype": "f32"}, 1e-4, 1e-4),
    "cuda-bf16": ({"device": "cuda"}, 0.07, 0.25),
    "cuda-int8-eager": ({"device": "cuda", "weights": "int8", "static_shapes": False}, 0.1, 0.3),
    "native-int8": ({"backend": "native"}, 0.09, 0.25),
    "native-int4": ({"backend": "native", "weights": "int4"}, 0.5, 1.1),
}
PROMPTS = [random_tokens(length, seed=length) for length in (150, 70, 33, 1)]
CHUNK_SIZES = [45, 1, 1, 7, 32, 1]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("family"), **FAMILIES[request.param])
    return folder, np.concatenate(reference_logits(folder, PROMPTS))


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=[pytest.mark.cuda] * ("cuda" in name)) for name in VARIANTS],
)
def test_logits_match_transformers(family, variant, monkeypatch, tmp_path):
    # Padding is under test here, and compiling each family would take an hour.
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    for name in ("STOKER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    folder, expected = family
    options, mean_limit, worst_limit = VARIANTS[variant]
    actual = run_together(open_backend(folder, **options), PROMPTS, CHUNK_SIZES)
    errors = relative_error(np.concatenate(actual), expected)
    assert errors.mean() < mean_limit
    assert errors.max() < worst_limit


def test_transformers_4_spelling_means_the_same(family, tmp_path):
    folder, expected = family
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1.0)
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"].startswith("qwen"):
        del config["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config))

    actual = run_together(open_backend(tmp_path, **EXACT), PROMPTS, CHUNK_SIZES)
    assert relative_error(np.concatenate(actual), expected).max() < 1e-4


def test_longrope_takes_its_long_factors_for_a_long_context(tmp_path):
    save_tiny_checkpoint(tmp_path, **FAMILIES["phi4-longrope"])
    prompts = [random_tokens(300)]
    (actual,) = run_together(open_backend(tmp_path, max_model_len=512, **EXACT), prompts, [128])
    assert relative_error(actual, reference_logits(tmp_path, prompts)[0]).max() < 1e-4
