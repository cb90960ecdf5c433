"""Calibration on tiny models. tests/models/test_accuracy.py has its effect on trained weights."""

import gc
import json
import logging
import shutil
import weakref

import numpy as np
import pytest
from support.families import FAMILIES
from support.steps import open_backend, relative_error, run_together
from support.tiny import (
    random_tokens,
    reference_logits,
    rewrite,
    save_tiny_checkpoint,
    unbalanced_copy,
)

from stoker.backends.memory import zeroed_pages
from stoker.backends.native import _kernels

PROMPT = random_tokens(100)


def logits(folder, **options):
    backend = open_backend(folder, backend="native", weight_cache_size=0, **options)
    return run_together(backend, [PROMPT], [100])[0]


@pytest.mark.parametrize("weights", ["int8", "int6", "int5", "int4"])
def test_large_channels_lose_their_cost(tiny_llama, tmp_path, weights):
    folder = unbalanced_copy(tiny_llama, tmp_path / "uneven")
    (expected,) = reference_logits(tiny_llama, [PROMPT])
    even, calibrated, plain = (
        relative_error(logits(each, weights=weights, calibration=calibration), expected).mean()
        for each, calibration in ((tiny_llama, True), (folder, True), (folder, False))
    )
    assert calibrated < 1.3 * even < plain / 1.5


def test_more_bits_are_more_accurate_and_calibration_adds_none(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, num_key_value_heads=4, num_hidden_layers=4)
    (expected,) = reference_logits(folder, [PROMPT])
    errors, sizes = [], []
    for weights in ("int8", "int6", "int5", "int4"):
        plain, calibrated = (
            open_backend(folder, backend="native", weights=weights, calibration=calibration)
            for calibration in (False, True)
        )
        assert 0.9 * plain.weight_bytes < calibrated.weight_bytes <= plain.weight_bytes
        errors.append(relative_error(run_together(calibrated, [PROMPT], [100])[0], expected).mean())
        sizes.append(calibrated.weight_bytes)
    assert errors == sorted(errors) and sizes[:3] == sorted(sizes[:3], reverse=True)


def test_bits_go_to_the_branch_that_matters(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, num_hidden_layers=4)

    def mute(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] /= 100

    rewrite(folder, mute)
    matrices = open_backend(folder, backend="native", weights="int6")._matrices
    bits = {stack.first_weight.name: matrix.bits for stack, matrix in matrices.items()}
    for part in ("gate", "down"):
        assert bits[f"model.layers.1.mlp.{part}_proj.weight"] == 4
        assert bits[f"model.layers.0.mlp.{part}_proj.weight"] >= 6


@pytest.mark.parametrize("family", ["llama3", "qwen3.5-moe"])
def test_every_machine_and_context_length_gets_the_same_weights(tmp_path, monkeypatch, family):
    folder = save_tiny_checkpoint(tmp_path, **FAMILIES[family])
    expected = logits(folder, threads=1)
    for number, name in enumerate(_kernels.instruction_sets()):
        monkeypatch.setattr(_kernels, "instruction_sets", lambda name=name: [name])
        assert np.array_equal(logits(folder, threads=9 - number, max_model_len=128), expected)


def test_the_rough_weights_are_freed_before_the_real_ones_are_made(tiny_llama, monkeypatch):
    made, alive = [], []

    def tracked(num_bytes):
        alive.append([each() is not None for each in made])
        made.append(weakref.ref(memory := zeroed_pages(num_bytes)))
        return memory

    for module in ("calibration", "weights"):
        monkeypatch.setattr(f"stoker.backends.native.{module}.zeroed_pages", tracked)
    gc.disable()
    try:
        logits(tiny_llama)
    finally:
        gc.enable()
    assert alive == [[], [False]]


def test_a_model_that_overflows_on_the_text_is_left_uncalibrated(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "huge")

    def overflow(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:] = 1e30

    rewrite(folder, overflow)
    matrices = open_backend(folder, backend="native")._matrices
    assert all(m.balance is None or np.isfinite(m.balance).all() for m in matrices.values())
    assert any(m.balance is None for s, m in matrices.items() if "q_proj" in s.first_weight.name)


def test_without_a_tokenizer_it_says_so(tiny_llama, tmp_path, caplog):
    folder = shutil.copytree(tiny_llama, tmp_path / "bare")
    (folder / "tokenizer.json").unlink()
    with caplog.at_level(logging.WARNING):
        assert np.array_equal(logits(folder), logits(tiny_llama, calibration=False))
    assert "not calibrated" in caplog.text


def test_tokens_past_the_model_s_vocabulary_are_left_out(tmp_path):
    folder = save_tiny_checkpoint(tmp_path, vocab_size=300)
    assert max(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"].values()) > 300
    assert "calibrated" in open_backend(folder, backend="native").description
