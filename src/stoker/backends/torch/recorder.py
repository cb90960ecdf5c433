"""Ops that record a model as a program."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.backends.adapters import is_adaptable
from stoker.backends.base import StepBatch
from stoker.backends.ngrams import NgramLookup
from stoker.backends.torch import experts as mixture
from stoker.backends.torch import functions
from stoker.backends.torch.adapters import Slots, adapted, slot_mask
from stoker.backends.torch.devices.base import Device, Function
from stoker.backends.torch.launches import IndexWeights
from stoker.backends.torch.program import (
    MASK,
    POSITIONS,
    SEGMENT_IDS,
    TOKEN_IDS,
    Attend,
    HostInput,
    Op,
    Program,
    Recur,
    Stretch,
    Value,
    link,
    to_dense,
)
from stoker.backends.torch.weights import Weights
from stoker.checkpoint.computed import constant
from stoker.checkpoint.weights import Weight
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
    Model,
    NgramTable,
    Norm,
    PlainMlp,
    SelectiveScan,
    StepInput,
)
from stoker.models.rope import Rope
from stoker.protocol.arrays import Floats


def record(model: Model, weights: Weights, device: Device, slots: Slots | None) -> Program:
    recorder = Recorder(weights, device, slots=slots)
    output = model(recorder)
    shared: dict[str, Function] = {}
    head = to_dense(recorder.stretch, {output}, shared)
    body = link(recorder.stages, set(recorder.selected.values()), shared)
    return Program(body, recorder.selected, head, recorder.host_inputs)


class _Ways(NamedTuple):
    """The functions that differ from one device to another."""

    rope: Function
    gate: Function
    experts: Function


def _ways_on(device: Device, uses_kernels: bool) -> _Ways:
    if device.has_kernels and uses_kernels:
        from stoker.backends.torch.kernels.dense import gate, rope
        from stoker.backends.torch.kernels.experts import in_kernel

        return _Ways(rope, gate, in_kernel)
    experts = mixture.in_tiles if device.is_static else mixture.in_runs
    return _Ways(functions.rope, functions.gate, experts)


def _axis_positions(rope: Rope, batch: StepBatch) -> Floats:
    """As wide in every step, so that no shape changes."""
    return batch.rope_positions(rope) * np.ones(rope.rotary_size // 2, np.float32)


class Recorder:
    def __init__(
        self,
        weights: Weights,
        device: Device,
        keeps_all_rows: bool = False,
        slots: Slots | None = None,
        uses_kernels: bool = True,
    ) -> None:
        """With `keeps_all_rows`, the caller picks the wanted rows out of the model's output."""
        self._keeps_all_rows = keeps_all_rows
        self._weights = weights
        self._device = device
        self._ways = _ways_on(device, uses_kernels)
        self._rope_factors: dict[Rope, Value] = {}
        self._written: set[CacheSpec] = set()
        self.stages: list[Stretch | Attend | Recur] = []
        self.stretch = Stretch()
        self.selected: dict[Value, Value] = {}
        self._slots = slots
        self.host_inputs: dict[Value, HostInput] = {}
        if slots:
            self.host_inputs[owners := Value(0)] = StepBatch.token_slots
            self._slot_mask = self._call(len(slots.owners), slot_mask, owners, slots.owners)

    def embed(self, table: Weight, scale: float) -> Value:
        matrix = self._weights.matrix([table])
        return self._call(table.shape[1], functions.embed, TOKEN_IDS, *matrix, scale)

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        weight = self._weights.vector([norm.weight])
        return self._call(x.width, functions.rms_norm, x, weight, norm.eps)

    def head_norm(self, x: Value, norm: Norm) -> Value:
        return self.rms_norm(x, norm)

    def linear(self, x: Value, layer: Linear) -> Value:
        return self._product(x, [layer])

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        if len({layer.bias is None for layer in layers}) > 1:
            return [self.linear(x, layer) for layer in layers]
        joined, parts, end = self._product(x, layers), [], 0
        for layer in layers:
            start, end = end, end + layer.weight.shape[0]
            parts.append(self._call(end - start, functions.columns, joined, start, end))
        return parts

    def rope(self, x: Value, rope: Rope) -> Value:
        # Once for each step. A table of every position would take up to a gigabyte.
        if rope not in self._rope_factors:
            frequencies = self._weights.frequencies(rope)
            positions = POSITIONS
            if rope.axes is not None:
                self.host_inputs[positions := Value(0)] = partial(_axis_positions, rope)
            self._rope_factors[rope] = self._call(
                3 * len(frequencies), functions.rope_factors, positions, frequencies, rope.gain
            )
        return self._call(x.width, self._ways.rope, x, self._rope_factors[rope], rope.head_size)

    def paged_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        cache: CacheSpec,
        scale: float,
        sinks: Weight | None = None,
    ) -> Value:
        self.end_stretch()
        inputs = [q] if cache in self._written else [q, k, v]
        self._written.add(cache)
        stage = Attend(inputs, Value(q.width), cache, scale, self._exact(sinks))
        self.stages.append(stage)
        return stage.output

    def sparse_attention(
        self,
        qkv: Sequence[Value],
        index: Sequence[Value],
        cache: CacheSpec,
        scale: float,
        indexer: Indexer,
    ) -> Value:
        rope, norm = indexer.rope, indexer.key_norm
        query = self.rope(self.head_norm(index[0], indexer.query_norm), rope)
        self.end_stretch()
        weights = IndexWeights(
            *(self._weights.exact(norm.weight), norm.eps),
            *(self._weights.frequencies(rope), rope.gain),
            *(indexer.group_size, indexer.top_groups),
        )
        stage = Attend([*qkv, query, index[1]], Value(qkv[0].width), cache, scale, None, weights)
        self.stages.append(stage)
        return stage.output

    def embed_ngrams(self, table: NgramTable) -> Value:
        return self._host_rows(table.width, NgramLookup(self._weights.tensors, table))

    def step_input(self, spec: StepInput) -> Value:
        return self._host_rows(spec.width, lambda batch: batch.input_rows(spec))

    def match_heads(self, x: Value, y: Value, num_heads: int) -> Value:
        return self._call(num_heads, functions.match_heads, x, y, num_heads)

    def gated_delta(self, qkv: Value, decay: Value, strength: Value, rule: DeltaRule) -> Value:
        weights = None, rule.decay_rate, rule.decay_bias, None
        return self._recur([qkv, decay, strength], rule.state, rule.convolution, weights)

    def selective_scan(self, qkv: Value, step: Value, scan: SelectiveScan) -> Value:
        weights = scan.convolution_bias, scan.decay_rate, scan.step_bias, scan.skip
        return self._recur([qkv, step], scan.state, scan.convolution, weights)

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        weights = convolution.bias, None, None, None
        return self._recur([x], convolution.state, convolution.weight, weights)

    def head_linear(self, x: Value, weight: Weight, num_heads: int) -> Value:
        matrix = self._weights.matrix([weight])
        return self._call(weight.shape[0], functions.head_linear, x, *matrix, num_heads)

    def join(self, parts: Sequence[Value], num_heads: int) -> Value:
        return self._call(sum(part.width for part in parts), functions.join, num_heads, *parts)

    def position_gain(self, growth: float, period: int) -> Value:
        one = self._weights.vector([constant(1, 1)])
        return self._call(1, functions.position_gain, POSITIONS, growth, period, one)

    def gated_mlp(self, x: Value, mlp: GatedMlp) -> Value:
        both = self._product(x, [mlp.gate, mlp.up])
        gated = self._call(both.width // 2, self._ways.gate, both, astuple(mlp.gating))
        return self.linear(gated, mlp.down)

    def experts(self, x: Value, routed: Value, experts: Experts) -> Value:
        mlps, top_k = experts.mlps, experts.top_k
        router = self._exact(experts.router.weight), self._exact(experts.router.bias)
        scores = self._call(len(mlps), mixture.score, routed, *router)
        if choice := experts.choice:
            ranking = self._exact(choice.bias), choice.num_groups, choice.top_groups
            chosen = self._call(top_k, mixture.choose_by_sigmoid, scores, top_k, *ranking)
            eps = choice.eps if experts.normalizes else None
            shares = self._call(top_k, mixture.sigmoid_shares, scores, chosen, eps)
        else:
            chosen = self._call(top_k, mixture.choose, scores, top_k)
            shares = self._call(top_k, mixture.softmax_shares, scores, chosen, experts.normalizes)
        stacks = (
            *self._stack([each for mlp in mlps for each in (mlp.gate, mlp.up)], len(mlps)),
            *self._stack([mlp.down for mlp in mlps], len(mlps)),
        )
        width, gating = mlps[0].down.weight.shape[0], astuple(mlps[0].gating)
        results = self._call(top_k * width, self._ways.experts, x, chosen, gating, *stacks)
        scales = self._exact(experts.scales)
        return self._call(width, mixture.combine, results, shares, chosen, scales)

    def sigmoid_experts(self, x: Value, experts: Experts) -> Value:
        return self.experts(x, x, experts)

    def activate(self, x: Value, activation: Activation) -> Value:
        return self._call(x.width, functions.activate, x, activation)

    def multiply(self, x: Value, y: Value) -> Value:
        return self._call(x.width, torch.mul, x, y)

    def scale(self, x: Value, factor: Weight) -> Value:
        return self._call(x.width, torch.mul, x, self._weights.vector([factor]))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        # As a tensor, so that layers which take different columns still share a function.
        wanted = torch.arange(start, stop, device=self._device.handle)
        return self._call(stop - start, torch.index_select, x, 1, wanted)

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        return self._call(x.width, functions.add, residual, x, scale)

    def wanted_rows(self, x: Value) -> Value:
        if self._keeps_all_rows:
            return x
        self.end_stretch()
        if self._slots and not self.selected:  # every later product is of wanted rows
            self._slot_mask = self._select(self._slot_mask)
        return self._select(x)

    def logits(self, x: Value, head: Weight, scale: float, cap: float | None) -> Value:
        product = self.linear(x, Linear(head))
        return self._call(head.shape[0], functions.logits, product, scale, cap)

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight | None) -> Value:
        def rows(table: Weight, ids: Value) -> Value:
            matrix = self._weights.matrix([table])
            return self._call(table.shape[1], functions.embed, ids, *matrix, 1)

        x = rows(tokens, TOKEN_IDS)
        if segments:
            x = self.add(x, rows(segments, SEGMENT_IDS), 1)
        return self.add(x, rows(positions, POSITIONS), 1)

    def layer_norm(self, x: Value, norm: LayerNorm) -> Value:
        weight, bias = self._weights.vector([norm.weight]), self._weights.vector([norm.bias])
        return self._call(x.width, functions.layer_norm, x, weight, bias, norm.eps)

    def plain_mlp(self, x: Value, mlp: PlainMlp) -> Value:
        return self.linear(self.activate(self.linear(x, mlp.up), mlp.activation), mlp.down)

    def full_attention(self, q: Value, k: Value, v: Value, attention: FullAttention) -> Value:
        settings = (
            attention.head_size,
            attention.scale,
            attention.radius,
            self._exact(attention.bias),
        )
        attended = self._call(q.width, functions.masked_attention, q, k, v, MASK, *settings)
        self.end_stretch()  # so that the layers share one compiled function
        return attended

    def float_linear(self, x: Value, layer: Linear) -> Value:
        matrix = self._weights.vector([layer.weight])
        bias = self._weights.vector([layer.bias]) if layer.bias else None
        return self._call(len(matrix), functions.linear, x, matrix, None, bias)

    def clamp(self, x: Value, low: Weight, high: Weight) -> Value:
        limits = (self._weights.tensors.read(each).item() for each in (low, high))
        return self._call(x.width, torch.clamp, x, *limits)

    def merge_rows(self, x: Value, count: int) -> Value:
        return self._call(x.width * count, torch.reshape, x, (-1, x.width * count))

    def _host_rows(self, width: int, compute: HostInput) -> Value:
        self.host_inputs[rows := Value(width)] = compute
        return self._call(width, functions.cast, rows, self._weights.vector([constant(1, 1)]))

    def _recur(
        self, inputs: list[Value], state: StateSpec, taps: Weight, weights: Sequence[Weight | None]
    ) -> Value:
        self.end_stretch()
        by_tap = self._weights.exact(taps).T.contiguous()
        output = Value(state.num_value_heads * state.value_size)
        self.stages.append(Recur(inputs, output, state, [by_tap, *map(self._exact, weights)]))
        return output

    def _select(self, x: Value) -> Value:
        self.selected[rows := Value(x.width)] = x
        return rows

    def _product(self, x: Value, layers: Sequence[Linear]) -> Value:
        values, scales, bias = self._joined(layers)
        product = self._call(len(values), functions.linear, x, values, scales, bias)
        if not self._slots or not any(is_adaptable(layer.weight) for layer in layers):
            return product
        halves = [half for layer in layers for half in self._slots.of(layer.weight)]
        return self._call(product.width, adapted, product, x, self._slot_mask, *halves)

    def _stack(self, layers: Sequence[Linear], count: int) -> list[Tensor | None]:
        values, *rest = self._joined(layers)
        values = torch.unflatten(values, 0, (count, -1))
        # Only a CPU has a quick kernel for bags, and only in float32 does it sum as exactly.
        if self._ways.experts is mixture.in_runs and values.is_cpu and values.dtype == torch.float:
            values = mixture.by_input(values)
        return [values, *(None if each is None else each.view(count, -1) for each in rest)]

    def _joined(self, layers: Sequence[Linear]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        matrix = self._weights.matrix([layer.weight for layer in layers])
        biases = [layer.bias for layer in layers if layer.bias is not None]
        return *matrix, self._weights.vector(biases) if biases else None

    def _exact(self, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self._weights.exact(weight)

    def _call(self, width: int, function: Function, *arguments: Any) -> Value:
        self.stretch.ops.append(op := Op(function, arguments, Value(width)))
        return op.output

    def end_stretch(self) -> None:
        if self.stretch.ops:
            self.stages.append(self.stretch)
            self.stretch = Stretch()
