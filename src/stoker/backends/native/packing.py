"""Checkpoint tensors in the precisions and the layouts that the kernels read."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.backends.native import _kernels
from stoker.checkpoint.quantize import slabs
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.ops import Linear
from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError

_RUN_ROWS = 2 * _kernels.GROUP  # a group of gates and one of ups


class PackedMatrix(NamedTuple):
    """As in csrc/runtime/plan.h."""

    tiles: Bytes
    bias: Floats | None
    outputs: int
    bits: int
    balance: Floats | None = None
    squares: Floats | None = None


@dataclass(frozen=True)
class MatrixSource:
    """Projections of one input, to be packed as one matrix."""

    parts: tuple[Linear, ...]
    # Parts follow one another, or else alternate in runs of GROUP rows, each padded with zeros.
    interleaved: bool = False

    @property
    def inputs(self) -> int:
        return self.parts[0].weight.shape[1]

    @property
    def outputs(self) -> int:
        sizes = [part.weight.shape[0] for part in self.parts]
        return sum(round_up(size, _kernels.GROUP) if self.interleaved else size for size in sizes)


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, to be packed end to end: one for each expert, or else just one."""

    matrices: tuple[MatrixSource, ...]

    def __hash__(self) -> int:
        """Of the first alone, since there may be a thousand."""
        return hash(self.matrices[0])

    @property
    def first_weight(self) -> Weight:
        return self.matrices[0].parts[0].weight

    @property
    def size(self) -> int:
        return len(self.matrices) * self.matrices[0].outputs * self.matrices[0].inputs

    @property
    def input_shape(self) -> tuple[int, int]:
        """Its inputs and their padded width. Experts' gates and ups all take the same one."""
        first = self.matrices[0]
        return 1 if first.interleaved else len(self.matrices), round_up(
            first.inputs, _kernels.GROUP
        )

    def num_bytes(self, precision: "Precision") -> int:
        first = self.matrices[0]
        tiles = len(self.matrices) * _kernels.packed_size(
            first.outputs, first.inputs, precision.bits
        )
        return tiles + 4 * math.prod(self.input_shape) * precision.is_balanced


class Precision(NamedTuple):
    """How a stack is held."""

    bits: int
    is_balanced: bool = False


Precisions = Mapping[Stack, Precision]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(values: Floats, multiple: int) -> Floats:
    """With zeros after the last row."""
    missing = -len(values) % multiple
    return np.pad(values, [(0, missing)] + [(0, 0)] * (values.ndim - 1)) if missing else values


def router_panels(router: Linear, tensors: Tensors) -> tuple[Floats, Floats | None]:
    """Its weights and its bias, which stay floats."""
    size = _kernels.ROUTER_PANEL
    panels = padded(tensors.read(router.weight), size).reshape(-1, size, router.weight.shape[1])
    bias = padded(tensors.read(router.bias), size) if router.bias else None
    return np.ascontiguousarray(panels.transpose(0, 2, 1)), bias


def packed_bytes(precisions: Precisions) -> int:
    return sum(stack.num_bytes(precision) for stack, precision in precisions.items())


def lay_out(precisions: Precisions, memory: Bytes, tensors: Tensors) -> dict[Stack, PackedMatrix]:
    """Views of one allocation, in order, so that a step streams through it from end to end."""
    matrices = {}
    for stack, precision in precisions.items():
        own, memory = np.split(memory, [stack.num_bytes(precision)])
        factors, tiles = np.split(own, [4 * math.prod(stack.input_shape) * precision.is_balanced])
        balance = factors.view(np.float32).reshape(stack.input_shape) if len(factors) else None
        bias, outputs = _biases(stack, tensors), stack.matrices[0].outputs
        matrices[stack] = PackedMatrix(tiles, bias, outputs, precision.bits, balance)
    return matrices


