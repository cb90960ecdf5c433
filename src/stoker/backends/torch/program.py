"""A model as stages: attention or recurrence, and the stretches of dense work between.

Stretches that differ only in their weights become one function. It is compiled once for each
shape, and not once for each layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor, fx, nn

from stoker.backends.base import StepBatch
from stoker.backends.torch.devices.base import Function
from stoker.backends.torch.launches import IndexWeights
from stoker.models.cache_specs import CacheSpec, StateSpec


@dataclass(frozen=True, eq=False)
class Value:
    width: int


TOKEN_IDS, POSITIONS = Value(0), Value(0)
SEGMENT_IDS, MASK = Value(0), Value(0)  # an encoder's other inputs


@dataclass
class Dense:
    """`function(*weights, *inputs)` gives the outputs."""

    function: Function
    weights: list[Tensor]
    inputs: list[Value]
    outputs: list[Value]


@dataclass
class Attend:
    inputs: list[Value]  # the query; then the key and value, unless an earlier stage cached them
    output: Value
    cache: CacheSpec
    scale: float
    sinks: Tensor | None
    index: IndexWeights | None = None  # with it, the inputs end in an indexer's query and key


@dataclass
class Recur:
    inputs: list[Value]  # qkv, decay and strength; a scan has two, and a convolution one
    output: Value
    state: StateSpec
    weights: list[Tensor | None]  # as in `LayerState`


Stage = Dense | Attend | Recur
HostInput = Callable[[StepBatch], NDArray[Any]]  # gives a row for each token


@dataclass
class Program:
    body: list[Stage]  # on all of a step's tokens
    selected: dict[Value, Value]  # the head's inputs: the wanted rows of the body's values
    head: Dense  # on those rows; its one output is the model's
    host_inputs: dict[Value, HostInput]  # the body's, besides the tokens and their positions


class Op(NamedTuple):
    function: Function
    arguments: tuple[Any, ...]  # values, weights and constants
    output: Value


@dataclass
class Stretch:
    ops: list[Op] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        made = {op.output for op in self.ops}
        used = (each for op in self.ops for each in op.arguments if isinstance(each, Value))
        return [value for value in dict.fromkeys(used) if value not in made]


def link(
    stages: list[Stretch | Attend | Recur], needed: set[Value], shared: dict[str, Function]
) -> list[Stage]:
    """Each stretch as a function that returns what is `needed` at the end, or by a later stage."""
    body: list[Stage] = []
    for stage in reversed(stages):
        body.append(to_dense(stage, needed, shared) if isinstance(stage, Stretch) else stage)
        needed.update(stage.inputs)
    return body[::-1]


def to_dense(stretch: Stretch, needed: set[Value], shared: dict[str, Function]) -> Dense:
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
