"""Each kernel against NumPy, through small plans. Runs under the sanitizers too, so no PyTorch."""

import math
from dataclasses import astuple
from typing import get_args

import numpy as np
import pytest
from support.plans import (
    SILU,
    Harness,
    error,
    normal,
    pack,
    rms_norm,
    sigmoid,
)

from stoker.backends.native import _kernels
from stoker.backends.native.packing import padded
from stoker.backends.native.tape import NO_BUFFER
from stoker.checkpoint.quantize import rotate
from stoker.models.cache_specs import StateSpec
from stoker.models.ops import GELU_TANH, Activation

pytestmark = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())

# Relative error of normally distributed weights, with a margin of about a tenth.
WEIGHT_ERROR = {8: 0.0062, 7: 0.0125, 6: 0.025, 5: 0.05, 4: 0.1}


@pytest.mark.parametrize("bits", WEIGHT_ERROR)
def test_packing_keeps_the_weights(instruction_set, bits):
    table = normal(70, 192)
    harness = Harness(instruction_set, table, bits)
    assert error(harness.read(harness.input), table) < WEIGHT_ERROR[bits] + 0.001


def test_a_weight_that_is_not_finite_is_refused(instruction_set):
    values = normal(40, 70)
    values[35, 69] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        pack(instruction_set, values, 8)


@pytest.mark.parametrize("bits", WEIGHT_ERROR)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 64, 32), (2, 5, 3), (5, 200, 300), (13, 700, 75), (140, 100, 33)],
)
def test_normed_product_with_bias(instruction_set, bits, rows, inputs, outputs):
    harness = Harness(instruction_set, normal(rows, inputs) * 3)
    weight, bias, norm = normal(outputs, inputs, seed=1), normal(outputs), normal(inputs, seed=2)
    output = harness.plan.add_buffer(outputs, False)
    matrix = pack(instruction_set, weight, bits, bias)
    harness.plan.add_linear(harness.columns(norm=norm), matrix, (output, 0.5, False))
    stored = Harness(instruction_set, weight, bits)
    expected = 0.5 * (rms_norm(harness.values, norm) @ stored.values.T + bias)
    assert error(harness.read(output, outputs), expected) < 0.025


@pytest.mark.parametrize("bits", WEIGHT_ERROR)
def test_products_of_every_shape_have_the_portable_kernels_bits(instruction_set, bits):
    """Rows and groups go in tiles and stretches, whose sizes differ from set to set."""
    outputs = 100  # enough panels for both threads, so that the rows are not divided too

    def product(name, rows, groups):
        harness = Harness(name, normal(rows, groups * _kernels.GROUP))
        weight = normal(outputs, groups * _kernels.GROUP, seed=1)
        output = harness.plan.add_buffer(outputs, False)
        matrix = pack(name, weight, bits, normal(outputs))
        harness.plan.add_linear(harness.columns(), matrix, (output, 1, False))
        return harness.read(output, outputs)

    for shape in [(7, 5), (12, 1), (15, 2), (16, 3), (17, 4), (33, 6), (48, 7), (132, 9), (20, 8)]:
        assert np.array_equal(product(instruction_set, *shape), product("portable", *shape)), shape


@pytest.mark.parametrize("bits", WEIGHT_ERROR)
def test_the_largest_codes_do_not_saturate(instruction_set, bits):
    # One spike becomes a whole group of equal, extreme codes once it is rotated.
    spikes = np.zeros((4, 64), np.float32)
    spikes[:, :2] = [[1, 0], [-1, 0], [0, 1], [0, -1]]
    spikes = np.vstack([spikes, spikes[0] + spikes[2] * 30])
    harness = Harness(instruction_set, spikes)
    output = harness.plan.add_buffer(5, False)
    harness.plan.add_linear(
        harness.columns(), pack(instruction_set, spikes, bits), (output, 1, False)
    )
    stored = Harness(instruction_set, spikes, bits)
    assert error(harness.read(output, 5), harness.values @ stored.values.T) < 0.02


def with_balance(matrix, balance):
    return *matrix, padded(balance, _kernels.GROUP)


