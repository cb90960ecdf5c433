"""The Triton kernel against transformers, in Triton's interpreter, which needs no GPU.

PyTorch's CPU build misbehaves beside the `triton` package, so that has a folder of its own, named
by $TRITON_LANGUAGE_PATH, and the kernel runs in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

pytestmark = pytest.mark.outside

PROMPTS = [random_tokens(length, seed=length) for length in (100, 33, 1)]


@pytest.mark.parametrize(
    "config",
    [
        {"num_attention_heads": 6, "hidden_size": 120},  # neither 3 heads nor 20 is a power of two
        {"model_type": "mistral", "sliding_window": 21, "num_key_value_heads": 4},
    ],
)
def test_logits_match_transformers(tmp_path, config):
    if not (triton := os.environ.get("TRITON_LANGUAGE_PATH")):
        pytest.skip("TRITON_LANGUAGE_PATH is not set")
    save_tiny_checkpoint(tmp_path, **config)
    paths = os.pathsep.join([triton, str(Path(__file__).parents[1])])
    variables = {"PYTHONPATH": paths, "TRITON_INTERPRET": "1", "STOKER_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | variables, check=True)
    expected = np.concatenate(reference_logits(tmp_path, PROMPTS))
    assert relative_error(np.load(tmp_path / "logits.npy"), expected).max() < 1e-4


if __name__ == "__main__":
    import torch

    from stoker.backends.torch.devices.plain import CpuDevice

    CpuDevice.has_kernel = True
    torch.compile = lambda function, **_: function
    backend = open_backend(sys.argv[1], device="cpu", static_shapes=True, max_num_seqs=3)
    assert not backend._runner.attention.uses_buckets
    logits = np.concatenate(run_together(backend, PROMPTS, [45, 1, 1, 7, 32]))
    np.save(Path(sys.argv[1]) / "logits.npy", logits)
