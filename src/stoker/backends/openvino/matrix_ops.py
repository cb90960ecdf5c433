"""The ops that multiply by the model's matrices, in whichever format those are held."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby

import numpy as np

from stoker.backends.adapters import is_adaptable
from stoker.backends.openvino import weights
from stoker.backends.openvino.adapters import Slots
from stoker.backends.openvino.mlp import Routing, gated
from stoker.backends.openvino.nodes import (
    Node,
    reshaped,
    scaled,
    split_columns,
    width_of,
)
from stoker.backends.openvino.runtime import grouped_matmul, opset
from stoker.backends.openvino.stored import has_few_bits, stored_matrix
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.quantize import hadamard
from stoker.checkpoint.weights import Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.models.ops import (
    Experts,
    GatedMlp,
    Linear,
)


class MatrixOps:
    def __init__(
        self, tensors: Tensors, weight_format: HeldFormat, pool: Executor, slots: Slots | None
    ) -> None:
        self._tensors = tensors
        self._keeps_stored = weight_format == "stored"  # where it can; the rest are int8
        self._format: WeightFormat = "int8" if weight_format == "stored" else weight_format
        self._pool = pool
        self._tables: dict[Weight, Node] = {}
        self.head_matrices: list[Weight] = []
        self._slots = slots
        self._slot_mask = slots and slots.mask(slots.token_slots)

    def linear(self, x: Node, layer: Linear) -> Node:
        return self._product(x, [layer])

    def float_linear(self, x: Node, layer: Linear) -> Node:
        matrix = weights.matrix([layer.weight], "float", self._tensors, self._pool)
        return self._biased(opset.matmul(x, matrix, False, True), [layer])

    def linears(self, x: Node, layers: Sequence[Linear]) -> list[Node]:
        sizes = [layer.weight.shape[0] for layer in layers]
        product = self._product(x, layers)
        return split_columns(product, sizes) if len(sizes) > 1 else [product]

    def head_linear(self, x: Node, weight: Weight, num_heads: int) -> Node:
        """As experts, each of which every token has chosen."""
        size = weight.shape[1]
        self.head_matrices.append(weight)
        matrices = weights.expert_matrices(
            [weight], num_heads, self._format, self._tensors, self._pool
        )
        by_head = reshaped(opset.transpose(reshaped(x, num_heads, size), [1, 0, 2]), size)
        count = opset.gather(opset.shape_of(x, "i32"), [0], 0)
        ends = opset.multiply(count, np.arange(1, num_heads + 1, dtype=np.int32))
        products = grouped_matmul(self._rotated(by_head), matrices, ends)
        products = opset.reshape(products, [num_heads, -1, weight.shape[0] // num_heads], False)
        return reshaped(opset.transpose(products, [1, 0, 2]), weight.shape[0])

    def gated_mlp(self, x: Node, mlp: GatedMlp) -> Node:
        gates, ups = self.linears(x, [mlp.gate, mlp.up])
        return self.linear(gated(gates, ups, mlp.gating), mlp.down)

    def experts(self, x: Node, routed: Node, experts: Experts) -> Node:
        scores = self.float_linear(routed, experts.router)
        scales = self._constant(experts.scales, -1) if experts.scales else None
        bias = self._constant(experts.choice.bias, 1, -1) if experts.choice else None
        routing, mlps = Routing(scores, experts, scales, bias), experts.mlps

        def product(x: Node, layers: Sequence[Linear], spread: Callable[[Node], Node]) -> Node:
            settings = self._tensors, self._pool
            parts = [layer.weight for layer in layers]
            if self._keeps_stored and (stored := stored_matrix(parts, *settings, len(mlps))):
                products = stored.product(spread(x), routing.product)
            else:
                matrices = weights.expert_matrices(parts, len(mlps), self._format, *settings)
                products = routing.product(spread(self._rotated(x)), matrices)
            return routing.biased(products, self._biases(layers, len(mlps)))

        both = product(x, [layer for mlp in mlps for layer in (mlp.gate, mlp.up)], routing.spread)
        gates, ups = split_columns(both, [width_of(both) // 2] * 2)
        hidden = gated(gates, ups, mlps[0].gating)
        return routing.combine(product(hidden, [mlp.down for mlp in mlps], lambda pairs: pairs))

    def sigmoid_experts(self, x: Node, experts: Experts) -> Node:
        return self.experts(x, x, experts)

    def logits(self, x: Node, head: Weight, scale: float, cap: float | None) -> Node:
        x = self._rotated(scaled(x, scale / (cap or 1)))
        logits = opset.matmul(x, self._table(head), False, True)
        return scaled(opset.tanh(logits), cap) if cap else logits

    def _rotated(self, x: Node) -> Node:
        """Into, or back out of, the basis that quantised matrices are stored in."""
        if self._format == "float":
            return x
        block = hadamard(width_of(x))
        blocks = reshaped(x, len(block))
        rotated = opset.matmul(blocks, opset.constant(block), False, True)
        return reshaped(rotated, width_of(x))

    def _product(self, x: Node, layers: Sequence[Linear]) -> Node:
        parts = [layer.weight for layer in layers]
        runs = groupby(parts, lambda part: self._keeps_stored and has_few_bits(part, self._tensors))
        products = [self._multiplied(x, list(run)) for _, run in runs]
        joined = opset.concat(products, 1) if len(products) > 1 else products[0]
        product = self._biased(joined, layers)
        if not self._slots or not any(map(is_adaptable, parts)):
            return product
        changes = [self._slots.change(x, self._slot_mask, part) for part in parts]
        return opset.add(product, opset.concat(changes, 1))

    def _multiplied(self, x: Node, parts: Sequence[Weight]) -> Node:
        multiply = partial(opset.matmul, transpose_a=False, transpose_b=True)
        if self._keeps_stored and (stored := stored_matrix(parts, self._tensors, self._pool)):
            return stored.product(x, multiply)
        matrix = weights.matrix(parts, self._format, self._tensors, self._pool)
        return multiply(self._rotated(x), matrix)

    def _biased(self, product: Node, layers: Sequence[Linear]) -> Node:
        biases = self._biases(layers)
        return product if biases is None else opset.add(product, biases)

    def _biases(self, layers: Sequence[Linear], num_rows: int = 1) -> Node | None:
        if not any(layer.bias for layer in layers):
            return None
        values = [
            self._tensors.read(layer.bias) if layer.bias else np.zeros(layer.weight.shape[0])
            for layer in layers
        ]
        return opset.constant(np.concatenate(values, dtype=np.float32).reshape(num_rows, -1))

    def _table(self, table: Weight) -> Node:
        """The embedding or the head: shared if they are tied, and never below 8 bits."""
        if table not in self._tables:
            weight_format: WeightFormat = "float" if self._format == "float" else "int8"
            self._tables[table] = weights.matrix([table], weight_format, self._tensors, self._pool)
        return self._tables[table]

    def _constant(self, weight: Weight, *shape: int) -> Node:
        return opset.constant(self._tensors.read(weight).reshape(shape))
