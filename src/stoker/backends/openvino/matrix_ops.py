"""The ops that multiply by the model's matrices, in whichever format those are held."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Literal

import numpy as np

from stoker.backends.adapters import is_adaptable
from stoker.backends.openvino.adapters import Slots
from stoker.backends.openvino.mlp import (
    Choices,
    Routing,
    choose,
    gated,
    tiled_experts,
    tiled_stacks,
)
from stoker.backends.openvino.nodes import (
    Node,
    reshaped,
    scaled,
    split_columns,
    width_of,
)
from stoker.backends.openvino.runtime import grouped_matmul, opset
from stoker.backends.openvino.stored import has_few_bits, stored_experts, stored_matrix
from stoker.backends.openvino.weights import Matrices
from stoker.backends.precision import HeldFormat, is_narrow
from stoker.checkpoint.quantize import hadamard
from stoker.checkpoint.weights import Weight
from stoker.config.engine import WeightFormat
from stoker.models.ops import (
    Experts,
    GatedMlp,
    Linear,
)
from stoker.protocol.arrays import Floats


class MatrixOps:
    def __init__(
        self,
        matrices: Matrices,
        weight_format: HeldFormat,
        slots: Slots | None,
        tiles_experts: bool,
    ) -> None:
        self._matrices, self._tensors = matrices, matrices.tensors
        self._is_calibrated = bool(matrices.tuning.balances) or matrices.constants.is_balanced
        self._tiles_experts = tiles_experts
        self._keeps_stored = weight_format == "stored"  # where it can; the rest are int8
        self._format: WeightFormat = "int8" if weight_format == "stored" else weight_format
        self._tables: dict[Weight, tuple[Node, Floats | None]] = {}
        self.head_matrices: list[Weight] = []
        self._slots = slots
        self._slot_mask = slots and slots.mask(slots.token_slots)

    def linear(self, x: Node, layer: Linear) -> Node:
        return self._product(x, [layer])

    def float_linear(self, x: Node, layer: Linear) -> Node:
        return self._biased(opset.matmul(x, self._floats(layer.weight), False, True), [layer])

    def linears(self, x: Node, layers: Sequence[Linear]) -> list[Node]:
        sizes = [layer.weight.shape[0] for layer in layers]
        product = self._product(x, layers)
        return split_columns(product, sizes) if len(sizes) > 1 else [product]

    def head_linear(self, x: Node, weight: Weight, num_heads: int) -> Node:
        """As experts, each of which every token has chosen."""
        self.head_matrices.append(weight)
        heads = [[head] for head in weight.split(*[weight.shape[0] // num_heads] * num_heads)]
        matrix, size = self._matrices.stacked(heads, self._format, num_heads), weight.shape[1]
        rotated = self._rotated(reshaped(_balanced(x, matrix.balance), size))
        by_head = opset.transpose(reshaped(rotated, num_heads, size), [1, 0, 2])
        products = grouped_matmul(by_head, matrix.node())
        return reshaped(opset.transpose(products, [1, 0, 2]), weight.shape[0])

    def gated_mlp(self, x: Node, mlp: GatedMlp) -> Node:
        gates, ups = self.linears(x, [mlp.gate, mlp.up])
        return self.linear(gated(gates, ups, mlp.gating), mlp.down)

    def experts(self, x: Node, routed: Node, experts: Experts) -> Node:
        scores = self.float_linear(routed, experts.router)
        scales = self._constant(experts.scales, -1) if experts.scales else None
        bias = self._constant(experts.choice.bias, 1, -1) if experts.choice else None
        choices = choose(scores, experts, scales, bias)
        if self._tiles_experts and (stacks := tiled_stacks(experts)):
            return self._tiled(x, choices, experts, stacks)
        return self._sorted(x, Routing(choices, experts), experts.mlps)

    def _tiled(
        self, x: Node, choices: Choices, experts: Experts, stacks: Sequence[Sequence[Linear]]
    ) -> Node:
        count, source = len(experts.mlps), self._matrices
        parts = [[layer.weight for layer in stack] for stack in stacks]
        if self._keeps_stored:
            matrices = [
                stored_experts(each, source, count) or source.unrotated(each, "int8", count)
                for each in parts
            ]
        else:
            matrices = source.experts(parts, self._format)
            x = self._rotated(_balanced(x, matrices[0].balance))
        biases = [self._biases(stack, count, 1) for stack in stacks]
        return tiled_experts(x, choices, experts, [each.node() for each in matrices], biases)

    def _sorted(self, x: Node, routing: Routing, mlps: Sequence[GatedMlp]) -> Node:
        def product(x: Node, layers: Sequence[Linear], is_spread: bool) -> Node:
            """Gates and ups have one input. Each down has its own, in the pairs' rows."""
            parts = [layer.weight for layer in layers]
            matrix = self._keeps_stored and stored_experts(parts, self._matrices, len(mlps))
            if not matrix:
                inputs = [[part] for part in parts] if is_spread else [parts]
                matrix = self._matrices.stacked(inputs, self._format, len(mlps))
                if is_spread and matrix.balance is not None:
                    x = opset.multiply(x, routing.own_rows(opset.constant(matrix.balance)))
                x = self._rotated(x if is_spread else _balanced(x, matrix.balance))
            products = routing.product(x if is_spread else routing.spread(x), matrix.node())
            biases = self._biases(layers, len(mlps))
            if biases is None:
                return products
            return opset.add(products, routing.own_rows(opset.constant(biases)))

        both = product(x, [layer for mlp in mlps for layer in (mlp.gate, mlp.up)], False)
        gates, ups = split_columns(both, [width_of(both) // 2] * 2)
        hidden = gated(gates, ups, mlps[0].gating)
        return routing.combine(product(hidden, [mlp.down for mlp in mlps], True))

    def sigmoid_experts(self, x: Node, experts: Experts) -> Node:
        return self.experts(x, x, experts)

    def logits(self, x: Node, head: Weight, scale: float, cap: float | None) -> Node:
        table, balance = self._table(head)
        x = self._rotated(_balanced(scaled(x, scale / (cap or 1)), balance))
        logits = opset.matmul(x, table, False, True)
        return scaled(opset.tanh(logits), cap) if cap else logits

    def _looked_up(self, table: Weight, ids: Node) -> Node:
        rows, balance = self._table(table)
        return _balanced(self._rotated(opset.gather(rows, ids, 0)), balance)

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
        runs = groupby(parts, self._kind)
        products = [self._multiplied(x, list(run)) for _, run in runs]
        joined = opset.concat(products, 1) if len(products) > 1 else products[0]
        product = self._biased(joined, layers)
        if not self._slots or not any(map(is_adaptable, parts)):
            return product
        changes = [self._slots.change(x, self._slot_mask, part) for part in parts]
        return opset.add(product, opset.concat(changes, 1))

    def _kind(self, part: Weight) -> Literal["stored", "float", "other"]:
        if self._keeps_stored and has_few_bits(part, self._tensors):
            return "stored"
        return "float" if self._is_calibrated and is_narrow(part) else "other"

    def _multiplied(self, x: Node, parts: Sequence[Weight]) -> Node:
        multiply = partial(opset.matmul, transpose_a=False, transpose_b=True)
        if self._keeps_stored and (stored := stored_matrix(parts, self._matrices)):
            return stored.product(x)
        if self._kind(parts[0]) == "float":
            return multiply(x, self._matrices.stacked([parts], "float").node())
        matrix = self._matrices.stacked([parts], self._format)
        return multiply(self._rotated(_balanced(x, matrix.balance)), matrix.node())

    def _biased(self, product: Node, layers: Sequence[Linear]) -> Node:
        biases = self._biases(layers, 1)
        return product if biases is None else opset.add(product, opset.constant(biases))

    def _biases(self, layers: Sequence[Linear], *outer: int) -> Floats | None:
        if not any(layer.bias for layer in layers):
            return None
        values = [
            self._tensors.read(layer.bias) if layer.bias else np.zeros(layer.weight.shape[0])
            for layer in layers
        ]
        return np.concatenate(values, dtype=np.float32).reshape(*outer, -1)

    def _table(self, table: Weight) -> tuple[Node, Floats | None]:
        """The embedding or the head, with its balance: shared if tied, and never below 8 bits."""
        if table not in self._tables:
            weight_format: WeightFormat = "float" if self._format == "float" else "int8"
            matrix = self._matrices.stacked([[table]], weight_format)
            self._tables[table] = matrix.node(), matrix.balance
        return self._tables[table]

    def _floats(self, weight: Weight) -> Node:
        return self._matrices.stacked([[weight]], "float").node()

    def _constant(self, weight: Weight, *shape: int) -> Node:
        return opset.constant(self._tensors.read(weight).reshape(shape))


def _balanced(x: Node, balance: Floats | None) -> Node:
    return x if balance is None else opset.multiply(x, opset.constant(balance.reshape(1, -1)))
