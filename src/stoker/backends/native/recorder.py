"""Ops that record a plan.

The kernels are fused, so most ops record nothing: they return a value that remembers what is still
to be done to it, and the op that consumes the value does that on its way.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar
from weakref import finalize

from stoker.backends.native import _kernels
from stoker.backends.native.packing import MatrixSource, PackedMatrix, padded
from stoker.backends.native.precision import Role, choose_bits
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.core.arrays import Floats
from stoker.core.backend import CacheSpec
from stoker.core.config import WeightFormat
from stoker.models.ops import GatedMlp, Linear, Norm
from stoker.models.rope import Rope

_NO_BUFFER = -1
_HEAD_PADDING = 32

Matrices = dict[MatrixSource, PackedMatrix]


@dataclass(eq=False)
class Buffer:
    index: int
    width: int
    wanted_only: bool


@dataclass(frozen=True)
class Stored:
    """A whole buffer, perhaps still to be normalised."""

    buffer: Buffer
    norm: Norm | None = None


@dataclass(frozen=True)
class Product:
    """Not yet computed, because it may be added straight onto the residual."""

    input: Stored
    matrix: MatrixSource
    down: MatrixSource | None = None


@dataclass(frozen=True)
class Heads:
    """Columns of a buffer, on their way to attention."""

    buffer: Buffer
    start: int
    width: int
    norm: Norm | None = None
    rope: Rope | None = None


Value = Stored | Product | Heads
Kind = TypeVar("Kind", Stored, Product, Heads)


class Recorder:
    """First the model is run on it, which lists the matrices; `finish` takes them packed."""

    def __init__(
        self,
        plan: _kernels.Plan,
        tensors: Tensors,
        weight_format: WeightFormat,
        num_layers: int,
        max_model_len: int,
    ) -> None:
        self._plan = plan
        self._tensors = tensors
        self._format = weight_format
        self._num_layers = num_layers
        self._max_model_len = max_model_len
        self._layer = -1
        self._steps: list[Callable[[Matrices], None]] = []
        self._spare: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._angles: dict[Rope, Buffer] = {}
        self.sources: dict[MatrixSource, None] = {}  # in the order of their last use

    def finish(self, matrices: Matrices) -> None:
        for add_to_plan in self._steps:
            add_to_plan(matrices)

    def embed(self, table: Weight, scale: float) -> Value:
        source = self._source(Role.TABLE, Linear(table))
        output = self._buffer(table.shape[1], wanted_only=False)
        index = output.index
        self._steps.append(lambda matrices: self._plan.add_embed(matrices[source], scale, index))
        return Stored(output)

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        return Stored(self._plain(x), norm)

    def head_norm(self, x: Value, norm: Norm) -> Value:
        heads = _expect(x, Heads)
        _require(heads.norm is None and heads.rope is None, "a head norm after rope or a norm")
        return replace(heads, norm=norm)

    def linear(self, x: Value, layer: Linear) -> Value:
        return Product(self._stored(x), self._source(Role.OUTPUT, layer))

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        self._layer += 1
        buffer = self._plain(Product(self._stored(x), self._source(Role.QKV, *layers)))
        widths = [layer.weight.shape[0] for layer in layers]
        starts = accumulate(widths, initial=0)
        return [Heads(buffer, start, width) for start, width in zip(starts, widths, strict=False)]

    def rope(self, x: Value, rope: Rope) -> Value:
        heads = _expect(x, Heads)
        _require(heads.rope is None, "rope twice")
        return replace(heads, rope=rope)

    def paged_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        cache: CacheSpec,
        scale: float,
        sinks: Weight | None = None,
    ) -> Value:
        query, key, value = (_expect(heads, Heads) for heads in (q, k, v))
        _require(
            (query.start, key.buffer, key.start, key.rope)
            == (0, query.buffer, query.width, query.rope)
            and value == Heads(query.buffer, query.width + key.width, key.width),
            "attention on anything but the three parts of one projection",
        )
        output = self._buffer(query.width, wanted_only=False)
        arguments = (
            query.buffer.index,
            (
                query.width // cache.head_size,
                cache.num_kv_heads,
                cache.head_size,
                cache.window or 0,
            ),
            self._norm(query.norm, _HEAD_PADDING),
            self._norm(key.norm, _HEAD_PADDING),
            self._angles_of(query.rope) if query.rope else _NO_BUFFER,
            scale,
            output.index,
        )
        self._steps.append(lambda _: self._plan.add_attention(*arguments))
        return Stored(output)

    def gated_mlp(self, x: Value, mlp: GatedMlp) -> Value:
        gate, up, down = mlp.gate, mlp.up, mlp.down
        return Product(
            self._stored(x), self._source(Role.GATE_UP, gate, up), self._source(Role.DOWN, down)
        )

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        buffer = self._plain(residual)
        self._compute(_expect(x, Product), buffer, scale, accumulate=True)
        return Stored(buffer)

    def wanted_rows(self, x: Value) -> Value:
        buffer = self._plain(x)
        output = self._buffer(buffer.width, wanted_only=True)
        indices = buffer.index, output.index
        self._steps.append(lambda _: self._plan.add_gather(*indices))
        return Stored(output)

    def logits(self, x: Value, head: Weight, scale: float, cap: float | None) -> Value:
        # A buffer of its own: the caller's array stands in for it.
        output = Buffer(self._plan.add_buffer(head.shape[0], True), head.shape[0], True)
        product = Product(self._stored(x), self._source(Role.TABLE, Linear(head)))
        self._compute(product, output, scale)
        return Stored(output)

    def _source(self, role: Role, *parts: Linear) -> MatrixSource:
        bits = choose_bits(self._format, role, self._layer, self._num_layers)
        source = MatrixSource(parts, bits, interleaved=role is Role.GATE_UP)
        self.sources.pop(source, None)
        self.sources[source] = None
        return source

    def _buffer(self, width: int, wanted_only: bool) -> Buffer:
        """Reused as soon as the model function holds no value that refers to it."""
        spare = self._spare[width, wanted_only]
        index = spare.pop() if spare else self._plan.add_buffer(width, wanted_only)
        buffer = Buffer(index, width, wanted_only)
        finalize(buffer, spare.append, index)
        return buffer

    def _stored(self, x: Value) -> Stored:
        if not isinstance(x, Product):
            return _expect(x, Stored)
        output = self._buffer((x.down or x.matrix).outputs, x.input.buffer.wanted_only)
        self._compute(x, output)
        return Stored(output)

    def _plain(self, x: Value) -> Buffer:
        stored = self._stored(x)
        _require(stored.norm is None, "a norm that feeds anything but a product")
        return stored.buffer

    def _compute(
        self, product: Product, output: Buffer, scale: float = 1, accumulate: bool = False
    ) -> None:
        source, target = product.input.buffer.index, output.index
        norm, matrix, down = (
            self._norm(product.input.norm, _kernels.GROUP),
            product.matrix,
            product.down,
        )
        self._steps.append(
            lambda matrices: self._plan.add_product(
                source,
                norm,
                matrices[matrix],
                matrices[down] if down else None,
                scale,
                accumulate,
                target,
            )
        )

    def _norm(self, norm: Norm | None, multiple: int) -> tuple[Floats, float] | None:
        return (
            None if norm is None else (padded(self._tensors.read(norm.weight), multiple), norm.eps)
        )

    def _angles_of(self, rope: Rope) -> int:
        if rope not in self._angles:
            self._angles[rope] = self._buffer(rope.rotary_size, wanted_only=False)
            arguments = rope.frequencies(self._max_model_len), rope.gain, self._angles[rope].index
            self._steps.append(lambda _: self._plan.add_angles(*arguments))
        return self._angles[rope].index


def _expect(value: Value, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise NotImplementedError(
            f"the native back end needs {kind.__name__} here, not {type(value).__name__}"
        )
    return value


def _require(condition: bool, pattern: str) -> None:
    if not condition:
        raise NotImplementedError(f"the native back end has no kernel for {pattern}")
