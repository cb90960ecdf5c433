"""Gates, and the routing of tokens to experts."""

import math

import numpy as np

from stoker.backends.openvino.nodes import Node, reshaped
from stoker.backends.openvino.runtime import grouped_matmul, opset
from stoker.models.ops import Experts, Gating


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


class Routing:
    """One layer's choices. Each pair of a token and an expert gets a row, sorted by expert."""

    def __init__(self, scores: Node, experts: Experts, scales: Node | None) -> None:
        ranked = scores if experts.normalizes else opset.softmax(scores, 1)
        shares, chosen = opset.topk(ranked, np.int32(experts.top_k), 1, "max", "value").outputs()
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

    def product(self, pairs: Node, matrices: Node, biases: Node | None) -> Node:
        """With each pair's own of `[experts, outputs, inputs]`. No other matrix is read."""
        product = grouped_matmul(pairs, matrices, self._ends)
        if biases is None:
            return product
        return opset.add(product, opset.gather(biases, self._experts, 0))

    def combine(self, pairs: Node) -> Node:
        """Back to a row for each token: the weighted sum of its pairs."""
        by_token = opset.gather(pairs, self._rows, 0)
        return opset.reduce_sum(opset.multiply(by_token, self._shares), [1], False)