@pytest.mark.parametrize("bits", WEIGHT_ERROR)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_balance_cancels_out_and_tames_a_large_input(instruction_set, bits, rows):
    sizes = np.where(np.arange(150) % 50, 1, 400).astype("f")
    weight, balance = normal(70, 150, seed=1) / sizes, 1 / sizes

    def product_error(matrix):
        harness = Harness(instruction_set, normal(rows, 150) * sizes)
        output = harness.plan.add_buffer(70, False)
        harness.plan.add_linear(harness.columns(), matrix, (output, 1, False))
        return error(harness.read(output, 70), harness.values @ weight.T)

    balanced = with_balance(pack(instruction_set, weight / balance, bits), balance)
    limit = 1.2 * np.hypot(WEIGHT_ERROR[bits], 0.008)
    assert product_error(balanced) < limit < product_error(pack(instruction_set, weight, bits)) / 3


@pytest.mark.parametrize("bits", WEIGHT_ERROR)
@pytest.mark.parametrize("rows", [4, 64])
def test_no_sum_of_16_bits_overflows(instruction_set, bits, rows):
    """Every code is the highest or the lowest, and inputs rotate to long runs of one sign."""
    tiles = np.zeros(_kernels.packed_size(64, 64, bits), np.uint8).reshape(2, -1)
    tiles[0] = 0xFF
    tiles[:, :64] = np.tile(np.array([0x80, 0x3F], np.uint8), 32)  # each scale is 1
    rotated = np.where(np.arange(64) < np.linspace(64, 1, rows)[:, None], 1, 0.0)
    rotated *= (-1) ** np.arange(rows)[:, None]
    harness = Harness(instruction_set, rotate(rotated.astype("f")))
    output = harness.plan.add_buffer(64, False)
    matrix = with_balance((tiles.ravel(), None, 64, bits), np.ones(64, "f"))
    harness.plan.add_linear(harness.columns(), matrix, (output, 1, False))
    levels = np.repeat([2 ** (bits - 1) - 1, -(2 ** (bits - 1))], 32)
    expected = 8 * rotate(harness.values).sum(1, keepdims=True) * levels
    assert max(map(error, harness.read(output), expected)) < 0.05


def test_squares_sum_each_input_after_its_norm(instruction_set):
    harness, norm = Harness(instruction_set, normal(30, 100)), normal(100, seed=1)
    gate, up = normal(64, 100, seed=2) / 10, normal(64, 100, seed=3) / 10
    inputs, hidden = np.zeros(128, "f"), np.zeros(64, "f")
    matrices = (
        pack(instruction_set, np.vstack([gate, up]), 8),
        pack(instruction_set, gate.T.copy(), 8),
    )
    mlp = (*matrices[0], None, inputs), (*matrices[1], None, hidden), SILU
    harness.plan.add_mlp(harness.columns(norm=norm), mlp, (harness.input, 1, True))
    harness.read(harness.input, chunk_size=17)
    x = rms_norm(harness.values, norm)
    assert error(inputs[:100], (x**2).sum(0)) < 1e-6
    assert error(hidden, ((x @ gate.T * sigmoid(x @ gate.T) * (x @ up.T)) ** 2).sum(0)) < 0.02


@pytest.mark.parametrize("gating", [SILU, astuple(GELU_TANH), (1.702, 0, 1.2, 1), (0.2, 1, 9, 0)])
def test_gated_mlp_adds_onto_the_residual(instruction_set, gating):
    harness = Harness(instruction_set, normal(9, 100))
    gate, up = normal(128, 100, seed=1) / 4, normal(128, 100, seed=2) / 10
    down = normal(100, 128, seed=3) / 10
    interleaved = np.vstack([gate[:64], up[:64], gate[64:], up[64:]])
    mlp = pack(instruction_set, interleaved, 8), pack(instruction_set, down, 7), gating
    harness.plan.add_mlp(harness.columns(), mlp, (harness.input, 2, True))
    x, (linear, cubic, limit, up_offset) = harness.values, gating
    g, u = np.minimum(x @ gate.T, limit), np.clip(x @ up.T, -limit, limit)
    hidden = g * sigmoid(linear * g + cubic * g**3) * (u + up_offset)
    assert error(harness.read(harness.input), x + 2 * hidden @ down.T) < 0.03


