"""Checkpoint tensors in the layouts that the kernels read."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.backends.memory import zeroed_pages
from stoker.backends.native import _kernels
from stoker.checkpoint.quantize import slabs
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.core.arrays import Bytes, Floats
from stoker.core.errors import StokerError
from stoker.models.ops import Linear


class PackedMatrix(NamedTuple):
    tiles: Bytes
    bias: Floats | None
    outputs: int
    bits: int


@dataclass(frozen=True)
class MatrixSource:
    """Projections of one input, to be packed as one matrix."""

    parts: tuple[Linear, ...]
    bits: int
    # Parts follow one another, or else alternate in runs of GROUP rows, each padded with zeros.
    interleaved: bool = False

    @property
    def inputs(self) -> int:
        return self.parts[0].weight.shape[1]

    @property
    def outputs(self) -> int:
        sizes = [part.weight.shape[0] for part in self.parts]
        return sum(round_up(size, _kernels.GROUP) if self.interleaved else size for size in sizes)

    @property
    def num_bytes(self) -> int:
        return _kernels.packed_size(self.outputs, self.inputs, self.bits)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(values: Floats, multiple: int) -> Floats:
    """With zeros after the last row."""
    missing = -len(values) % multiple
    return np.pad(values, [(0, missing)] + [(0, 0)] * (values.ndim - 1)) if missing else values


def pack_matrices(
    sources: Sequence[MatrixSource], tensors: Tensors, instruction_set: str, threads: int
) -> dict[MatrixSource, PackedMatrix]:
    """Into one allocation, in order, so that a step streams through memory from end to end."""
    memory = zeroed_pages(sum(source.num_bytes for source in sources))
    packed = {}
    for source in sources:
        tiles, memory = memory[: source.num_bytes], memory[source.num_bytes :]
        packed[source] = PackedMatrix(tiles, _bias(source, tensors), source.outputs, source.bits)

    def pack_slab(source: MatrixSource, slab: Weight) -> None:
        start, (rows, width) = slab.first_row, slab.shape
        values = _read_rows(source, tensors, start, start + rows)
        offset = _kernels.packed_size(start, width, source.bits) if start else 0
        tiles = packed[source].tiles[offset:][: _kernels.packed_size(rows, width, source.bits)]
        try:
            _kernels.pack(instruction_set, values, (rows, width), source.bits, tiles)
        except ValueError as error:
            names = " or ".join(dict.fromkeys(part.weight.name for part in source.parts))
            raise StokerError(f"cannot load {names}: {error}") from None

    jobs = [
        (source, slab)
        for source in sources
        for slab in slabs(Weight("", (source.outputs, source.inputs)), 2 * _kernels.GROUP)
    ]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda job: pack_slab(*job), jobs))
    return packed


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
    return _join(source, pieces)


def _bias(source: MatrixSource, tensors: Tensors) -> Floats | None:
    if not any(part.bias for part in source.parts):
        return None
    pieces = [
        tensors.read(part.bias) if part.bias else np.zeros(part.weight.shape[0], np.float32)
        for part in source.parts
    ]
    return padded(_join(source, pieces), _kernels.PANEL)


def _join(source: MatrixSource, pieces: list[Floats]) -> Floats:
    if not source.interleaved:
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    row_shape = pieces[0].shape[1:]
    runs = [
        padded(piece, _kernels.GROUP).reshape(-1, _kernels.GROUP, *row_shape) for piece in pieces
    ]
    return np.stack(runs, axis=1).reshape(-1, *row_shape)
