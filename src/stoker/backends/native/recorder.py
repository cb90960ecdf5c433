"""Ops that record a plan."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import groupby
from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.native import _kernels
from stoker.backends.native.bits import default_bits, stored_bits
from stoker.backends.native.packing import MatrixSource, Stack, router_panels
from stoker.backends.native.tape import Buffer
from stoker.backends.native.values import Product, Stored, Value, ValueRecorder, whole
from stoker.backends.ngrams import NgramLookup
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.cache_specs import CacheSpec, StateSpec
from stoker.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    FullAttention,
    GatedMlp,
    Indexer,
    LayerNorm,
    Linear,
    NgramTable,
    Norm,
    PlainMlp,
    SelectiveScan,
    StepInput,
)
from stoker.models.rope import Rope
from stoker.protocol.arrays import Floats

_CONVOLVED_CHANNELS = 256  # in one task


class Recorder(ValueRecorder):
    """First the model is run on it, which lists the matrices; the tape is then played with them."""

    def __init__(
        self,
        plan: _kernels.Plan,
        tensors: Tensors,
        weight_format: HeldFormat,
        num_layers: int,
        max_model_len: int,
        max_tokens: int = 1,
        kv_bytes: int = 2,
    ) -> None:
        super().__init__(plan, tensors, max_model_len, max_tokens)
        self._format = weight_format
        self._num_layers = num_layers
        self._kv_bytes = kv_bytes
        self._follows_experts = False  # whether a layer with experts has been recorded
        self._output: Stored | None = None
        self._caches: dict[CacheSpec, int] = {}
        self.stacks: dict[Stack, float] = {}  # their default bits, in the order of their last use
        self.hidden_inputs: Floats | None = None
        self.hidden_outputs: Floats | None = None
        self.router_bytes = 0

    def embed(self, table: Weight, scale: float) -> Value:
        output = self.tape.new_buffer(table.shape[1], wanted_only=False)
        stack = self._stack([Linear(table)])
        self.tape.record(self._plan.add_embed, stack, scale, output.index)
        return whole(output)

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        return replace(self._plain(x), norm=norm)

    head_norm = rms_norm  # the norm's width tells them apart

    def linear(self, x: Value, layer: Linear) -> Value:
        return self._product(x, [layer])

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        parts: list[Value] = []
        for _, run in groupby(layers, self._bits):
            alike = list(run)
            joined, start = self._product(x, alike), 0
            for layer in alike:
                parts.append(self.columns(joined, start, start + layer.weight.shape[0]))
                start += layer.weight.shape[0]
        return parts

    def rope(self, x: Value, rope: Rope) -> Value:
        return replace(self._heads(x, rope.head_size, takes_rope=False), rope=rope)

    def paged_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        cache: CacheSpec,
        scale: float,
        sinks: Weight | None = None,
        is_sparse: bool = False,
    ) -> Value:
        size = cache.head_size
        inputs = [self._heads(q, size, takes_rope=True)]
        if cache not in self._caches:
            self._caches[cache] = self._plan.add_cache(
                cache.num_kv_heads, size, cache.window or 0, self._kv_bytes
            )
            inputs += self._heads(k, size, takes_rope=True), self._heads(v, size, takes_rope=False)
        output = self.tape.new_buffer(inputs[0].width, wanted_only=False)
        operands = [self._operand(x)._replace(head_size=size) for x in inputs]
        self.tape.record(
            self._plan.add_attention,
            *[*operands, None, None][:3],
            self._caches[cache],
            self._read(sinks),
            scale,
            output.index,
            is_sparse,
            cache.looks_ahead,
        )
        return whole(output)

    def sparse_attention(
        self,
        qkv: Sequence[Value],
        index: Sequence[Value],
        cache: CacheSpec,
        scale: float,
        indexer: Indexer,
    ) -> Value:
        rope = indexer.rope
        query = self.rope(self.head_norm(index[0], indexer.query_norm), rope)
        inputs = [self._plain(query), self._plain(index[1])]
        self.tape.record(
            self._plan.add_index,
            *map(self._operand, inputs),
            self._norm_weights(indexer.key_norm),
            *(rope.frequencies(self._max_model_len), rope.gain),
            *(indexer.group_size, indexer.top_groups),
        )
        q, k, v = qkv
        return self.paged_attention(q, k, v, cache, scale, is_sparse=True)

    def embed_ngrams(self, table: NgramTable) -> Value:
        return self._look_up(table.width, NgramLookup(self._tensors, table))

    def step_input(self, spec: StepInput) -> Value:
        return self._look_up(spec.width, lambda batch: batch.input_rows(spec))

    def match_heads(self, x: Value, y: Value, num_heads: int) -> Value:
        return self._apply(self._plan.add_match, [x, y], width=num_heads)

    def gated_delta(self, qkv: Value, decay: Value, strength: Value, rule: DeltaRule) -> Value:
        weights = rule.decay_rate, rule.decay_bias
        return self._recur([qkv, decay, strength], rule.state, rule.convolution, weights)

    def selective_scan(self, qkv: Value, step: Value, scan: SelectiveScan) -> Value:
        weights = scan.decay_rate, scan.step_bias, scan.convolution_bias, scan.skip
        return self._recur([qkv, step], scan.state, scan.convolution, weights)

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        size = math.gcd(x.width, _CONVOLVED_CHANNELS)
        state = replace(convolution.state, num_value_heads=x.width // size, value_size=size)
        return self._recur([x], state, convolution.weight, (None, None, convolution.bias))

    def head_linear(self, x: Value, weight: Weight, num_heads: int) -> Value:
        heads = weight.split(*[weight.shape[0] // num_heads] * num_heads)
        plain, stack = self._plain(x), self._stack(*([Linear(head)] for head in heads))
        output = self.tape.new_buffer(weight.shape[0], plain.buffer.wanted_only)
        operand = self._operand(plain)._replace(head_size=weight.shape[1])
        self.tape.record(self._plan.add_head_linear, operand, stack, output.index)
        return whole(output)

    def join(self, parts: Sequence[Value], num_heads: int) -> Value:
        if len(parts) > 3:
            return self.join([self.join(parts[:3], num_heads), *parts[3:]], num_heads)
        inputs = [self._plain(part) for part in parts]
        output = self.tape.new_buffer(sum(x.width for x in inputs), inputs[0].buffer.wanted_only)
        operands = [self._operand(x)._replace(head_size=x.width // num_heads) for x in inputs]
        self.tape.record(self._plan.add_join, *[*operands, None][:3], output.index)
        return whole(output)

    def position_gain(self, growth: float, period: int) -> Value:
        output = self.tape.new_buffer(1, wanted_only=False)
        self.tape.record(self._plan.add_position_gain, growth, period, output.index)
        return whole(output)

    def gated_mlp(self, x: Value, mlp: GatedMlp) -> Value:
        inputs, width = (self._normed(x),), mlp.down.weight.shape[0]
        return Product(self._plan.add_mlp, inputs, (self._mlps([mlp]),), width)

    def experts(self, x: Value, routed: Value, experts: Experts) -> Value:
        self._follows_experts = True
        panels, bias = router_panels(experts.router, self._tensors)
        self.router_bytes += panels.nbytes
        choice: tuple[Any, ...] = len(experts.mlps), experts.top_k, experts.normalizes
        if sigmoid := experts.choice:
            choice += self._read(sigmoid.bias), sigmoid.eps, sigmoid.num_groups, sigmoid.top_groups
        return Product(
            self._plan.add_experts,
            (self._normed(x), self._plain(routed)),
            ((panels, bias, self._read(experts.scales), *choice), self._mlps(experts.mlps)),
            experts.mlps[0].down.weight.shape[0],
        )

    def sigmoid_experts(self, x: Value, experts: Experts) -> Value:
        return self.experts(x, x, experts)

    def activate(self, x: Value, activation: Activation) -> Value:
        return self._apply(self._plan.add_activation, [x], activation, 0)

    def multiply(self, x: Value, y: Value) -> Value:
        return self._apply(self._plan.add_multiply, [x, y])

    def scale(self, x: Value, factor: Weight) -> Value:
        return self._computed(x, float(self._tensors.read(factor)[0]))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        plain = self._plain(x)
        return Stored(plain.buffer, plain.start + start, stop - start)

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        total = self._plain(residual)
        if total != whole(total.buffer):
            total = self._computed(total)
        if isinstance(x, Stored) and x.rope:
            x = self._computed(x)
        method, arguments = self._call(x)
        output = self.tape.overwrite(total.buffer)
        self.tape.record(method, *arguments, (output.index, scale, True))
        return whole(output)

    def logits(self, x: Value, head: Weight, scale: float, cap: float | None) -> Value:
        logits = self._write_output(self._product(x, [Linear(head)]), scale)
        if cap:
            operand, index = self._operand(logits), logits.buffer.index
            self.tape.record(self._plan.add_activation, operand, "soft_cap", cap, index)
        return logits

    def input_hidden(self, width: int) -> Value:
        self.hidden_inputs, value = self._import(width)
        return value

    def output_hidden(self, x: Value) -> None:
        self.hidden_outputs = self._export(x)

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight | None) -> Value:
        """The small tables stay floats."""
        by_position, by_segment = self._tensors.read(positions), self._read(segments)

        def look_up(batch: StepBatch) -> Floats:
            rows = by_position[batch.positions]
            return rows if by_segment is None else rows + by_segment[batch.segments()]

        rest = self._look_up(tokens.shape[1], look_up)
        return self.add(self.embed(tokens, 1), rest, 1)

    def layer_norm(self, x: Value, norm: LayerNorm) -> Value:
        weights = np.stack([self._tensors.read(each) for each in (norm.weight, norm.bias)])
        return self._apply(self._plan.add_layer_norm, [x], weights, norm.eps)

    def plain_mlp(self, x: Value, mlp: PlainMlp) -> Value:
        weights = self._stack([mlp.up], interleaved=True), mlp.activation, self._stack([mlp.down])
        return Product(
            self._plan.add_plain_mlp, (self._normed(x),), weights, mlp.down.weight.shape[0]
        )

    def full_attention(self, q: Value, k: Value, v: Value, attention: FullAttention) -> Value:
        size, longest = attention.head_size, self._max_model_len
        inputs = [self._heads(x, size, takes_rope=x is not v) for x in (q, k, v)]
        biases = self._read(attention.bias)
        if biases is not None:
            reach = biases.shape[1] // 2
            offsets = np.arange(-longest, longest + _kernels.BLOCK).clip(-reach, reach)
            biases = biases.take(offsets + reach, 1) * np.float32(math.log2(math.e))
        output = self.tape.new_buffer(q.width, wanted_only=False)
        self.tape.record(
            self._plan.add_full_attention,
            *(self._operand(x)._replace(head_size=size) for x in inputs),
            *(attention.scale, longest if attention.radius is None else attention.radius),
            *(longest, biases, output.index),
        )
        return whole(output)

    def float_linear(self, x: Value, layer: Linear) -> Value:
        panels, bias = router_panels(layer, self._tensors)
        self.router_bytes += panels.nbytes
        width = layer.weight.shape[0]
        return self._apply(self._plan.add_float_linear, [x], panels, bias, width=width)

    def clamp(self, x: Value, low: Weight, high: Weight) -> Value:
        limits = (self._tensors.read(each).item() for each in (low, high))
        return self._apply(self._plan.add_clamp, [x], *limits)

    def finish(self, result: Value) -> None:
        """Takes the model's result. Logits are already in the output; hidden states are not."""
        if result is not self._output:
            self._write_output(result, 1)

    def _recur(
        self, values: list[Value], state: StateSpec, taps: Weight, weights: Sequence[Weight | None]
    ) -> Stored:
        inputs = [self._plain(x) for x in values]
        output = self.tape.new_buffer(state.num_value_heads * state.value_size, wanted_only=False)
        by_tap = np.ascontiguousarray(self._tensors.read(taps).T)
        rule = astuple(state), by_tap, *map(self._read, weights)
        operands = [*map(self._operand, inputs), None, None][:3]
        self.tape.record(self._plan.add_delta, *operands, rule, output.index)
        return whole(output)

    def _write_output(self, x: Value, scale: float) -> Stored:
        method, arguments = self._call(x)
        # A buffer of its own: the caller's array stands in for it.
        self._output = whole(Buffer(self._plan.add_buffer(x.width, True), x.width, True))
        self.tape.record(method, *arguments, (self._output.buffer.index, scale, False))
        return self._output

    def _bits(self, layer: Linear) -> int:
        weight_format = "int8" if self._format == "stored" else self._format
        return default_bits(weight_format, layer.weight, self._num_layers, self._follows_experts)

    def _stack(self, *matrices: Sequence[Linear], interleaved: bool = False) -> Stack:
        stack = Stack(tuple(MatrixSource(tuple(parts), interleaved) for parts in matrices))
        self.stacks.pop(stack, None)
        bits = self._bits(matrices[0][0])
        is_stored = self._format == "stored"
        self.stacks[stack] = stored_bits(stack, self._tensors, bits) if is_stored else bits
        return stack

    def _product(self, x: Value, parts: Sequence[Linear]) -> Product:
        inputs, width = (self._normed(x),), sum(part.weight.shape[0] for part in parts)
        return Product(self._plan.add_linear, inputs, (self._stack(parts),), width)

    def _mlps(self, mlps: Sequence[GatedMlp]) -> tuple[Stack, Stack, tuple[float, ...]]:
        return (
            self._stack(*([mlp.gate, mlp.up] for mlp in mlps), interleaved=True),
            self._stack(*([mlp.down] for mlp in mlps)),
            astuple(mlps[0].gating),
        )
