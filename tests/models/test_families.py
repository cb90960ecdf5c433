"""Every family against transformers, on every back end."""

import json
import shutil

import numpy as np
import pytest
from support.families import FAMILIES, MINISTRAL3
from support.mistakes import MISTAKES
from support.quantised_errors import COLUMNS, measured_limits
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

from stoker.checkpoint.config import Config
from stoker.models import describe_model

EXACT = {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"}
# With the relative error that each may reach: in the mean row of logits, and in the worst. Random
# weights amplify rounding far more than trained ones do. Each family narrows the quantised limits
# to what was measured for it.
VARIANTS = {
    "openvino-float": (EXACT, 1e-4, 1e-4),
    "openvino-int8": ({"backend": "openvino"}, 0.07, 0.25),
    "openvino-int4": ({"backend": "openvino", "weights": "int4"}, 0.5, 1.1),
    "torch-float32": ({"backend": "torch"}, 1e-4, 1e-4),
    "torch-padded": ({"backend": "torch", "static_shapes": True}, 1e-4, 1e-4),
    "torch-int8": ({"backend": "torch", "weights": "int8"}, 0.07, 0.25),
    "torch-bf16": ({"backend": "torch", "dtype": "bf16"}, 0.035, 0.25),
    "torch-f16": ({"backend": "torch", "dtype": "f16"}, 0.005, 0.04),
    "cuda-float32": ({"device": "cuda", "dtype": "f32"}, 1e-4, 1e-4),
    "cuda-bf16": ({"device": "cuda"}, 0.07, 0.25),
    "cuda-int8-eager": ({"device": "cuda", "weights": "int8", "static_shapes": False}, 0.1, 0.3),
    "native-int8": ({"backend": "native"}, 0.09, 0.25),
    "native-int4": ({"backend": "native", "weights": "int4"}, 0.5, 1.1),
}
PROMPTS = [random_tokens(length, seed=length) for length in (150, 70, 33, 1)]
CHUNK_SIZES = [45, 1, 1, 7, 32, 1]


def makes_choices(folder):
    model = describe_model(Config.read(folder))
    return model.has_experts or any(spec.index_size for spec in model.cache_specs)


def with_reference(name, folder):
    save_tiny_checkpoint(folder, **FAMILIES[name])
    return name, folder, np.concatenate(reference_logits(folder, PROMPTS))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return with_reference(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module", params=["llama3", "granite4", "qwen3.5-moe"])
def sample_family(request, tmp_path_factory):
    """A common one, one whose errors are among the least, and the one whose are greatest."""
    return with_reference(request.param, tmp_path_factory.mktemp("family"))


def errors_and_limits(family, variant):
    """Each is a pair: for the typical row of logits, and for the worst."""
    name, folder, expected = family
    options, *limits = VARIANTS[variant]
    if variant in COLUMNS:
        limits = np.minimum(limits, measured_limits(name, variant))
    actual = run_together(open_backend(folder, **options), PROMPTS, CHUNK_SIZES)
    errors = relative_error(np.concatenate(actual), expected)
    # Rounding can tip a near tie between experts or keys, which changes that token's row by much.
    if VARIANTS[variant][2] > 1e-4 and makes_choices(folder):
        return np.quantile(errors, [0.5, 0.9]), limits
    typical = errors.mean()
    # A DeltaNet head's first output is q.k times v, and then normalised. Where q.k is near 0,
    # rounding flips its sign: on other prompts such rows are wholly wrong at any 8 bits.
    if variant == "native-int8" and describe_model(Config.read(folder)).state_specs:
        errors = np.delete(errors, np.cumsum([0, *map(len, PROMPTS[:-1])]))
    return (typical, errors.max()), limits


def marked(variant):
    is_slow = variant.startswith("torch") and variant != "torch-float32"
    marks = [pytest.mark.cuda] * ("cuda" in variant) + [pytest.mark.slow] * is_slow
    return pytest.param(variant, marks=marks)


@pytest.mark.parametrize("variant", list(map(marked, VARIANTS)))
def test_logits_match_transformers(family, variant, monkeypatch, tmp_path):
    # Padding is under test here, and compiling each family would take an hour.
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    for name in ("STOKER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    (typical, worst), (typical_limit, worst_limit) = errors_and_limits(family, variant)
    assert typical < typical_limit and worst < worst_limit, (typical, worst)


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("variant", COLUMNS)
def test_a_mistake_exceeds_the_quantised_limit(sample_family, variant, mistake, monkeypatch):
    mistake(monkeypatch)
    (typical, _), (limit, _) = errors_and_limits(sample_family, variant)
    assert typical > limit


# Each switches off a part that is particular to the family. The others get wrong norms.
WRONG_SETTINGS = {
    "ministral": {"layer_types": ["full_attention"] * 2},
    "ministral3": {"rope_parameters": MINISTRAL3["rope_parameters"] | {"llama_4_scaling_beta": 0}},
    "smollm3": {"no_rope_layers": [1] * 4},
    "olmo3": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    "lfm2-moe": {"use_expert_bias": False, "norm_topk_prob": False},
    "deepseek-v3": {"n_group": 1, "topk_group": 1},
    "glm4": {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1}},
    "glm4-moe": {"routed_scaling_factor": 1},
    "glm4-moe-lite": {"rope_interleave": False},
    "qwen3-next": {"norm_topk_prob": False},
    "qwen4": {"indexer_budget": 512},
    "qwen4-moe": {"ple_layer_ids": []},
}


def test_a_wrong_model_exceeds_the_quantised_limits(family, tmp_path):
    name, folder, expected = family
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    eps = {"rms_norm_eps": 0.5, "norm_eps": 0.5}
    config.get("text_config", config).update(WRONG_SETTINGS.get(name, eps))
    (tmp_path / "config.json").write_text(json.dumps(config))
    errors, limits = errors_and_limits((name, tmp_path, expected), "native-int8")
    assert np.greater(errors, limits).any(), (errors, limits)


def test_older_spelling_means_the_same(family, tmp_path):
    _, folder, expected = family
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("text_config", config).pop("rope_parameters")
    if config["model_type"].startswith("gemma4"):
        (wide, *_) = config.pop("per_layer_config").values()
        config["global_head_dim"] = wide["head_dim"]
        config["num_global_key_value_heads"] = wide.get("num_key_value_heads")
        config["rope_parameters"] = rope
    else:
        spell_rope_as_transformers_4(config.get("text_config", config), rope)
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"].startswith("qwen4"):
        config["layer_types"][-1] = "qwen_sparse_attention"
    if config["model_type"] in ("qwen2", "qwen3"):
        del config["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config))

    actual = run_together(open_backend(tmp_path, **EXACT), PROMPTS, CHUNK_SIZES)
    assert relative_error(np.concatenate(actual), expected).max() < 1e-4


def spell_rope_as_transformers_4(config, rope):
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    config["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1.0)
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope


def test_longrope_takes_its_long_factors_for_a_long_context(tmp_path):
    save_tiny_checkpoint(tmp_path, **FAMILIES["phi4-longrope"])
    prompts = [random_tokens(300)]
    (actual,) = run_together(open_backend(tmp_path, max_model_len=512, **EXACT), prompts, [128])
    assert relative_error(actual, reference_logits(tmp_path, prompts)[0]).max() < 1e-4
