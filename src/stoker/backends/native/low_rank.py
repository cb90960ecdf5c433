"""A LoRA adapter's changes in the layout that the kernels read: `LowRank` in csrc/layout.h."""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple
from weakref import finalize

import ml_dtypes
import numpy as np

from stoker.backends.adapters import joined_change
from stoker.backends.native import _kernels
from stoker.backends.native.packing import MatrixSource, PackedMatrix, Stack, join_rows, padded
from stoker.checkpoint.quantize import hadamard
from stoker.checkpoint.weights import LowRanks
from stoker.protocol.arrays import Bytes, Floats, Ints


class PackedLowRank(NamedTuple):
    """As in csrc/runtime/plan.h."""

    tiles: Bytes  # of the matrix that it changes
    a: Bytes
    b: Bytes
    firsts: Ints
    rank: int
    span: int


class PackedAdapters:
    """Keeps each adapter's packed form for as long as its arrays live, so a slot fills at once."""

    def __init__(self, matrices: Mapping[Stack, PackedMatrix]) -> None:
        self._matrices = matrices
        self._packed: dict[tuple[object, ...], tuple[PackedLowRank, ...]] = {}

    def of(self, changes: LowRanks) -> tuple[PackedLowRank, ...]:
        arrays = list(chain.from_iterable(changes.values()))
        if (key := (*changes, *map(id, arrays))) not in self._packed:
            found = (_pack(s.matrices[0], matrix, changes) for s, matrix in self._matrices.items())
            self._packed[key] = tuple(filter(None, found))
            for array in arrays:
                finalize(array, self._packed.pop, key, None)
        return self._packed[key]


def _pack(source: MatrixSource, matrix: PackedMatrix, changes: LowRanks) -> PackedLowRank | None:
    joined = joined_change([part.weight for part in source.parts], changes)
    if joined is None:
        return None
    a = padded(_for_codes(joined[0], matrix), _kernels.THIN)
    b = padded(padded(join_rows(source, joined[1]), _kernels.PANEL).T, _kernels.THIN).T
    # A strip's rows mostly belong to one projection, and so meet only that one's ranks.
    strips = b.reshape(-1, _kernels.THIN, len(a))
    is_used = np.asarray(strips.any(1))
    firsts, ends = is_used.argmax(1), len(a) - is_used[:, ::-1].argmax(1)
    span = int(np.where(is_used.any(1), ends - firsts, 1).max() + 1) // 2 * 2
    firsts = np.minimum(firsts, len(a) - span).astype(np.int32)
    own = np.take_along_axis(strips, (firsts[:, None] + np.arange(span))[:, None], 2)
    return PackedLowRank(matrix.tiles, _strips(a), _strips(own), firsts, len(a), span)


def _for_codes(a: Floats, matrix: PackedMatrix) -> Floats:
    """So that it multiplies the matrix's own inputs, which are balanced and rotated."""
    # In doubles, so that no sum's order shows once it is rounded.
    columns = padded(a.T, _kernels.GROUP).T.astype(float)
    if matrix.balance is not None:
        columns /= matrix.balance
    signs = np.sign(hadamard(_kernels.GROUP)).astype(float)
    rotated = columns.reshape(-1, _kernels.GROUP) @ signs / _kernels.GROUP
    return np.asarray(rotated, np.float32).reshape(columns.shape)


def _strips(rows: Floats) -> Bytes:
    pairs = rows.astype(ml_dtypes.bfloat16, order="C").view(np.uint32)
    strips = pairs.reshape(-1, _kernels.THIN, pairs.shape[-1]).transpose(0, 2, 1)
    return np.ascontiguousarray(strips).reshape(-1).view(np.uint8)
