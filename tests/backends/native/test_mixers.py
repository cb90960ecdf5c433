"""The kernels that only some families' mixers use, against NumPy on the same inputs."""

import numpy as np
import pytest
from support.plans import Harness, error, normal, operand, pack, rms_norm, sigmoid, stacked

from stoker.backends.native import _kernels
from stoker.backends.native.packing import padded

pytestmark = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())


def convolved(x, taps, bias):
    history = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
    return sum(history[at : at + len(x)] * tap for at, tap in enumerate(taps)) + bias


@pytest.mark.parametrize("chunk_size", [1, 7, None])
def test_a_convolution_alone(instruction_set, chunk_size):
    harness, taps, bias = Harness(instruction_set, normal(40, 105)), normal(10, 105), normal(105)
    output = harness.plan.add_buffer(105, False)
    rule = (0, 3, 0, 35, 10), taps, None, None, bias
    harness.plan.add_delta(harness.columns(), None, None, rule, output)
    expected = convolved(harness.values, taps, bias)
    assert error(harness.read(output, chunk_size=chunk_size), expected) < 1e-6


@pytest.mark.parametrize("chunk_size", [1, 7, None])
def test_a_selective_scan(instruction_set, chunk_size):
    groups, heads, key_size, value_size = 2, 4, 21, 40
    channels = 2 * groups * key_size + heads * value_size
    harness = Harness(instruction_set, normal(50, channels + heads))
    taps, bias = normal(4, channels, seed=1) / 2, normal(channels, seed=2)
    rates, step_bias, skips = (
        np.exp(normal(heads) - 2),
        normal(heads, seed=3),
        normal(heads, seed=4),
    )
    output = harness.plan.add_buffer(heads * value_size, False)
    rule = (groups, heads, key_size, value_size, 4), taps, rates, step_bias, bias, skips
    inputs = harness.columns(0, channels), harness.columns(channels, heads)
    harness.plan.add_delta(*inputs, None, rule, output)

    mixed = convolved(harness.values[:, :channels], taps, bias)
    steps = np.logaddexp(harness.values[:, channels:] + step_bias, 0)
    state, expected = np.zeros((heads, key_size, value_size)), []
    for row, dt in zip(mixed * sigmoid(mixed), steps, strict=True):
        q, k = row[: 2 * groups * key_size].reshape(2, groups, -1).repeat(heads // groups, 1)
        v = row[2 * groups * key_size :].reshape(heads, -1)
        state = state * np.exp(-rates * dt)[:, None, None] + np.einsum("hk,hv,h->hkv", k, v, dt)
        expected.append(np.einsum("hk,hkv->hv", q, state) + skips[:, None] * v)
    actual = harness.read(output, heads * value_size, chunk_size)
    assert error(actual, np.reshape(expected, actual.shape)) < 2e-5


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_each_head_has_its_own_matrix(instruction_set, rows):
    harness, matrices = Harness(instruction_set, normal(rows, 210)), normal(3, 41, 70, seed=1)
    output = harness.plan.add_buffer(123, False)
    stack = stacked([pack(instruction_set, matrix, 8) for matrix in matrices])
    harness.plan.add_head_linear(harness.columns(head_size=70), stack, output)
    expected = np.einsum("thi,hoi->tho", harness.values.reshape(rows, 3, 70), matrices)
    assert error(harness.read(output, 123), expected.reshape(rows, -1)) < 0.02


def test_heads_are_joined_and_matched(instruction_set):
    harness = Harness(instruction_set, normal(9, 64))
    x, plan = harness.values, harness.plan
    joined, gates, both = (plan.add_buffer(width, False) for width in (30, 3, 33))
    parts = harness.columns(0, 9, head_size=3), harness.columns(20, 21, head_size=7)
    plan.add_join(*parts, None, joined)
    plan.add_match(operand(joined, 30), harness.columns(34, 30), gates)
    plan.add_join(operand(joined, 30), operand(gates, 3), None, both)
    heads = np.concatenate([x[:, :9].reshape(9, 3, 3), x[:, 20:41].reshape(9, 3, 7)], 2)
    scores = (heads * x[:, 34:].reshape(9, 3, 10)).sum(2) / np.sqrt(10)
    actual = harness.read(both, 33)
    assert np.array_equal(actual[:, :30], heads.reshape(9, 30))
    assert error(actual[:, 30:], sigmoid(np.sign(scores) * np.sqrt(abs(scores)))) < 1e-5


def rotated(heads, positions, frequencies):
    angles, half = positions[:, None, None] * frequencies, len(frequencies)
    first, second, rest = np.split(heads, [half, 2 * half], axis=2)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], 2)


@pytest.mark.parametrize(("group", "top", "chunk_size"), [(4, 5, None), (2, 70, 37), (32, 1, 1)])
def test_sparse_attention_sees_the_best_groups_and_the_tail(
    instruction_set, group, top, chunk_size
):
    count, size, index_heads = 200, 24, 19
    harness = Harness(instruction_set, normal(count, (3 + index_heads + 1) * size))
    plan, norm, frequencies = harness.plan, 1 + normal(size) / 4, abs(normal(4))
    index = harness.columns(3 * size, index_heads * size), harness.columns(22 * size, size)
    plan.add_index(*index, (padded(norm, _kernels.GROUP), 1e-5), frequencies, 1, group, top)
    output, cache = plan.add_buffer(size, False), plan.add_cache(1, size, 0)
    qkv = (harness.columns(at * size, size) for at in range(3))
    plan.add_attention(*qkv, cache, None, 0.1, output, True)

    heads = harness.values.reshape(count, -1, size)
    cached = ((heads[:, -1].view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)  # bfloat16
    means = cached[: count // group * group].reshape(-1, group, 1, size).mean(1)
    keys = rotated(rms_norm(means, norm), np.arange(len(means)) * group, frequencies)[:, 0]
    expected = []
    for at, row in enumerate(heads):
        whole = (at + 1) // group
        best = np.argsort(-np.maximum(row[3:-1] @ keys[:whole].T, 0).sum(0))[:top]
        seen = [*(best[:, None] * group + np.arange(group)).ravel(), *range(whole * group, at + 1)]
        weights = np.exp(0.1 * heads[seen, 1] @ row[0])
        expected.append(weights @ heads[seen, 2] / weights.sum())
    assert abs(harness.read(output, size, chunk_size) - expected).max() < 3e-3
