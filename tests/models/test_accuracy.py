"""Trained weights against transformers in float32, for each back end and weight format."""

from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.mistakes import MISTAKES
from support.steps import open_backend, run_together
from support.tiny import reference_logits
from support.tokenizers_in_use import SMOLLM

from stoker.checkpoint.loader import locate

pytestmark = pytest.mark.slow

NUM_TOKENS, CHUNK_SIZES = 192, [96, 1, 63, 32]
NATIVE = {"backend": "native"}
OPENVINO, TORCH = {"backend": "openvino"}, {"backend": "torch", "device": "cpu"}
IN_FLOAT32 = {"kv_cache_dtype": "f16"}  # as OpenVINO computes on a CPU without bf16
# With the limit on the mean KL divergence in nats a token, and in a comment what was measured.
VARIANTS = {
    "native-int8": (NATIVE, 0.0052),  # 0.0041
    "native-int8-u8": (NATIVE | {"kv_cache_dtype": "u8"}, 0.006),  # 0.0047
    "native-int6": (NATIVE | {"weights": "int6"}, 0.02),  # 0.0156
    "native-int5": (NATIVE | {"weights": "int5"}, 0.065),  # 0.050
    "native-int4": (NATIVE | {"weights": "int4"}, 0.1),  # 0.077
    "native-int8-uncalibrated": (NATIVE | {"calibration": False}, 0.01),  # 0.0077
    "native-int4-uncalibrated": (NATIVE | {"calibration": False, "weights": "int4"}, 0.4),  # 0.335
    "openvino-float": (OPENVINO | {"weights": "float"}, 1e-5),  # 7e-7
    "openvino-int8": (OPENVINO, 0.007),  # 0.0049
    "openvino-int8-f32": (OPENVINO | IN_FLOAT32, 0.007),  # 0.0043
    "openvino-int4": (OPENVINO | {"weights": "int4"}, 0.5),  # 0.414
    "openvino-int4-f32": (OPENVINO | IN_FLOAT32 | {"weights": "int4"}, 0.5),  # 0.406
    "torch-float32": (TORCH, 1e-8),  # 2e-11
    "torch-bf16": (TORCH | {"dtype": "bf16"}, 0.002),  # 0.0011
    "torch-int8": (TORCH | {"weights": "int8"}, 0.007),  # 0.0053
}


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@pytest.fixture(scope="module")
def divergence():
    checkpoint = locate(SMOLLM)
    checkpoint.fetch_weights()
    folder = checkpoint.folder
    licence = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(licence[licence.index("Subject to the terms") :]).ids[:NUM_TOKENS]
    expected = log_softmax(*reference_logits(folder, [prompt]))

    def measure(options):
        backend = open_backend(folder, max_model_len=256, threads=1, **options)
        actual = log_softmax(*run_together(backend, [prompt], CHUNK_SIZES))
        return (np.exp(expected) * (expected - actual)).sum(1).mean()

    return measure


@pytest.mark.parametrize("variant", VARIANTS)
def test_divergence_from_transformers(divergence, variant):
    options, limit = VARIANTS[variant]
    assert divergence(options) < limit


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_exceeds_every_limit(divergence, mistake, monkeypatch):
    mistake(monkeypatch)
    loosest = max(limit for _, limit in VARIANTS.values())
    assert not divergence({"backend": "native"}) < loosest  # without a norm it is NaN
