"""The Triton kernels against transformers, in Triton's interpreter, which needs no GPU.

PyTorch's CPU build misbehaves beside the `triton` package, so that has a folder of its own, named
by $TRITON_LANGUAGE_PATH, and the kernels run in a process of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.families import FAMILIES, FULL, LINEAR
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint
from support.vision import (
    logits_of_a_chat,
    random_picture,
    reference_answer,
    reference_processor,
    save_vision_checkpoint,
)

pytestmark = pytest.mark.outside

PROMPTS = [random_tokens(length, seed=length) for length in (80, 9, 1)]
CHAT = [random_picture(30, 40), "What?"]
CONFIGS = {
    "scan": FAMILIES["granite4-mamba"]
    | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "mamba_n_heads": 4},
    "convolution": FAMILIES["lfm2"] | {"conv_bias": True},
    # More heads than one program takes.
    "latent": FAMILIES["glm4-moe-lite"]
    | {
        "num_hidden_layers": 1,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "hidden_size": 120,
    },
    # Neither 3 heads nor 20 is a power of two.
    "odd-heads": {"num_attention_heads": 6, "hidden_size": 120},
    "sinks-window-experts": FAMILIES["gpt-oss"] | {"intermediate_size": 40},
    "big-heads": FAMILIES["gemma4-edge"] | {"head_dim": 256, "global_head_dim": 512},
    "delta": FAMILIES["qwen3.5"]
    | {
        "num_hidden_layers": 2,
        "layer_types": [LINEAR, FULL],
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint for each config, with the logits that the kernels gave."""
    if not (triton := os.environ.get("TRITON_LANGUAGE_PATH")):
        pytest.skip("TRITON_LANGUAGE_PATH is not set")
    made = {
        name: save_tiny_checkpoint(tmp_path_factory.mktemp(name), **config)
        for name, config in CONFIGS.items()
    }
    made["image"] = save_vision_checkpoint(tmp_path_factory.mktemp("image"), "gemma3")
    variables = {
        "PYTHONPATH": os.pathsep.join([triton, *sys.path]),
        "TRITON_INTERPRET": "1",
        "STOKER_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
    }
    command = [sys.executable, __file__, *made.values()]
    subprocess.run(command, env=os.environ | variables, check=True)
    return made


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(folders, name):
    expected = np.concatenate(reference_logits(folders[name], PROMPTS))
    assert relative_error(np.load(folders[name] / "logits.npy"), expected).max() < 1e-4


def test_the_tokens_of_an_image_see_each_other(folders):
    folder = folders["image"]
    _, expected = reference_answer(folder, reference_processor(folder, "gemma3"), CHAT)
    assert relative_error(np.load(folder / "logits.npy"), expected).max() < 1e-4


if __name__ == "__main__":
    import torch

    from stoker.backends.torch.devices.plain import CpuDevice
    from stoker.backends.torch.kernels import attention

    attention._MOST_PARTS = 2  # the interpreter is slow
    CpuDevice.has_kernels = True
    torch.compile = lambda function, **_: function
    *texts, seeing = map(Path, sys.argv[1:])
    options = {"device": "cpu", "static_shapes": True, "skip_warmup": True}
    np.save(seeing / "logits.npy", logits_of_a_chat(seeing, CHAT, 1, **options)[2])
    for folder in texts:
        backend = open_backend(folder, device="cpu", static_shapes=True, max_num_seqs=3)
        logits = np.concatenate(run_together(backend, PROMPTS, [70, 1, 1, 8]))
        np.save(folder / "logits.npy", logits)
    assert "stoker.backends.torch.kernels.delta" in sys.modules
