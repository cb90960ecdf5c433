"""Gates, and the routing of tokens to experts."""

import math

import numpy as np

from stoker.backends.openvino.nodes import Node, reshaped
from stoker.backends.openvino.runtime import grouped_matmul, opset
from stoker.models.ops import Experts, Gating, SigmoidChoice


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


class Routing:
    """One layer's choices. Each pair of a token and an expert gets a row, sorted by expert."""

    def __init__(
        self, scores: Node, experts: Experts, scales: Node | None, bias: Node | None
    ) -> None:
        """`bias` is that of `experts.choice`."""
        if experts.choice:
            shares, chosen = _choose_by_sigmoid(scores, experts, experts.choice, bias)
        else:
            ranked = scores if experts.normalizes else opset.softmax(scores, 1)
            shares, chosen = _highest(ranked, experts.top_k)
            shares = opset.softmax(shares, 1) if experts.normalizes else shares
        if scales is not None:
            shares = opset.multiply(shares, opset.gather(scales, chosen, 0))
        self._shares = reshaped(shares, experts.top_k, 1)

        pairs = reshaped(chosen)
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

    def biased(self, pairs: Node, biases: Node | None) -> Node:
        return pairs if biases is None else opset.add(pairs, opset.gather(biases, self._experts, 0))

    def combine(self, pairs: Node) -> Node:
        """Back to a row for each token: the weighted sum of its pairs."""
        by_token = opset.gather(pairs, self._rows, 0)
        return opset.reduce_sum(opset.multiply(by_token, self._shares), [1], False)
