"""Gates, and the routing of tokens to experts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stoker.backends.openvino.nodes import Node, reshaped, width_of
from stoker.backends.openvino.runtime import NodeFactory, grouped_matmul, opset
from stoker.models.ops import GELU_TANH, SILU, Experts, Gating, Linear, SigmoidChoice
from stoker.protocol.arrays import Floats

# Added to biases: the sum with one of only zeros would be removed, and the form with it.
_NOT_ZERO = np.float32(1e-30)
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


def tiled_stacks(experts: Experts) -> list[list[Linear]] | None:
    """The layers of each product in `tiled_experts`. None if neither of its forms fits."""
    mlps, first = experts.mlps, experts.mlps[0]
    downs, gating = [mlp.down for mlp in mlps], first.gating
    biases = [layer.bias is not None for layer in (first.gate, first.up, first.down)]
    if gating in _TILED_GATES and not any(biases):
        return [[mlp.gate for mlp in mlps], [mlp.up for mlp in mlps], downs]
    if math.isfinite(gating.limit) and gating.up_offset and not gating.cubic and all(biases):
        return [[layer for mlp in mlps for layer in (mlp.gate, mlp.up)], downs]
    return None


def tiled_experts(
    x: Node,
    choices: Choices,
    experts: Experts,
    matrices: Sequence[Node],
    biases: Sequence[Floats | None],
) -> Node:
    """Every expert on every token, in just the forms that an x86 CPU's compiler recognises.

    It then runs only the chosen pairs, with none of `Routing`'s sorting and copying, nor the search
    that it adds to `grouped_matmul`, whose time grows with the square of the tokens. The forms have
    no place for a rotation before `down`.

    `matrices` and `biases` follow `tiled_stacks`: `[experts, outputs, inputs]` and
    `[experts, 1, outputs]`.
    """

    def product(inputs: Node, at: int) -> Node:
        outputs = opset.matmul(inputs, matrices[at], False, True)
        bias = biases[at]
        return outputs if bias is None else opset.add(outputs, opset.constant(bias + _NOT_ZERO))

    count, gating = len(experts.mlps), experts.mlps[0].gating
    width, inner = experts.mlps[0].down.weight.shape
    if len(matrices) == 2:  # this form starts with a reshape, which must not look needless
        x = reshaped(opset.unsqueeze(x, 0), width_of(x))
    copies = opset.reshape(opset.tile(x, [count, 1]), [count, -1, width_of(x)], False)
    if len(matrices) == 2:
        both = product(copies, 0)
        # Slices of one axis would become a split before the form is looked for.
        gates, ups = (
            opset.slice(both, [0, at], [count, at + inner], [1, 1], [0, 2]) for at in (0, inner)
        )
        hidden = gated(gates, ups, gating)
    else:
        hidden = opset.multiply(_TILED_GATES[gating](product(copies, 0)), product(copies, 1))
    outputs = opset.reshape(product(hidden, -1), [count, 1, -1, width], False)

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
