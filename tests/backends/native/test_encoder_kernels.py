"""The kernels that only encoders use, against NumPy on the same inputs."""

from itertools import pairwise
from statistics import NormalDist

import numpy as np
import pytest
from support.plans import Harness, error, normal, operand, pack

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels

pytestmark = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())


@pytest.mark.parametrize("width", [7, 64, 105])
def test_layer_norm_of_rows_far_from_zero(instruction_set, width):
    harness, weights = Harness(instruction_set, normal(9, width) + 30), normal(2, width, seed=1)
    output = harness.plan.add_buffer(width, False)
    harness.plan.add_layer_norm(harness.columns(), weights, 1e-5, output)
    centred = harness.values - harness.values.mean(1, keepdims=True, dtype=float)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * weights[0] + weights[1]
    assert error(harness.read(output), expected) < 1e-5


@pytest.mark.parametrize(("name", "gain"), [("relu", 1), ("gelu", 1), ("gelu", 0.05)])
@pytest.mark.parametrize("rows", [1, 5, 150])
def test_a_plain_mlp_adds_onto_the_residual(instruction_set, rows, name, gain):
    harness = Harness(instruction_set, normal(rows, 70))
    up, bias, down = normal(192, 70, seed=1), normal(192, seed=2), normal(70, 192, seed=3) / 100
    up, down = up * gain, down / gain
    packed = pack(instruction_set, up, 8, bias), name, pack(instruction_set, down, 8)
    harness.plan.add_plain_mlp(harness.columns(), *packed, (harness.input, 1, True))
    x = harness.values
    hidden = x @ up.T + bias
    hidden *= hidden > 0 if name == "relu" else np.vectorize(NormalDist().cdf)(hidden)
    assert error(harness.read(harness.input), x + hidden @ down.T) < 0.02


@pytest.mark.parametrize(
    ("radius", "has_bias"), [(700, False), (700, True), (0, False), (45, True)]
)
@pytest.mark.parametrize("lengths", [[700], [1, 33, 2, 257, 64]])
def test_full_attention_stays_within_each_sequence(instruction_set, lengths, radius, has_bias):
    heads, kv_heads, size, longest = 4, 2, 24, 700
    harness = Harness(instruction_set, normal(sum(lengths), (heads + 2 * kv_heads) * size))
    edges = np.cumsum([0, heads, kv_heads, kv_heads]) * size
    inputs = [harness.columns(a, b - a, head_size=size) for a, b in pairwise(edges)]
    biases = normal(heads, 2 * longest + _kernels.BLOCK, seed=1) * has_bias
    plan, width = harness.plan, heads * size
    output = plan.add_buffer(width, False)
    plan.add_full_attention(*inputs, 0.3, radius, longest, biases if has_bias else None, output)
    plan.add_gather(operand(output, width), plan.add_buffer(width, True))
    sequences = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    actual = np.zeros((sum(lengths), 128), np.float32)
    batch = StepBatch.from_chunks([Chunk(each.tolist(), 0, [0], len(each)) for each in sequences])
    plan.run(batch, (np.zeros(0, np.uint8),) * 3, actual)

    parts = np.split(harness.values, edges[1:-1], 1)
    for rows in sequences:
        q, k, v = (each[rows].reshape(len(rows), -1, size).swapaxes(0, 1) for each in parts)
        offsets = rows - rows[:, None]
        scores = 0.3 * q @ k.repeat(2, 0).mT + biases[:, longest + offsets] * np.log(2)
        weights = np.exp(scores) * (abs(offsets) <= radius)
        expected = weights / weights.sum(2, keepdims=True) @ v.repeat(2, 0)
        assert error(actual[rows, :width], np.hstack(expected)) < 2e-3


def test_a_sequence_longer_than_the_biases_is_refused(instruction_set):
    harness = Harness(instruction_set, normal(9, 32))
    output = harness.plan.add_buffer(32, False)
    harness.plan.add_full_attention(*[harness.columns()] * 3, 1, 8, 8, None, output)
    with pytest.raises(ValueError, match="too long"):
        harness.read(output)
