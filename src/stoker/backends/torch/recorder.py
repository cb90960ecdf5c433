"""Ops that record a model as stages: attention, and the stretches of dense work between.

Stretches that differ only in their weights become one function. It is compiled once for each
shape, and not once for each layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from stoker.backends.torch import functions
from stoker.backends.torch.weights import Weights
from stoker.checkpoint.tensors import Weight
from stoker.core.backend import CacheSpec
from stoker.models.ops import GatedMlp, Linear, Model, Norm
from stoker.models.rope import Rope

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Value:
    width: int


TOKEN_IDS, POSITIONS = Value(0), Value(0)


@dataclass
class Dense:
    """`function(*weights, *inputs)` gives the outputs."""

    function: Function
    weights: list[Tensor]
    inputs: list[Value]
    outputs: list[Value]


@dataclass
class Attend:
    inputs: list[Value]  # query, key and value
    output: Value
    cache: CacheSpec
    scale: float


@dataclass
class Program:
    body: list[Dense | Attend]  # on all of a step's tokens
    selected: dict[Value, Value]  # the head's inputs: the wanted rows of the body's values
    head: Dense  # on those rows; its one output is the logits


class _Op(NamedTuple):
    function: Function
    arguments: tuple[Any, ...]  # values, weights and constants
    output: Value


@dataclass
class _Stretch:
    ops: list[_Op] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        made = {op.output for op in self.ops}
        used = (each for op in self.ops for each in op.arguments if isinstance(each, Value))
        return [value for value in dict.fromkeys(used) if value not in made]


def record(model: Model, weights: Weights) -> Program:
    recorder = Recorder(weights)
    logits = model(recorder)
    shared: dict[str, Function] = {}
    head = _dense(recorder.stretch, {logits}, shared)
    body = link(recorder.stages, set(recorder.selected.values()), shared)
    return Program(body, recorder.selected, head)


def link(
    stages: list[_Stretch | Attend], needed: set[Value], shared: dict[str, Function]
) -> list[Dense | Attend]:
    """Each stretch as a function that returns what is `needed` at the end, or by a later stage."""
    body: list[Dense | Attend] = []
    for stage in reversed(stages):
        body.append(stage if isinstance(stage, Attend) else _dense(stage, needed, shared))
        needed.update(stage.inputs)
    return body[::-1]


def _dense(stretch: _Stretch, needed: set[Value], shared: dict[str, Function]) -> Dense:
    arguments = (each for op in stretch.ops for each in op.arguments)
    weights = list({id(each): each for each in arguments if isinstance(each, Tensor)}.values())
    inputs, graph = stretch.inputs, fx.Graph()
    nodes = {id(each): graph.placeholder(f"x{n}") for n, each in enumerate([*weights, *inputs])}
    for op in stretch.ops:
        given = tuple(nodes.get(id(each), each) for each in op.arguments)
        nodes[id(op.output)] = graph.call_function(op.function, given)
    outputs = [op.output for op in stretch.ops if op.output in needed]
    graph.output(tuple(nodes[id(value)] for value in outputs))
    module = fx.GraphModule(nn.Module(), graph)
    return Dense(shared.setdefault(module.code, module.forward), weights, inputs, outputs)


class Recorder:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.stages: list[_Stretch | Attend] = []
        self.stretch = _Stretch()
        self.selected: dict[Value, Value] = {}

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
        table = self._weights.rope_table(rope)
        return self._call(x.width, functions.rope, x, POSITIONS, table, rope.head_size)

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
        self.stages.append(stage := Attend([q, k, v], Value(q.width), cache, scale))
        return stage.output

    def gated_mlp(self, x: Value, mlp: GatedMlp) -> Value:
        gate, up, down = mlp.gate, mlp.up, mlp.down
        both = self._product(x, [gate, up])
        return self.linear(self._call(both.width // 2, functions.gate, both), down)

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        return self._call(x.width, functions.add, residual, x, scale)

    def wanted_rows(self, x: Value) -> Value:
        self.end_stretch()
        self.selected[rows := Value(x.width)] = x
        return rows

    def logits(self, x: Value, head: Weight, scale: float, cap: float | None) -> Value:
        return self._call(head.shape[0], functions.widen, self.linear(x, Linear(head)), scale)

    def _product(self, x: Value, layers: Sequence[Linear]) -> Value:
        matrix = self._weights.matrix([layer.weight for layer in layers])
        biases = [layer.bias for layer in layers if layer.bias is not None]
        bias = self._weights.vector(biases) if biases else None
        return self._call(len(matrix.values), functions.linear, x, *matrix, bias)

    def _call(self, width: int, function: Function, *arguments: Any) -> Value:
        self.stretch.ops.append(op := _Op(function, arguments, Value(width)))
        return op.output

    def end_stretch(self) -> None:
        if self.stretch.ops:
            self.stages.append(self.stretch)
            self.stretch = _Stretch()