@dataclass(frozen=True)
class Packer:
    tensors: Tensors
    instruction_set: str
    threads: int

    def pack(self, matrices: Mapping[Stack, PackedMatrix]) -> None:
        """Fills their tiles. Any balance must be in place."""
        list(self._each_slab(matrices, is_rough=False))

    def pack_roughly(self, matrices: Mapping[Stack, PackedMatrix]) -> dict[Stack, Floats]:
        """Much faster. Returns the sum of squares of the weights that each input meets."""
        squares = {stack: np.zeros(stack.input_shape, np.float32) for stack in matrices}
        for slab, sums in self._each_slab(matrices, is_rough=True):
            for own in sums:
                squares[slab.stack][slab.input, : len(own)] += own
        return squares

    def _each_slab(
        self, matrices: Mapping[Stack, PackedMatrix], is_rough: bool
    ) -> Iterator[tuple["_Slab", list[Floats]]]:
        def pack_slab(slab: _Slab) -> tuple[_Slab, list[Floats]]:
            source, matrix = slab.source, matrices[slab.stack]
            start, (rows, width) = slab.rows.first_row, slab.rows.shape
            values = np.ascontiguousarray(_read_rows(source, self.tensors, start, start + rows))
            if matrix.balance is not None:
                values = values * np.reciprocal(matrix.balance[slab.input, :width])
            try:
                _kernels.pack(
                    self.instruction_set, values, (rows, width), matrix.bits, slab.tiles, is_rough
                )
            except ValueError as error:
                names = " or ".join(dict.fromkeys(part.weight.name for part in source.parts))
                raise StokerError(f"cannot load {names}: {error}") from None
            # By runs of rows, so that no sum depends on the size of a slab.
            starts = range(0, rows if is_rough else 0, _RUN_ROWS)
            with np.errstate(over="ignore"):
                return slab, [np.square(values[at : at + _RUN_ROWS]).sum(0) for at in starts]

        jobs = [slab for stack, matrix in matrices.items() for slab in _slabs_of(stack, matrix)]
        with ThreadPoolExecutor(self.threads) as pool:
            yield from pool.map(pack_slab, jobs)


class _Slab(NamedTuple):
    stack: Stack
    source: MatrixSource
    input: int  # its row of the stack's `input_shape`
    rows: Weight
    tiles: Bytes


def _slabs_of(stack: Stack, matrix: PackedMatrix) -> Iterator[_Slab]:
    tiles = matrix.tiles
    for number, source in enumerate(stack.matrices):
        for rows in slabs(Weight("", (source.outputs, source.inputs)), _RUN_ROWS):
            size = _kernels.packed_size(rows.shape[0], source.inputs, matrix.bits)
            yield _Slab(stack, source, number % stack.input_shape[0], rows, tiles[:size])
            tiles = tiles[size:]


def _read_rows(source: MatrixSource, tensors: Tensors, start: int, stop: int) -> Floats:
    """Of the whole matrix."""
    pieces = []
    first = 0  # the current part's first row in the matrix
    for part in source.parts:
        size = part.weight.shape[0]
        if source.interleaved:
            low, high = start // len(source.parts), min(stop // len(source.parts), size)
        else:
            low, high = max(start - first, 0), min(stop - first, size)
        if low < high:
            pieces.append(tensors.read(part.weight.rows(low, high - low)))
        first += size
    return join_rows(source, pieces)


def _biases(stack: Stack, tensors: Tensors) -> Floats | None:
    if not any(part.bias for part in stack.matrices[0].parts):
        return None
    return np.concatenate([_bias(source, tensors) for source in stack.matrices])


def _bias(source: MatrixSource, tensors: Tensors) -> Floats:
    pieces = [
        tensors.read(part.bias) if part.bias else np.zeros(part.weight.shape[0], np.float32)
        for part in source.parts
    ]
    return padded(join_rows(source, pieces), _kernels.PANEL)


def join_rows(source: MatrixSource, pieces: list[Floats]) -> Floats:
    """From the same rows of each part, to the matrix's."""
    if not source.interleaved:
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    row_shape = pieces[0].shape[1:]
    runs = [
        padded(piece, _kernels.GROUP).reshape(-1, _kernels.GROUP, *row_shape) for piece in pieces
    ]
    return np.stack(runs, axis=1).reshape(-1, *row_shape)
