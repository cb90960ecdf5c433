"""Ops that emit an OpenVINO graph.

The shapes and orders below are those that OpenVINO fuses. A pattern that misses is still right,
only slow, so the tests look for the fused nodes in the compiled graph.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from stoker.backends.adapters import is_adaptable
from stoker.backends.base import StepBatch
from stoker.backends.ngrams import NgramLookup
from stoker.backends.openvino import weights
from stoker.backends.openvino.adapters import Slots, slot_inputs
from stoker.backends.openvino.full_attention import FullAttention, grid_inputs
from stoker.backends.openvino.mlp import Routing, gated
from stoker.backends.openvino.nodes import Node, parameter, reshaped, split_columns, width_of
from stoker.backends.openvino.paged_attention import PagedAttention
from stoker.backends.openvino.recurrence import Recurrence
from stoker.backends.openvino.runtime import grouped_matmul, opset, ov
from stoker.backends.openvino.stored import has_few_bits, stored_matrix
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.quantize import hadamard
from stoker.checkpoint.weights import Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.models.cache_specs import CacheSpec
from stoker.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    GatedMlp,
    Indexer,
    LayerNorm,
    Linear,
    Model,
    NgramTable,
    Norm,
    SelectiveScan,
)
from stoker.models.rope import Rope
from stoker.protocol.arrays import Floats
from stoker.protocol.kv_events.events import CacheGroup

HostInput = Callable[[StepBatch], Floats]  # gives a row for each token

_INPUT_GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "gelu": lambda x: opset.gelu(x, "erf"),
    "gelu_tanh": lambda x: opset.gelu(x, "tanh"),
    "relu": opset.relu,
    "silu": opset.swish,
    "sigmoid": opset.sigmoid,
}


@dataclass(frozen=True)
class Graph:
    """A model that has a `wanted_rows` input, not yet compiled."""

    model: Any
    token_inputs: Callable[[StepBatch], dict[str, Any]]  # all inputs but that and the caches'
    cache_inputs: dict[str, CacheGroup]
    properties: dict[str, Any] = field(default_factory=dict)  # how the CPU should compile it
    has_experts: bool = False


def cache_inputs(attention: PagedAttention, states: Sequence[Node] = ()) -> dict[str, CacheGroup]:
    kinds = [(node, cache.kind) for cache, pair in attention.caches.items() for node in pair]
    kinds += [(node, CacheGroup.STATE) for node in states]
    return {node.output(0).any_name: kind for node, kind in kinds}


def build_graph(
    model: Model,
    tensors: Tensors,
    weight_format: HeldFormat,
    max_model_len: int,
    threads: int,
    slots: Slots | None,
) -> Graph:
    with ThreadPoolExecutor(threads) as pool, threadpool_limits(1, "blas"):
        ops = GraphOps(tensors, weight_format, pool, slots)
        output = model(ops)
    rotations = [(rope.frequencies(max_model_len), np.float32(rope.gain)) for rope in ops.ropes]
    host_inputs = {node.output(0).any_name: compute for node, compute in ops.host_inputs.values()}

    def token_inputs(batch: StepBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.token_ids}
        if slots:
            inputs |= slot_inputs(batch)
        if model.is_encoder:
            inputs["positions"] = model.position_ids(batch.token_ids, batch.positions)
            inputs["segment_ids"] = batch.segments()
            inputs |= grid_inputs(batch)
        # Outside the graph, where a 16-bit inference precision cannot round the angles.
        for index, (frequencies, gain) in enumerate(rotations):
            angles = batch.positions.astype(np.float32)[:, None, None, None] * frequencies
            inputs[f"cos.{index}"] = np.tile(np.cos(angles) * gain, 2)
            inputs[f"sin.{index}"] = np.tile(np.sin(angles) * gain, 2)
        return inputs | {name: compute(batch) for name, compute in host_inputs.items()}

    properties: dict[str, Any] = {}
    if weight_format == "float" or model.is_encoder:
        properties["INFERENCE_PRECISION_HINT"] = "f32"
    if weight_format != "float":
        matrices = [*model.weights, *ops.head_matrices]
        properties[_INPUT_GROUP] = weights.input_group_size(matrices, weight_format)
    elif model.is_encoder:
        properties[_INPUT_GROUP] = 0
    caches = cache_inputs(ops.attention, ops.recurrence.tables)
    built = ov.Model([output], ops.parameters)
    return Graph(built, token_inputs, caches, properties, model.has_experts)


class GraphOps:
    def __init__(
        self, tensors: Tensors, weight_format: HeldFormat, pool: Executor, slots: Slots | None
    ) -> None:
        self._tensors = tensors
        self._keeps_stored = weight_format == "stored"  # where it can; the rest are int8
        self._format: WeightFormat = "int8" if weight_format == "stored" else weight_format
        self._pool = pool
        self._token_ids = parameter("input_ids", [-1], ov.Type.i32)
        self._wanted_rows = parameter("wanted_rows", [-1], ov.Type.i32)
        self.attention = PagedAttention()
        self.recurrence = Recurrence()
        self._full_attention = FullAttention()
        self._encoder_ids: list[Node] = []  # positions and segments
        self._tables: dict[Weight, Node] = {}
        self.ropes: dict[Rope, tuple[Node, Node]] = {}  # the cosine and sine inputs
        self.host_inputs: dict[Hashable, tuple[Node, HostInput]] = {}
        self.head_matrices: list[Weight] = []
        self._slots = slots
        self._slot_mask = slots and slots.mask(slots.token_slots)

    @property
    def parameters(self) -> list[Node]:
        angles = [node for pair in self.ropes.values() for node in pair]
        angles += (node for node, _ in self.host_inputs.values())
        caches = [*self.attention.parameters, *self.recurrence.parameters]
        encoder = [*self._encoder_ids, *self._full_attention.parameters]
        adapters = self._slots.parameters if self._slots else []
        return [self._token_ids, self._wanted_rows, *angles, *caches, *encoder, *adapters]

    def embed(self, table: Weight, scale: float) -> Node:
        return _scaled(self._rotated(opset.gather(self._table(table), self._token_ids, 0)), scale)

    def rms_norm(self, x: Node, norm: Norm) -> Node:
        mean_square = opset.reduce_mean(opset.power(x, np.float32(2)), [-1], True)
        root = opset.sqrt(opset.add(mean_square, np.float32(norm.eps)))
        normed = opset.multiply(x, opset.power(root, np.float32(-1)))
        return opset.multiply(normed, self._constant(norm.weight, 1, -1))

    def head_norm(self, x: Node, norm: Norm) -> Node:
        heads = reshaped(x, norm.weight.size)
        return reshaped(self.rms_norm(heads, norm), width_of(x))

    def linear(self, x: Node, layer: Linear) -> Node:
        return self._product(x, [layer])

    def linears(self, x: Node, layers: Sequence[Linear]) -> list[Node]:
        sizes = [layer.weight.shape[0] for layer in layers]
        product = self._product(x, layers)
        return split_columns(product, sizes) if len(sizes) > 1 else [product]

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

    def match_heads(self, x: Node, y: Node, num_heads: int) -> Node:
        size = width_of(x) // num_heads
        scores = opset.reduce_sum(reshaped(opset.multiply(x, y), num_heads, size), [2], False)
        root = opset.sqrt(opset.maximum(opset.abs(_scaled(scores, size**-0.5)), np.float32(1e-6)))
        return opset.sigmoid(opset.multiply(root, opset.sign(scores)))

    def gated_mlp(self, x: Node, mlp: GatedMlp) -> Node:
        gates, ups = self.linears(x, [mlp.gate, mlp.up])
        return self.linear(gated(gates, ups, mlp.gating), mlp.down)

    def experts(self, x: Node, routed: Node, experts: Experts) -> Node:
        router = weights.matrix([experts.router.weight], "float", self._tensors, self._pool)
        scores = self._biased(opset.matmul(routed, router, False, True), [experts.router])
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

    def activate(self, x: Node, activation: Activation) -> Node:
        return _ACTIVATIONS[activation](x)

    def multiply(self, x: Node, y: Node) -> Node:
        return opset.multiply(x, y)

    def scale(self, x: Node, factor: Weight) -> Node:
        return _scaled(x, self._tensors.read(factor).item())

    def columns(self, x: Node, start: int, stop: int) -> Node:
        return opset.slice(x, [start], [stop], [1], [1])

    def add(self, residual: Node, x: Node, scale: float) -> Node:
        return opset.add(residual, _scaled(x, scale))

    def wanted_rows(self, x: Node) -> Node:
        if slots := self._slots:  # every later product is of wanted rows
            self._slot_mask = slots.mask(opset.gather(slots.token_slots, self._wanted_rows, 0))
        return opset.gather(x, self._wanted_rows, 0)

    def logits(self, x: Node, head: Weight, scale: float, cap: float | None) -> Node:
        x = self._rotated(_scaled(x, scale / (cap or 1)))
        logits = opset.matmul(x, self._table(head), False, True)
        return _scaled(opset.tanh(logits), cap) if cap else logits

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight) -> Node:
        def rows(table: Weight, ids: Node) -> Node:
            return opset.gather(weights.matrix([table], "float", self._tensors, self._pool), ids, 0)

        self._encoder_ids = [parameter(n, [-1], ov.Type.i32) for n in ("positions", "segment_ids")]
        position_ids, segment_ids = self._encoder_ids
        x = opset.add(rows(tokens, self._token_ids), rows(segments, segment_ids))
        return opset.add(x, rows(positions, position_ids))

    def layer_norm(self, x: Node, norm: LayerNorm) -> Node:
        normed = opset.mvn(x, np.array([1], np.int32), True, norm.eps, "inside_sqrt")
        scaled = opset.multiply(normed, self._constant(norm.weight, 1, -1))
        return opset.add(scaled, self._constant(norm.bias, 1, -1))

    def full_attention(self, q: Node, k: Node, v: Node, head_size: int) -> Node:
        return self._full_attention(q, k, v, head_size)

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


_TO_END = 2**31 - 1


def _slice(heads: Node, start: int, stop: int) -> Node:
    return opset.slice(heads, [start], [stop], [1], [3])


def _scaled(x: Node, scale: float) -> Node:
    return x if scale == 1 else opset.multiply(x, np.float32(scale))
