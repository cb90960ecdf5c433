"""Views of matrices, made from other views. They are read by runs of rows only."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.prequantized.numbers import unpack, widen, widen_scales
from stoker.checkpoint.views import View
from stoker.protocol.arrays import Bytes, Floats

_STRIP_WORDS = 2**21
_STRIPS_KEPT = 6  # back ends interleave up to three matrices, and threads straddle two strips


def matrix(shape: tuple[int, ...], read_rows: Callable[[slice], NDArray[Any]]) -> View:
    return View("F32", shape, lambda index: read_rows(index[0]))


def converted(
    view: View, convert: Callable[[NDArray[Any]], NDArray[Any]], width: int | None = None
) -> View:
    return matrix((view.shape[0], width or view.shape[1]), lambda rows: convert(view.read((rows,))))


def transposed(view: View) -> View:
    every_row = slice(0, view.shape[0])
    return matrix(view.shape[::-1], lambda rows: view.read((every_row, rows)).T)


class Strips:
    """Transposes large matrices of words.

    A few columns lie on every page of a matrix, so reading them slab by slab would go over the
    whole of it for each slab. Wide strips of columns are read instead, and the last few kept.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # or every thread would read the same strip

        @lru_cache(_STRIPS_KEPT)
        def read(view: View, start: int, stop: int) -> NDArray[Any]:
            return view.read((slice(0, view.shape[0]), slice(start, stop)))

        self._read = read

    def transposed(self, view: View) -> View:
        height, width = view.shape
        step = max(_STRIP_WORDS // height, 1)

        def read_rows(rows: slice) -> NDArray[Any]:
            values = np.empty((rows.stop - rows.start, height), np.int32)
            for start in range(rows.start // step * step, rows.stop, step):
                with self._lock:
                    strip = self._read(view, start, min(start + step, width))
                low, high = max(start, rows.start), min(start + step, rows.stop)
                values[low - rows.start : high - rows.start] = strip[
                    :, low - start : high - start
                ].T
            return values

        return matrix((width, height), read_rows)


def unpacked_across(words: View, bits: int, width: int) -> View:
    """Each row of words holds a row."""
    return converted(words, lambda values: unpack(values, bits)[:, :width], width)


def unpacked_down(words: View, bits: int, height: int) -> View:
    """Each column of words holds a column."""

    def read_rows(rows: slice) -> NDArray[Any]:
        first = rows.start // 32  # 32 fields fill `bits` words
        stored = words.read((slice(first * bits, -(-rows.stop * bits // 32)),))
        return unpack(stored.T, bits).T[rows.start - first * 32 : rows.stop - first * 32]

    return matrix((height, words.shape[1]), read_rows)


def shuffled_nibbles_down(words: View, order: Sequence[int]) -> View:
    """Each row of words holds eight rows. `order` gives the nibble of each."""
    shifts = 4 * np.array(order, np.int32)[:, None]

    def read_rows(rows: slice) -> NDArray[Any]:
        stored = words.read((slice(rows.start // 8, -(-rows.stop // 8)),))
        fields: Bytes = (stored[:, None] >> shifts).astype(np.uint8) & 15
        return fields.reshape(-1, words.shape[1])[rows.start % 8 :][: rows.stop - rows.start]

    return matrix((words.shape[0] * 8, words.shape[1]), read_rows)


def scaled(
    codes: View,
    scales: View,
    tile: tuple[int, int],
    zeros: View | None = None,
    offset: int = 0,
    read_groups: Callable[[], NDArray[Any] | None] = lambda: None,
) -> View:
    """`(codes - offset - zeros) * scales`, with a zero point and a scale for each tile.

    `read_groups` may give each column's tile, where the columns of a tile are not neighbours.
    """
    height, width = tile

    def read_rows(rows: slice) -> Floats:
        tile_rows = np.arange(rows.start, rows.stop) // height
        index = (slice(int(tile_rows[0]), int(tile_rows[-1]) + 1),)
        groups = read_groups()
        values = np.ascontiguousarray(widen(codes.read((rows,))))
        if groups is None and values.shape[1] % width:
            groups = np.arange(values.shape[1]) // width
        target = values.reshape(len(values), -1, width) if groups is None else values

        def spread(per_tile: Floats) -> Floats:
            per_row: Floats = per_tile[tile_rows - tile_rows[0]]
            return per_row[:, :, None] if groups is None else per_row.take(groups, axis=1)

        if zeros:
            target -= spread(widen(zeros.read(index)) + offset)
        elif offset:
            target -= offset
        target *= spread(widen_scales(scales.read(index)))
        return values

    return matrix(codes.shape, read_rows)
