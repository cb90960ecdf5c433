"""Ops that emit an OpenVINO graph.

The shapes and orders below are those that OpenVINO fuses. A pattern that misses is still right,
only slow, so the tests look for the fused nodes in the compiled graph.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.ngrams import NgramLookup
from stoker.backends.openvino.adapters import Slots
from stoker.backends.openvino.full_attention import GridAttention
from stoker.backends.openvino.matrix_ops import MatrixOps
from stoker.backends.openvino.nodes import (
    Node,
    parameter,
    reshaped,
    scaled,
    width_of,
)
from stoker.backends.openvino.paged_attention import PagedAttention
from stoker.backends.openvino.recurrence import Recurrence
from stoker.backends.openvino.runtime import opset, ov
from stoker.backends.openvino.weights import Matrices
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.weights import Weight
from stoker.models.cache_specs import CacheSpec
from stoker.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    FullAttention,
    Indexer,
    LayerNorm,
    NgramTable,
    Norm,
    PlainMlp,
    SelectiveScan,
    StepInput,
)
from stoker.models.rope import Rope
from stoker.protocol.arrays import Floats

HostInput = Callable[[StepBatch], Floats]  # gives a row for each token

_ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "gelu": lambda x: opset.gelu(x, "erf"),
    "gelu_tanh": lambda x: opset.gelu(x, "tanh"),
    "relu": opset.relu,
    "silu": opset.swish,
    "sigmoid": opset.sigmoid,
}


class GraphOps(MatrixOps):
    def __init__(
        self,
        matrices: Matrices,
        weight_format: HeldFormat,
        slots: Slots | None,
        tiles_experts: bool,
    ) -> None:
        super().__init__(matrices, weight_format, slots, tiles_experts)
        self._token_ids = parameter("input_ids", [-1], ov.Type.i32)
        self._wanted_rows = parameter("wanted_rows", [-1], ov.Type.i32)
        self.attention = PagedAttention()
        self.recurrence = Recurrence()
        self._full_attention = GridAttention(matrices.tensors)
        self.encoder_ids: dict[str, Node] = {}  # positions and segments
        self.ropes: dict[Rope, tuple[Node, Node]] = {}  # the cosine and sine inputs
        self.host_inputs: dict[Hashable, tuple[Node, HostInput]] = {}
        self.carried: list[Node] = []  # inputs that an earlier graph of the model gave

    @property
    def parameters(self) -> list[Node]:
        angles = [node for pair in self.ropes.values() for node in pair]
        angles += (node for node, _ in self.host_inputs.values())
        caches = [*self.attention.parameters, *self.recurrence.parameters]
        encoder = [*self.encoder_ids.values(), *self._full_attention.parameters]
        adapters = self._slots.parameters if self._slots else []
        return [
            self._token_ids,
            self._wanted_rows,
            *angles,
            *caches,
            *encoder,
            *adapters,
            *self.carried,
        ]

    def embed(self, table: Weight, scale: float) -> Node:
        return scaled(self._looked_up(table, self._token_ids), scale)

    def rms_norm(self, x: Node, norm: Norm) -> Node:
        mean_square = opset.reduce_mean(opset.power(x, np.float32(2)), [-1], True)
        root = opset.sqrt(opset.add(mean_square, np.float32(norm.eps)))
        normed = opset.multiply(x, opset.power(root, np.float32(-1)))
        return opset.multiply(normed, self._constant(norm.weight, 1, -1))

    def head_norm(self, x: Node, norm: Norm) -> Node:
        heads = reshaped(x, norm.weight.size)
        return reshaped(self.rms_norm(heads, norm), width_of(x))

    def rope(self, x: Node, rope: Rope) -> Node:
        size, half = rope.rotary_size, rope.rotary_size // 2
        cos, sin = self._angles(rope)
        heads = reshaped(x, width_of(x) // rope.head_size, 1, rope.head_size)
        turning = heads if size == rope.head_size else _slice(heads, 0, size)
        negated = opset.multiply(_slice(turning, half, _TO_END), np.float32(-1))
        swapped = opset.concat([negated, _slice(turning, 0, half)], -1)
        turned = opset.add(opset.multiply(turning, cos), opset.multiply(swapped, sin))
        if size < rope.head_size:
            turned = opset.concat([turned, _slice(heads, size, _TO_END)], -1)
        return reshaped(turned, width_of(x))

    def paged_attention(
        self, q: Node, k: Node, v: Node, cache: CacheSpec, scale: float, sinks: Weight | None = None
    ) -> Node:
        scores = self._constant(sinks, 1, -1, 1, 1) if sinks else None
        return self.attention(q, k, v, cache, scale, scores)

    def gated_delta(self, qkv: Node, decay: Node, strength: Node, rule: DeltaRule) -> Node:
        steps = opset.softplus(opset.add(decay, self._constant(rule.decay_bias, 1, -1)))
        log_decay = opset.multiply(steps, -self._tensors.read(rule.decay_rate)[None])
        qkv = self.recurrence.convolve(qkv, self._tensors.read(rule.convolution), None)
        return self.recurrence.delta(qkv, log_decay, opset.sigmoid(strength), rule.state)

    def selective_scan(self, qkv: Node, step: Node, scan: SelectiveScan) -> Node:
        read = self._tensors.read
        steps = opset.softplus(opset.add(step, self._constant(scan.step_bias, 1, -1)))
        qkv = self.recurrence.convolve(qkv, read(scan.convolution), read(scan.convolution_bias))
        return self.recurrence.scan(qkv, steps, read(scan.decay_rate), read(scan.skip), scan.state)

    def convolve(self, x: Node, convolution: Convolution) -> Node:
        bias = self._tensors.read(convolution.bias) if convolution.bias else None
        return self.recurrence.convolve(x, self._tensors.read(convolution.weight), bias)

    def join(self, parts: Sequence[Node], num_heads: int) -> Node:
        heads = [reshaped(part, num_heads, width_of(part) // num_heads) for part in parts]
        return reshaped(opset.concat(heads, 2), sum(map(width_of, parts)))

    def position_gain(self, growth: float, period: int) -> Node:
        def gains(batch: StepBatch) -> Floats:
            periods = (batch.positions[:, None] // period).astype(np.float32)
            return 1 + np.float32(growth) * np.log1p(periods)

        return self._host_input((growth, period), 1, gains)

    def sparse_attention(
        self,
        qkv: Sequence[Node],
        index: Sequence[Node],
        cache: CacheSpec,
        scale: float,
        indexer: Indexer,
    ) -> Node:
        angles = (reshaped(each, indexer.rope.rotary_size) for each in self._angles(indexer.rope))
        norms = (self._constant(norm.weight, -1) for norm in (indexer.query_norm, indexer.key_norm))
        return self.attention.sparse(qkv, [*index, *angles, *norms], cache, scale, indexer)

    def embed_ngrams(self, table: NgramTable) -> Node:
        return self._host_input(table, table.width, NgramLookup(self._tensors, table))

    def step_input(self, spec: StepInput) -> Node:
        return self._host_input(spec, spec.width, lambda batch: batch.input_rows(spec))

    def match_heads(self, x: Node, y: Node, num_heads: int) -> Node:
        size = width_of(x) // num_heads
        scores = opset.reduce_sum(reshaped(opset.multiply(x, y), num_heads, size), [2], False)
        root = opset.sqrt(opset.maximum(opset.abs(scaled(scores, size**-0.5)), np.float32(1e-6)))
        return opset.sigmoid(opset.multiply(root, opset.sign(scores)))

    def activate(self, x: Node, activation: Activation) -> Node:
        return _ACTIVATIONS[activation](x)

    def multiply(self, x: Node, y: Node) -> Node:
        return opset.multiply(x, y)

    def scale(self, x: Node, factor: Weight) -> Node:
        return scaled(x, self._tensors.read(factor).item())

    def columns(self, x: Node, start: int, stop: int) -> Node:
        return opset.slice(x, [start], [stop], [1], [1])

    def add(self, residual: Node, x: Node, scale: float) -> Node:
        return opset.add(residual, scaled(x, scale))

    def wanted_rows(self, x: Node) -> Node:
        if slots := self._slots:  # every later product is of wanted rows
            self._slot_mask = slots.mask(opset.gather(slots.token_slots, self._wanted_rows, 0))
        return opset.gather(x, self._wanted_rows, 0)

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight | None) -> Node:
        def rows(table: Weight, ids: Node) -> Node:
            return opset.gather(self._floats(table), ids, 0)

        x = rows(tokens, self._token_ids)
        for name, table in ("segment_ids", segments), ("positions", positions):
            if table:
                self.encoder_ids[name] = parameter(name, [-1], ov.Type.i32)
                x = opset.add(x, rows(table, self.encoder_ids[name]))
        return x

    def layer_norm(self, x: Node, norm: LayerNorm) -> Node:
        normed = opset.mvn(x, np.array([1], np.int32), True, norm.eps, "inside_sqrt")
        weighted = opset.multiply(normed, self._constant(norm.weight, 1, -1))
        return opset.add(weighted, self._constant(norm.bias, 1, -1))

    def plain_mlp(self, x: Node, mlp: PlainMlp) -> Node:
        return self.linear(self.activate(self.linear(x, mlp.up), mlp.activation), mlp.down)

    def full_attention(self, q: Node, k: Node, v: Node, attention: FullAttention) -> Node:
        return self._full_attention(q, k, v, attention)

    def clamp(self, x: Node, low: Weight, high: Weight) -> Node:
        least, most = map(self._tensors.read, (low, high))
        return opset.minimum(opset.maximum(x, least), most)

    def merge_rows(self, x: Node, count: int) -> Node:
        return reshaped(x, width_of(x) * count)

    def _angles(self, rope: Rope) -> tuple[Node, Node]:
        if rope not in self.ropes:
            cos, sin = (
                parameter(f"{name}.{len(self.ropes)}", [-1, 1, 1, rope.rotary_size], ov.Type.f32)
                for name in ("cos", "sin")
            )
            self.ropes[rope] = cos, sin
        return self.ropes[rope]

    def _host_input(self, key: Hashable, width: int, compute: HostInput) -> Node:
        if key not in self.host_inputs:
            node = parameter(f"host.{len(self.host_inputs)}", [-1, width], ov.Type.f32)
            self.host_inputs[key] = node, compute
        return self.host_inputs[key][0]


_TO_END = 2**31 - 1


def _slice(heads: Node, start: int, stop: int) -> Node:
    return opset.slice(heads, [start], [stop], [1], [3])
