"""Ops in orders that no fused kernel covers, as a new family might write them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.plans import error, normal, pools_for, rms_norm

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels
from stoker.backends.native.packing import Packer, Precision
from stoker.backends.native.recorder import Recorder
from stoker.backends.native.weights import allocate
from stoker.checkpoint.weights import Role, Weight
from stoker.models.cache_specs import CacheSpec
from stoker.models.ops import Experts, GatedMlp, Linear, Norm
from stoker.models.rope import Rope

TOKENS, WIDTH, HEAD = 20, 96, 24
BEST = _kernels.instruction_sets()[0]
ARRAYS = {
    "table": normal(TOKENS, WIDTH),
    "a": normal(WIDTH, WIDTH, seed=1) / 10,
    "b": normal(WIDTH, WIDTH, seed=2) / 10,
    "narrow": normal(1, WIDTH) / 10,
    "row norm": normal(WIDTH, seed=3),
    "head norm": normal(HEAD, seed=4),
    "factor": normal(1) + 2,
}
WEIGHTS = {name: Weight(name, values.shape) for name, values in ARRAYS.items()}
TENSORS = SimpleNamespace(read=lambda w: ARRAYS[w.name][w.first_row :][: w.shape[0]].copy())
A, B, NARROW = (Linear(WEIGHTS[name]) for name in ("a", "b", "narrow"))
ROW_NORM, HEAD_NORM = (Norm(WEIGHTS[name], 1e-5) for name in ("row norm", "head norm"))
ROPE = Rope(HEAD, TOKENS, np.geomspace(1, 0.1, HEAD // 2))


class Eager:
    """The ops that these tests use, computed at once in NumPy."""

    def rms_norm(self, x, norm):
        heads = x.reshape(TOKENS, -1, norm.weight.size)
        return rms_norm(heads, TENSORS.read(norm.weight)).reshape(x.shape)

    head_norm = rms_norm

    def linear(self, x, layer):
        return x @ TENSORS.read(layer.weight).T

    def linears(self, x, layers):
        return [self.linear(x, layer) for layer in layers]

    def rope(self, x, rope):
        real, imaginary = np.split(x.reshape(TOKENS, -1, HEAD), 2, axis=-1)
        turn = np.exp(1j * np.arange(TOKENS)[:, None, None] * rope.short_frequencies)
        turned = (real + 1j * imaginary) * turn
        return np.concatenate([turned.real, turned.imag], -1).reshape(x.shape)

    def paged_attention(self, q, k, v, cache, scale):
        q, k, v = (x.reshape(TOKENS, -1, HEAD).transpose(1, 0, 2) for x in (q, k, v))
        weights = np.tril(np.exp(scale * q @ k.transpose(0, 2, 1)))
        return np.hstack(weights / weights.sum(-1, keepdims=True) @ v)

    def multiply(self, x, y):
        return x * y

    def scale(self, x, factor):
        return x * TENSORS.read(factor)

    def columns(self, x, start, stop):
        return x[:, start:stop]

    def add(self, residual, x, scale):
        return residual + scale * x

    def wanted_rows(self, x):
        return x


def parallel_branches(ops, x):
    normed = ops.rms_norm(x, ROW_NORM)
    first, second = ops.linear(normed, A), ops.linear(normed, B)
    return ops.add(ops.add(ops.add(x, first, 1), second, 2), normed, 1)


def a_product_used_twice(ops, x):
    product = ops.linear(x, A)
    return ops.multiply(ops.add(x, product, 1), product)


def norms_and_ropes_in_a_row(ops, x):
    x = ops.head_norm(ops.rope(ops.rope(ops.rms_norm(x, ROW_NORM), ROPE), ROPE), HEAD_NORM)
    return ops.add(ops.linear(x, A), ops.rope(x, ROPE), 1)


def a_residual_that_is_part_of_a_buffer(ops, x):
    first, gate, second = ops.linears(x, [A, NARROW, B])
    return ops.add(ops.add(second, ops.multiply(first, gate), 1), first, 1)


def attention_on_unrelated_values(ops, x):
    q, v = ops.rms_norm(ops.linear(x, A), ROW_NORM), ops.rope(ops.linear(x, B), ROPE)
    k = ops.rope(ops.head_norm(x, HEAD_NORM), ROPE)
    return ops.paged_attention(q, k, v, CacheSpec(WIDTH // HEAD, HEAD), 0.2)


def work_on_the_wanted_rows(ops, x):
    x = ops.wanted_rows(ops.columns(ops.rms_norm(x, ROW_NORM), 5, 5 + 2 * HEAD))
    return ops.scale(ops.rope(x, ROPE), WEIGHTS["factor"])


def recorder_for(weight_format="int8", num_layers=1):
    plan = _kernels.Plan(BEST, 2)
    ops = Recorder(plan, TENSORS, weight_format, num_layers, TOKENS)
    return plan, ops, ops.embed(replace(WEIGHTS["table"], role=Role.EMBEDDING), 1)


@pytest.mark.parametrize(
    "function",
    [
        parallel_branches,
        a_product_used_twice,
        norms_and_ropes_in_a_row,
        a_residual_that_is_part_of_a_buffer,
        attention_on_unrelated_values,
        work_on_the_wanted_rows,
    ],
)
def test_any_order_of_ops_is_computed(function):
    plan, ops, x = recorder_for()
    result = function(ops, x)
    if function is not work_on_the_wanted_rows:
        ops.wanted_rows(result)
    packer = Packer(TENSORS, BEST, 1)
    _, matrices = allocate({s: Precision(bits) for s, bits in ops.stacks.items()}, packer, [])
    packer.pack(matrices)
    ops.tape.play(matrices)
    expected = function(Eager(), ARRAYS["table"])
    width = expected.shape[1]
    actual = np.zeros((TOKENS, -(-width // _kernels.GROUP) * _kernels.GROUP), np.float32)
    batch = StepBatch.from_chunks([Chunk(range(TOKENS), 0, [0], TOKENS)])
    plan.run(batch, pools_for(plan, 1), actual)
    assert error(actual[:, :width], expected) < 0.04


def placed(linear, role, layer=0):
    return Linear(replace(linear.weight, role=role, layer=layer))


def mlp_in(layer):
    gate, down = placed(A, Role.GATE_UP, layer), Linear(A.weight.rows(0, 90))
    return GatedMlp(gate, gate, placed(down, Role.DOWN, layer))


def test_bits_follow_each_matrix_s_role_and_layer():
    """With int4, the first half's projections and the first eighth's MLPs get more bits."""
    _, ops, x = recorder_for("int4", num_layers=8)
    bits = []
    for layer in range(8):
        ops.linears(x, [placed(A, Role.QKV, layer), placed(NARROW, Role.QKV, layer)])
        ops.gated_mlp(x, mlp_in(layer))
        sources = [(stack.matrices[0], count) for stack, count in ops.stacks.items()]
        last = {part: n for each, n in sources if not each.interleaved for part in each.parts}
        bits.append((last[A], last[NARROW], sources[-1][1]))
    assert bits == [(7, 7, 7)] + [(7, 7, 4)] * 3 + [(4, 7, 4)] * 4


def test_attention_keeps_more_bits_beside_experts():
    _, ops, x = recorder_for("int4")
    ops.linear(x, placed(A, Role.OUTPUT))
    ops.experts(x, x, Experts(NARROW, (mlp_in(0),), top_k=1))
    ops.linear(x, placed(B, Role.OUTPUT))
    table, before, gate_up, _, after = ops.stacks.values()
    assert (table, before, gate_up, after) == (7, 4, 4, 7)
