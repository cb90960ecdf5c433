"""Ops that emit an OpenVINO graph.

The shapes and orders below are those that OpenVINO fuses. A pattern that misses is still right,
only slow, so the tests look for the fused nodes in the compiled graph.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from stoker.backends.openvino import weights
from stoker.backends.openvino.paged_attention import Node, PagedAttention, parameter
from stoker.backends.openvino.runtime import opset, ov
from stoker.checkpoint.rotation import hadamard
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.core.backend import CacheSpec, StepBatch
from stoker.core.config import WeightFormat
from stoker.models.ops import GatedMlp, Linear, Model, Norm
from stoker.models.rope import Rope


@dataclass(frozen=True)
class Graph:
    """A model with paged attention and a `wanted_rows` input, not yet compiled."""

    model: Any
    token_inputs: Callable[[StepBatch], dict[str, Any]]  # its inputs other than those
    properties: dict[str, Any] = field(default_factory=dict)  # how the CPU should compile it


def build_graph(
    model: Model, tensors: Tensors, weight_format: WeightFormat, max_model_len: int, threads: int
) -> Graph:
    with ThreadPoolExecutor(threads) as pool, threadpool_limits(1, "blas"):
        ops = GraphOps(tensors, weight_format, pool)
        logits = model(ops)
    rotations = [(rope.frequencies(max_model_len), np.float32(rope.gain)) for rope in ops.ropes]

    def token_inputs(batch: StepBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.token_ids}
        # Outside the graph, where a 16-bit inference precision cannot round the angles.
        for index, (frequencies, gain) in enumerate(rotations):
            angles = batch.positions.astype(np.float32)[:, None, None, None] * frequencies
            inputs[f"cos.{index}"] = np.tile(np.cos(angles) * gain, 2)
            inputs[f"sin.{index}"] = np.tile(np.sin(angles) * gain, 2)
        return inputs

    if weight_format == "float":
        properties: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}
    else:
        properties = {
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": weights.input_group_size(
                model.weights, weight_format
            )
        }
    return Graph(ov.Model([logits], ops.parameters), token_inputs, properties)


class GraphOps:
    def __init__(self, tensors: Tensors, weight_format: WeightFormat, pool: Executor) -> None:
        self._tensors = tensors
        self._format = weight_format
        self._pool = pool
        self._token_ids = parameter("input_ids", [-1], ov.Type.i32)
        self._wanted_rows = parameter("wanted_rows", [-1], ov.Type.i32)
        self._attention = PagedAttention()
        self._tables: dict[Weight, Node] = {}
        self.ropes: dict[Rope, tuple[Node, Node]] = {}  # the cosine and sine inputs

    @property
    def parameters(self) -> list[Node]:
        angles = [node for pair in self.ropes.values() for node in pair]
        return [self._token_ids, self._wanted_rows, *angles, *self._attention.parameters]

    def embed(self, table: Weight, scale: float) -> Node:
        return _scaled(self._rotated(opset.gather(self._table(table), self._token_ids, 0)), scale)

    def rms_norm(self, x: Node, norm: Norm) -> Node:
        mean_square = opset.reduce_mean(opset.power(x, np.float32(2)), [-1], True)
        root = opset.sqrt(opset.add(mean_square, np.float32(norm.eps)))
        normed = opset.multiply(x, opset.power(root, np.float32(-1)))
        return opset.multiply(normed, self._vector([norm.weight]))

    def head_norm(self, x: Node, norm: Norm) -> Node:
        heads = opset.reshape(x, [-1, norm.weight.size], False)
        return opset.reshape(self.rms_norm(heads, norm), [-1, width_of(x)], False)

    def linear(self, x: Node, layer: Linear) -> Node:
        return self._product(x, [layer])

    def linears(self, x: Node, layers: Sequence[Linear]) -> list[Node]:
        sizes = [layer.weight.shape[0] for layer in layers]
        parts = opset.variadic_split(self._product(x, layers), 1, sizes).outputs()
        return [
            opset.reshape(part, [-1, size], False) for part, size in zip(parts, sizes, strict=True)
        ]

    def rope(self, x: Node, rope: Rope) -> Node:
        size, half = rope.rotary_size, rope.rotary_size // 2
        if rope not in self.ropes:
            cos, sin = (
                parameter(f"{name}.{len(self.ropes)}", [-1, 1, 1, size], ov.Type.f32)
                for name in ("cos", "sin")
            )
            self.ropes[rope] = cos, sin
        cos, sin = self.ropes[rope]
        heads = opset.reshape(x, [-1, width_of(x) // rope.head_size, 1, rope.head_size], False)
        turning = heads if size == rope.head_size else _slice(heads, 0, size)
        negated = opset.multiply(_slice(turning, half, _TO_END), np.float32(-1))
        swapped = opset.concat([negated, _slice(turning, 0, half)], -1)
        turned = opset.add(opset.multiply(turning, cos), opset.multiply(swapped, sin))
        if size < rope.head_size:
            turned = opset.concat([turned, _slice(heads, size, _TO_END)], -1)
        return opset.reshape(turned, [-1, width_of(x)], False)

    def paged_attention(
        self, q: Node, k: Node, v: Node, cache: CacheSpec, scale: float, sinks: Weight | None = None
    ) -> Node:
        return self._attention(q, k, v, cache, scale)

    def gated_mlp(self, x: Node, mlp: GatedMlp) -> Node:
        gate, up, down = mlp.gate, mlp.up, mlp.down
        gates, ups = self.linears(x, [gate, up])
        return self.linear(opset.multiply(opset.swish(gates), ups), down)

    def add(self, residual: Node, x: Node, scale: float) -> Node:
        return opset.add(residual, _scaled(x, scale))

    def wanted_rows(self, x: Node) -> Node:
        return opset.gather(x, self._wanted_rows, 0)

    def logits(self, x: Node, head: Weight, scale: float, cap: float | None) -> Node:
        return opset.matmul(self._rotated(_scaled(x, scale)), self._table(head), False, True)

    def _rotated(self, x: Node) -> Node:
        """Into, or back out of, the basis that quantised matrices are stored in."""
        if self._format == "float":
            return x
        block = hadamard(width_of(x))
        blocks = opset.reshape(x, [-1, len(block)], False)
        rotated = opset.matmul(blocks, opset.constant(block), False, True)
        return opset.reshape(rotated, [-1, width_of(x)], False)

    def _product(self, x: Node, layers: Sequence[Linear]) -> Node:
        parts = [layer.weight for layer in layers]
        matrix = weights.matrix(parts, self._format, self._tensors, self._pool)
        product = opset.matmul(self._rotated(x), matrix, False, True)
        if not any(layer.bias for layer in layers):
            return product
        return opset.add(
            product, self._vector([layer.bias or layer.weight.shape[0] for layer in layers])
        )

    def _table(self, table: Weight) -> Node:
        """The embedding or the head: shared if they are tied, and never below 8 bits."""
        if table not in self._tables:
            weight_format: WeightFormat = "float" if self._format == "float" else "int8"
            self._tables[table] = weights.matrix([table], weight_format, self._tensors, self._pool)
        return self._tables[table]

    def _vector(self, parts: Sequence[Weight | int]) -> Node:
        """The parts end to end, as one row. An integer stands for that many zeros."""
        values = [
            np.zeros(part, np.float32) if isinstance(part, int) else self._tensors.read(part)
            for part in parts
        ]
        return opset.constant(np.concatenate(values)[None])


_TO_END = 2**31 - 1


def _slice(heads: Node, start: int, stop: int) -> Node:
    return opset.slice(heads, [start], [stop], [1], [3])


def _scaled(x: Node, scale: float) -> Node:
    return x if scale == 1 else opset.multiply(x, np.float32(scale))


def width_of(x: Node) -> int:
    return int(x.get_output_partial_shape(0)[1].get_length())