def rotated(heads, frequencies, gain):
    """`heads` is [..., tokens, size]."""
    half = len(frequencies)
    turn = gain * np.exp(1j * np.arange(heads.shape[-2])[:, None] * frequencies)
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turn
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], -1)


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "size", "rotary", "window", "has_sinks"),
    [
        (1100, 2, 1, 32, 32, 0, False),
        (700, 3, 3, 24, 12, 200, True),
        (70, 10, 2, 128, 128, 1, False),
        (45, 7, 1, 80, 0, 0, True),
        (40, 2, 1, 512, 128, 0, False),
    ],
)
@pytest.mark.parametrize(("borrows", "element_bytes"), [(False, 2), (True, 2), (False, 1)])
def test_attention(
    instruction_set,
    tokens,
    heads,
    kv_heads,
    size,
    rotary,
    window,
    has_sinks,
    borrows,
    element_bytes,
):
    harness = Harness(instruction_set, normal(tokens, (heads + 2 * kv_heads) * size))
    plan, angles = harness.plan, NO_BUFFER
    frequencies = (100 ** -np.linspace(0, 1, rotary // 2)).astype(np.float32)
    if rotary:
        angles = plan.add_buffer(rotary, False)
        plan.add_angles(frequencies, 1.1, angles)
    output, norms = plan.add_buffer(heads * size, False), normal(3, size, seed=1)
    sinks = normal(heads, seed=2) * 3 + 2 if has_sinks else None
    queries, keys, values = (
        harness.columns(first * size, count * size, head_size=size, norm=norm, angles=rope)
        for first, count, norm, rope in zip(
            [0, heads, heads + kv_heads],
            [heads, kv_heads, kv_heads],
            norms,
            [angles, angles, NO_BUFFER],
            strict=True,
        )
    )
    plan.add_cache(1, 8, window)  # so that the one in use is not at the start of its block
    cache = plan.add_cache(kv_heads, size, window, element_bytes)
    plan.add_attention(queries, keys, values, cache, sinks, 0 if borrows else 0.3, output)
    if borrows:
        plan.add_attention(queries, None, None, cache, sinks, 0.3, output)

    parts = harness.values.reshape(tokens, -1, size).transpose(1, 0, 2)
    q, k, v = map(rms_norm, np.split(parts, [heads, heads + kv_heads]), norms)
    q, k = rotated(q, frequencies, 1.1), rotated(k, frequencies, 1.1)
    k, v = (x.repeat(heads // kv_heads, 0) for x in (k, v))
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    is_seen = (distance >= 0) & (distance < (window or tokens))
    weights = np.exp(0.3 * q @ k.transpose(0, 2, 1)) * is_seen
    weights /= weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if has_sinks else 0)
    expected = (weights @ v).transpose(1, 0, 2).reshape(tokens, -1)
    actual = harness.read(output, heads * size)
    assert max(map(error, actual, expected)) < (0.004 if element_bytes == 2 else 0.05)


def test_a_sink_far_above_every_score_takes_everything(instruction_set):
    harness = Harness(instruction_set, normal(5, 32))
    plan, x = harness.plan, harness.columns()
    output = plan.add_buffer(32, False)
    plan.add_attention(x, x, x, plan.add_cache(1, 32, 0), np.array([1e4], "f"), 0.1, output)
    assert np.abs(harness.read(output)).max() < 1e-12


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("heads", "size"), [(1, 701), (5, 24), (3, 1)])
def test_a_copy_norms_each_head(instruction_set, heads, size, accumulate):
    width, norm = heads * size, normal(size, seed=1)
    harness = Harness(instruction_set, normal(50, width + 3))
    output = harness.plan.add_buffer(width, False)
    harness.plan.add_copy(harness.columns(0, width), (output, -2, False))
    source = harness.columns(3, width, head_size=size, norm=norm)
    harness.plan.add_copy(source, (output, 0.5, accumulate))
    x = harness.values
    normed = rms_norm(x[:, 3:].reshape(50, heads, size), norm).reshape(50, width)
    assert error(harness.read(output, width), 0.5 * normed - 2 * accumulate * x[:, :width]) < 1e-6


def test_a_copy_rotates_each_head(instruction_set):
    harness, frequencies = Harness(instruction_set, normal(9, 100)), normal(19)
    angles, output = (harness.plan.add_buffer(width, False) for width in (38, 100))
    harness.plan.add_angles(frequencies, 1.1, angles)
    harness.plan.add_copy(harness.columns(head_size=50, angles=angles), (output, 1, False))
    expected = rotated(harness.values.reshape(9, 2, 50).transpose(1, 0, 2), frequencies, 1.1)
    assert error(harness.read(output), np.hstack(expected)) < 1e-5


ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "soft_cap": lambda x: 3 * np.tanh(x / 3),
}


@pytest.mark.parametrize("name", [*get_args(Activation), "soft_cap"])
def test_activation(instruction_set, name):
    harness = Harness(instruction_set, normal(4, 75) * np.array([[0.01], [1], [5], [1e4]], "f"))
    harness.plan.add_activation(harness.columns(), name, 3, harness.input)
    expected = ACTIVATIONS[name](harness.values.astype(float))
    np.testing.assert_allclose(harness.read(harness.input), expected, rtol=1e-5, atol=1e-5)


def test_the_cap_does_not_hide_a_nan(instruction_set):
    harness = Harness(instruction_set, normal(2, 20))
    harness.plan.add_copy(harness.columns(), (harness.input, np.nan, False))
    harness.plan.add_activation(harness.columns(), "soft_cap", 3, harness.input)
    assert np.isnan(harness.read(harness.input)).all()


@pytest.mark.parametrize("other_width", [1, 37])
def test_multiply(instruction_set, other_width):
    harness = Harness(instruction_set, normal(600, 64))
    output, x = harness.plan.add_buffer(37, False), harness.values
    other = harness.columns(64 - other_width, other_width)
    harness.plan.add_multiply(harness.columns(1, 37), other, output)
    assert np.array_equal(harness.read(output, 37), x[:, 1:38] * x[:, -other_width:])


@pytest.mark.parametrize(
    ("tokens", "key_heads", "value_heads", "key_size", "value_size", "taps"),
    [(40, 1, 2, 128, 128, 4), (70, 2, 6, 20, 45, 3), (9, 3, 3, 33, 7, 1)],
)
def test_gated_delta(instruction_set, tokens, key_heads, value_heads, key_size, value_size, taps):
    spec = StateSpec(key_heads, value_heads, key_size, value_size, taps)
    channels, width = spec.channels, value_heads * value_size
    convolution = normal(taps, channels, seed=1)
    rates = np.geomspace(0.01, 3, value_heads, dtype="f")
    biases = np.linspace(-6, 3, value_heads, dtype="f")

    def run(chunk_size):
        harness = Harness(instruction_set, normal(tokens, channels + 2 * value_heads))
        gates = (harness.columns(channels + part * value_heads, value_heads) for part in range(2))
        inputs, output = (
            (harness.columns(0, channels), *gates),
            harness.plan.add_buffer(width, False),
        )
        for layer_rates in (rates * 2, rates):  # each layer has a state of its own
            harness.plan.add_delta(
                *inputs, (astuple(spec), convolution, layer_rates, biases), output
            )
        return harness.values, harness.read(output, width, chunk_size)

    x, actual = run(None)
    qkv, decay, strength = np.split(x.astype(float), [channels, channels + value_heads], axis=1)
    qkv = np.pad(qkv, [(taps - 1, 0), (0, 0)])
    qkv = sum(qkv[tap : tap + tokens] * convolution[tap] for tap in range(taps))
    *qk, v = np.split(qkv * sigmoid(qkv), [key_heads * key_size, 2 * key_heads * key_size], axis=1)
    qk = np.reshape(qk, (2, tokens, key_heads, 1, key_size)).repeat(value_heads // key_heads, 2)
    q, k = qk / np.sqrt((qk * qk).sum(-1, keepdims=True) + 1e-6)
    state = np.zeros((value_heads, key_size, value_size))
    for t in range(tokens):
        state *= np.exp(-rates * np.logaddexp(0, decay[t] + biases))[:, None, None]
        miss = v[t].reshape(value_heads, 1, value_size) - k[t] @ state
        state += k[t].transpose(0, 2, 1) * miss * sigmoid(strength[t])[:, None, None]
        assert error(actual[t], (q[t] @ state).ravel() / key_size**0.5) < 3e-5
    for chunk_size in (1, 2, 7):
        assert np.array_equal(run(chunk_size)[1], actual)
