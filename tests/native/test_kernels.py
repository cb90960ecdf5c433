"""Each kernel against NumPy, through small plans. Runs under the sanitizers too, so no PyTorch."""

import numpy as np
import pytest
from support.plans import Harness, pack

from stoker.backends.native import _kernels

pytestmark = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())

# Relative error of normally distributed weights, with a margin of about a tenth.
WEIGHT_ERROR = {8: 0.0062, 7: 0.0125, 4: 0.1}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


@pytest.mark.parametrize("bits", [8, 7, 4])
def test_packing_keeps_the_weights(instruction_set, bits):
    table = normal(70, 192)
    harness = Harness(instruction_set, table, bits)
    assert error(harness.read(harness.input), table) < WEIGHT_ERROR[bits] + 0.001


def test_a_weight_that_is_not_finite_is_refused(instruction_set):
    values = normal(40, 70)
    values[35, 69] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        pack(instruction_set, values, 8)


@pytest.mark.parametrize("bits", [8, 7, 4])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (2, 5, 3), (13, 700, 75), (140, 100, 33)]
)
def test_normed_product_with_bias(instruction_set, bits, rows, inputs, outputs):
    harness = Harness(instruction_set, normal(rows, inputs) * 3)
    weight, bias, norm = normal(outputs, inputs, seed=1), normal(outputs), normal(inputs, seed=2)
    output = harness.plan.add_buffer(outputs, False)
    matrix = pack(instruction_set, weight, bits, bias)
    harness.plan.add_product(harness.input, harness.norm(norm), matrix, None, 0.5, False, output)
    stored = Harness(instruction_set, weight, bits)
    expected = 0.5 * (rms_norm(harness.values, norm) @ stored.values.T + bias)
    assert error(harness.read(output, outputs), expected) < 0.025


@pytest.mark.parametrize("bits", [8, 7, 4])
def test_the_largest_codes_do_not_saturate(instruction_set, bits):
    # One spike becomes a whole group of equal, extreme codes once it is rotated.
    spikes = np.zeros((4, 64), np.float32)
    spikes[:, :2] = [[1, 0], [-1, 0], [0, 1], [0, -1]]
    spikes = np.vstack([spikes, spikes[0] + spikes[2] * 30])
    harness = Harness(instruction_set, spikes)
    output = harness.plan.add_buffer(5, False)
    harness.plan.add_product(
        harness.input, None, pack(instruction_set, spikes, bits), None, 1, False, output
    )
    stored = Harness(instruction_set, spikes, bits)
    assert error(harness.read(output, 5), harness.values @ stored.values.T) < 0.02


def test_gated_mlp_adds_onto_the_residual(instruction_set):
    harness = Harness(instruction_set, normal(9, 100))
    gate, up = normal(128, 100, seed=1) / 4, normal(128, 100, seed=2) / 10
    down = normal(100, 128, seed=3) / 10
    interleaved = np.vstack([gate[:64], up[:64], gate[64:], up[64:]])
    matrices = pack(instruction_set, interleaved, 8), pack(instruction_set, down, 7)
    harness.plan.add_product(harness.input, None, *matrices, 2, True, harness.input)
    x = harness.values
    hidden = x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)
    assert error(harness.read(harness.input), x + 2 * hidden @ down.T) < 0.03


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "size", "rotary", "window"),
    [
        (1100, 2, 1, 32, 32, 0),
        (700, 3, 3, 24, 12, 200),
        (70, 10, 2, 128, 128, 1),
        (45, 7, 1, 80, 0, 0),
    ],
)
def test_attention(instruction_set, tokens, heads, kv_heads, size, rotary, window):
    harness = Harness(instruction_set, normal(tokens, (heads + 2 * kv_heads) * size))
    plan, angles = harness.plan, -1
    frequencies = (100 ** -np.linspace(0, 1, rotary // 2)).astype(np.float32)
    if rotary:
        angles = plan.add_buffer(rotary, False)
        plan.add_angles(frequencies, 1.1, angles)
    output, norms = plan.add_buffer(heads * size, False), normal(2, size, seed=1)
    packed_norms = [harness.norm(norm, 32) for norm in norms]
    plan.add_attention(
        harness.input, (heads, kv_heads, size, window), *packed_norms, angles, 0.3, output
    )

    parts = harness.values.reshape(tokens, -1, size).transpose(1, 0, 2)
    q, k, v = np.split(parts, [heads, heads + kv_heads])
    q, k = rms_norm(q, norms[0]), rms_norm(k, norms[1])
    turn = 1.1 * np.exp(1j * np.arange(tokens)[:, None] * frequencies)
    for x in (q, k):
        turned = (x[..., : rotary // 2] + 1j * x[..., rotary // 2 : rotary]) * turn
        x[..., :rotary] = np.concatenate([turned.real, turned.imag], -1)
    k, v = (x.repeat(heads // kv_heads, 0) for x in (k, v))
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    scores = np.where(
        (distance >= 0) & (distance < (window or tokens)), 0.3 * q @ k.transpose(0, 2, 1), -np.inf
    )
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(tokens, -1)
    actual = harness.read(output, heads * size)
    assert max(map(error, actual, expected)) < 0.012
