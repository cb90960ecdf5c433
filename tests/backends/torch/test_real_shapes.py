"""The sizes that published models have, where they choose another path than tiny ones do."""

import numpy as np
import pytest
from support.families import FAMILIES, FULL, LINEAR
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

PROMPTS = [random_tokens(length, seed=length) for length in (300, 70, 1)]
CONFIGS = {
    "big-heads": FAMILIES["gemma3"] | {"head_dim": 512, "query_pre_attn_scalar": 512},
    "many-experts": FAMILIES["qwen3.5-moe"]
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 8},
    "delta-heads": FAMILIES["qwen3.5"]
    | {
        "num_hidden_layers": 2,
        "head_dim": 256,
        "layer_types": [LINEAR, FULL],
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("model"), **CONFIGS[request.param])
    return folder, np.concatenate(reference_logits(folder, PROMPTS))


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"device": "cpu", "dtype": "f32"}, 1e-4),
        ({"device": "xpu", "dtype": "f32", "static_shapes": True}, 1e-4),
        pytest.param({"device": "cuda", "dtype": "f32"}, 1e-4, marks=pytest.mark.cuda),
        pytest.param({"device": "cuda", "dtype": "f16"}, 0.04, marks=pytest.mark.cuda),
    ],
    ids=["cpu", "padded", "cuda-f32", "cuda-f16"],
)
def test_logits_match_transformers(model, options, limit, request):
    if options["device"] == "xpu":
        request.getfixturevalue("xpu")
    folder, expected = model
    actual = run_together(open_backend(folder, threads=1, **options), PROMPTS, [200, 1, 1, 65])
    errors = relative_error(np.concatenate(actual), expected)
    # In 16 bits, rounding can tip a near tie between experts.
    assert (errors.max() if options["dtype"] == "f32" else np.median(errors)) < limit
