"""A back end that was written against release 0.1 serves as the built-in ones do."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.embedders import TEXTS, reference_states, save_modules, save_pooled_model, unit
from support.server import EXACT, Server
from support.tiny import random_tokens


@pytest.fixture
def installed(tmp_path):
    """The environment of a process in which `--backend numpy` is installed."""
    metadata = tmp_path / "site/numpy_backend-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: numpy-backend\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[stoker.backends]\nnumpy = numpy_backend:NumpyBackend"
    )
    shutil.copy(Path(__file__).parent / "0.1.0/numpy_backend.py", metadata.parent)
    return {"PYTHONPATH": metadata.parent}


def test_it_samples_and_gives_logprobs(installed, tiny_llama):
    request = {"prompt": random_tokens(40), "max_tokens": 12, "seed": 1, "n": 2, "logprobs": 1}
    request |= {"logit_bias": {"7": 3}, "presence_penalty": 0.5, "ignore_eos": True}
    with Server(tiny_llama, *EXACT) as server:
        expected = server.complete(**request)["choices"]
    with Server(tiny_llama, "--backend", "numpy", env=installed) as server:
        assert "NumPy, float32" in server.log
        choices = server.complete(**request)["choices"]
    for choice, right in zip(choices, expected, strict=True):
        assert choice["text"] == right["text"]
        logprobs = right["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)


def test_it_embeds_with_a_decoder_whose_tensors_have_no_prefix(installed, tmp_path):
    folder = save_pooled_model(tmp_path / "embedder", "llama")
    save_modules(folder, ("Pooling", {"pooling_mode": "lasttoken"}), ("Normalize", None))
    with Server(folder, "--backend", "numpy", env=installed) as server:
        data = server.post("/v1/embeddings", input=TEXTS).json["data"]
    expected = unit(np.stack([states[-1] for states in reference_states(folder, TEXTS)]))
    assert np.array([each["embedding"] for each in data]) == pytest.approx(expected, abs=1e-4)
