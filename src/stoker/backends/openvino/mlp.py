"""Gates, and the routing of tokens to experts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.backends.openvino.nodes import Node, reshaped, width_of
from stoker.backends.openvino.runtime import NodeFactory, grouped_matmul, opset
from stoker.models.ops import GELU_TANH, SILU, Experts, Gating, SigmoidChoice

_TILED_GATES: dict[Gating, Callable[[Node], Node]] = {
    # `opset.swish` would add a second input, which the compiler does not recognise.
    SILU: lambda gates: NodeFactory("opset4").create("Swish", [gates.output(0)]),
    GELU_TANH: lambda gates: opset.gelu(gates, "tanh"),
}


def gated(gates: Node, ups: Node, gating: Gating) -> Node:
    if math.isfinite(gating.limit):
        gates = opset.minimum(gates, np.float32(gating.limit))
        ups = opset.clamp(ups, -float(gating.limit), float(gating.limit))
    if gating.up_offset:
        ups = opset.add(ups, np.float32(gating.up_offset))
    if gating.cubic:
        curve = opset.multiply(opset.multiply(gates, gates), np.float32(gating.cubic))
        slope = opset.add(curve, np.float32(gating.linear))
        opened = opset.multiply(gates, opset.sigmoid(opset.multiply(gates, slope)))
    else:
        opened = opset.swish(gates, np.float32(gating.linear))
    return opset.multiply(opened, ups)


def _highest(x: Node, count: int) -> list[Node]:
    """Of each row: the values, and their places."""
    return list(opset.topk(x, np.int32(count), 1, "max", "value").outputs())


def _choose_by_sigmoid(
    scores: Node, experts: Experts, choice: SigmoidChoice, bias: Node
) -> tuple[Node, Node]:
    weights, count = opset.sigmoid(scores), len(experts.mlps)
    ranks, size = opset.add(weights, bias), count // choice.num_groups
    if choice.top_groups < choice.num_groups:
        totals = opset.reduce_sum(_highest(reshaped(ranks, size), 2)[0], [1], False)
        groups = _highest(reshaped(totals, choice.num_groups), choice.top_groups)[1]
        owners = opset.constant(np.arange(count, dtype=np.int32)[None, None] // size)
        is_kept = opset.reduce_logical_or(opset.equal(opset.unsqueeze(groups, 2), owners), [1])
        ranks = opset.select(is_kept, ranks, np.finfo(np.float16).min.astype(np.float32))
    chosen = _highest(ranks, experts.top_k)[1]
    shares = opset.gather_elements(weights, chosen, 1)
    if experts.normalizes:
        total = opset.add(opset.reduce_sum(shares, [1], True), np.float32(choice.eps))
        shares = opset.divide(shares, total)
    return shares, chosen


class Choices(NamedTuple):
    """Each is `[tokens, top_k]`."""

    shares: Node
    experts: Node


def choose(scores: Node, experts: Experts, scales: Node | None, bias: Node | None) -> Choices:
    """`bias` is that of `experts.choice`."""
    if experts.choice:
        shares, chosen = _choose_by_sigmoid(scores, experts, experts.choice, bias)
    else:
        ranked = scores if experts.normalizes else opset.softmax(scores, 1)
        shares, chosen = _highest(ranked, experts.top_k)
        shares = opset.softmax(shares, 1) if experts.normalizes else shares
    if scales is not None:
        shares = opset.multiply(shares, opset.gather(scales, chosen, 0))
    return Choices(shares, chosen)


def can_be_tiled(experts: Experts) -> bool:
    mlp = experts.mlps[0]
    return mlp.gating in _TILED_GATES and not (mlp.gate.bias or mlp.up.bias or mlp.down.bias)


def tiled_experts(
    x: Node, choices: Choices, experts: Experts, gate: Node, up: Node, down: Node
) -> Node:
    """Every expert on every token, in just the form that an x86 CPU's compiler recognises.

    It then runs only the chosen pairs, with none of `Routing`'s sorting and copying, nor the search
    that it adds to `grouped_matmul`, whose time grows with the square of the tokens. The form has
    no place for a bias, or for a rotation before `down`.
    """
    count, width = len(experts.mlps), down.get_output_partial_shape(0)[1].get_length()
    copies = opset.reshape(opset.tile(x, [count, 1]), [count, -1, width_of(x)], False)
    gates, ups = (opset.matmul(copies, each, False, True) for each in (gate, up))
    hidden = opset.multiply(_TILED_GATES[experts.mlps[0].gating](gates), ups)
    outputs = opset.reshape(opset.matmul(hidden, down, False, True), [count, 1, -1, width], False)

    num_tokens = opset.gather(opset.shape_of(x, "i32"), [0], 0)
    zeros = opset.broadcast(
        np.float32(0), opset.concat([num_tokens, np.array([count], np.int32)], 0)
    )
    shares = opset.scatter_elements_update(zeros, choices.experts, choices.shares, 1)
    by_expert = opset.reshape(opset.transpose(shares, [1, 0]), [count, 1, -1, 1], False)
    return reshaped(opset.reduce_sum(opset.multiply(outputs, by_expert), [0], False), width)


class Routing:
    """Each pair of a token and one of its experts gets a row, sorted by expert."""

    def __init__(self, choices: Choices, experts: Experts) -> None:
        self._shares = reshaped(choices.shares, experts.top_k, 1)
        pairs = reshaped(choices.experts)
        count = opset.squeeze(opset.shape_of(pairs, "i32"), 0)
        self._experts, order = opset.topk(pairs, count, 0, "min", "value").outputs()
        self._tokens = opset.divide(order, np.int32(experts.top_k))
        # Sorting a permutation inverts it.
        self._rows = reshaped(opset.topk(order, count, 0, "min", "value").output(1), experts.top_k)
        # For each expert, the number of pairs with that one or an earlier one.
        every = opset.constant(np.arange(len(experts.mlps), dtype=np.int32))
        self._ends = opset.bucketize(every, self._experts, "i32", with_right_bound=False)

    def spread(self, x: Node) -> Node:
        """From a row for each token to a row for each pair."""
        return opset.gather(x, self._tokens, 0)

    def product(self, pairs: Node, matrices: Node) -> Node:
        """With each pair's own of `[experts, outputs, inputs]`. No other matrix is read."""
        return grouped_matmul(pairs, matrices, self._ends)

    def own_rows(self, table: Node) -> Node:
        """For each pair, its expert's."""
        return opset.gather(table, self._experts, 0)

    def combine(self, pairs: Node) -> Node:
        """Back to a row for each token: the weighted sum of its pairs."""
        by_token = opset.gather(pairs, self._rows, 0)
        return opset.reduce_sum(opset.multiply(by_token, self._shares), [1], False)
