"""A folder that optimum-intel exported, against transformers on the original."""

import logging

import numpy as np
import pytest
from support.families import FAMILIES
from support.server import Server, error_line, run_stoker
from support.steps import open_backend, run_together
from support.tiny import random_tokens, reference_logits, save_tiny_checkpoint

pytestmark = pytest.mark.outside


def test_an_export_is_served_with_the_same_logits(run_program, tmp_path, caplog):
    # One layer sees all tokens and the other a window, so each needs its own pool.
    original = save_tiny_checkpoint(tmp_path / "original", **FAMILIES["qwen2-late-window"])
    exported = tmp_path / "exported"
    run_program(
        *("optimum-cli", "export", "openvino", "--model", original, exported),
        *("--task", "text-generation-with-past", "--weight-format", "fp32"),
    )
    assert not list(exported.glob("*.safetensors"))

    prompts = [random_tokens(length, length) for length in (300, 1, 45)]
    options = {"echo": True, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}
    with Server(exported, "--kv-cache-dtype", "f32") as server:
        choices = server.complete(prompt=prompts, seed=0, **options)["choices"]
    texts = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
    for choice, ids, logits in zip(choices, texts, reference_logits(original, texts), strict=True):
        rows = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:-1]
        expected = rows[np.arange(len(rows)), ids[1:]]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=5e-3)

    options = {"backend": "openvino", "cache_dir": str(tmp_path / "cache")}
    with caplog.at_level(logging.INFO):
        starts = [open_backend(exported, **options) for _ in range(2)]
    assert caplog.text.count("Imported the graph") == 1
    assert np.array_equal(*(run_together(each, prompts[2:], [40, 1])[0] for each in starts))

    serve = ["serve", exported, "--port", 0]
    assert "leave out --weights" in error_line(run_stoker(*serve, "--weights", "int4"))
    weights = exported / "openvino_model.bin"
    weights.write_bytes(weights.read_bytes()[:1000])
    assert "cannot read" in error_line(run_stoker(*serve))
