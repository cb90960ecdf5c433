"""Views that undo what llama.cpp's converter does to a tensor. None reads until it is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.views import DTYPES, Index, View
from stoker.protocol.arrays import Floats

Order = Callable[[NDArray[Any]], NDArray[Any]]  # from the numbers of rows to where they are stored


class MisfitError(ValueError):
    """A tensor's shape is not one that the metadata allows."""


def require(fits: bool) -> None:
    if not fits:
        raise MisfitError


def _numbers(size: int, index: Index) -> NDArray[Any]:
    return np.arange(*(index[0] if index else slice(None)).indices(size))


def reordered_rows(view: View, order: Order, count: int | None = None) -> View:
    """`count` is the number of rows, if it takes only some."""
    shape = (count or view.shape[0], *view.shape[1:])

    def read(index: Index) -> NDArray[Any]:
        stored = order(_numbers(shape[0], index))
        ascending = np.sort(stored)
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) != 1) + 1)
        parts = [view.read((slice(int(run[0]), int(run[-1]) + 1), *index[1:])) for run in runs]
        rows: NDArray[Any] = np.concatenate(parts)[np.searchsorted(ascending, stored)]
        return rows

    return replace(view, shape=shape, read=read)


def reordered_columns(view: View, order: Order) -> View:
    require(len(view.shape) == 2)
    return replace(
        view,
        read=lambda index: view.read(index[:1]).take(order(_numbers(view.shape[1], index[1:])), 1),
    )


def split_rows(view: View, sizes: Sequence[int], axis: int = 0) -> list[View]:
    """Consecutive runs along `axis`, which is 1 for a stack of experts."""
    require(len(view.shape) > axis and sum(sizes) == view.shape[axis] and min(sizes) > 0)

    def part(start: int, size: int) -> View:
        shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])

        def read(index: Index) -> NDArray[Any]:
            whole = [*index, *(slice(0, length) for length in shape[len(index) : axis + 1])]
            first, stop, step = whole[axis].indices(size)
            whole[axis] = slice(start + first, start + stop, step)
            return view.read(tuple(whole))

        return replace(view, shape=shape, read=read)

    return [part(end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


def joined_rows(views: Sequence[View]) -> View:
    require(len({view.shape[1:] for view in views}) == 1)
    starts = [0, *accumulate(view.shape[0] for view in views)]

    def read(index: Index) -> NDArray[Any]:
        first, stop, step = (index[0] if index else slice(None)).indices(starts[-1])
        parts = [
            view.read((slice(max(first - start, 0), min(stop - start, view.shape[0])), *index[1:]))
            for view, start in zip(views, starts, strict=False)
            if first < start + view.shape[0] and start < stop
        ]
        return np.concatenate(parts, dtype=None if is_uniform else np.float32)[::step]

    is_uniform = len({view.dtype for view in views}) == 1
    bits = [view.bits for view in views if view.bits is not None]
    return View(
        views[0].dtype if is_uniform else "F32",
        (starts[-1], *views[0].shape[1:]),
        read,
        max(bits) if len(bits) == len(views) else None,
    )


def stacked(views: Sequence[View], axis: int) -> View:
    """Tensors of one shape, along a new axis that is not the first."""
    shape = (*views[0].shape[:axis], len(views), *views[0].shape[axis:])
    dtype = views[0].dtype if len({view.dtype for view in views}) == 1 else "F32"

    def read(index: Index) -> NDArray[Any]:
        parts = [view.read(index[:1]) for view in views]
        return np.stack(parts, axis, dtype=DTYPES[dtype])[(slice(None), *index[1:])]

    return View(dtype, shape, read, views[0].bits)


def with_channels_last(view: View, num_channels: int) -> View:
    """Rows that hold a patch pixel by pixel, from rows that hold it channel by channel."""
    num_values = math.prod(view.shape[1:])

    def read(index: Index) -> NDArray[Any]:
        planes = view.read(index[:1]).reshape(-1, num_channels, num_values // num_channels)
        return planes.swapaxes(1, 2).reshape(-1, num_values)[(slice(None), *index[1:])]

    return View(view.dtype, (view.shape[0], num_values), read, view.bits)


def reshaped(view: View, *shape: int) -> View:
    """For a small tensor, which is read whole."""
    require(math.prod(shape) == math.prod(view.shape))
    return replace(view, shape=shape, read=lambda index: view.read_all().reshape(shape)[index])


def flattened(view: View) -> View:
    return reshaped(view, math.prod(view.shape))


def as_matrix(view: View) -> View:
    """A matrix of one row, which `llama-quantize` writes as a vector."""
    return reshaped(view, 1, *view.shape) if len(view.shape) == 1 else view


def as_depthwise_kernel(view: View) -> View:
    """`[channels, taps]` as PyTorch's `[channels, 1, taps]`."""
    require(len(view.shape) == 2)
    return reshaped(view, view.shape[0], 1, view.shape[1])


def _mapped(view: View, function: Callable[[Floats], Floats]) -> View:
    return View("F32", view.shape, lambda index: function(view.read(index).astype(np.float32)))


def less_one(view: View) -> View:
    """For a family whose norms add 1 to their weights, which the converter does ahead of time."""
    return _mapped(view, lambda values: values - 1)


def log_of_negative(view: View) -> View:
    """`A_log`, from the `-exp(A_log)` that the file holds."""

    def log(values: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(np.abs(values), dtype=np.float64).astype(np.float32)

    return _mapped(flattened(view), log)


def with_rope_halves(view: View, head_size: int) -> View:
    """The converter puts a head's element `i + head_size / 2` just after its element `i`."""
    require(head_size % 2 == 0 and view.shape[0] % head_size == 0)

    def order(rows: NDArray[Any]) -> NDArray[Any]:
        half, pair = np.divmod(rows % head_size, head_size // 2)
        stored: NDArray[Any] = rows - rows % head_size + 2 * pair + half
        return stored

    return reordered_rows(view, order)


def with_rope_pairs(view: View, head_size: int) -> View:
    """The converter's order, for a tensor that another converter has left as it was."""
    require(head_size > 0 and head_size % 2 == 0 and view.shape[0] % head_size == 0)

    def order(rows: NDArray[Any]) -> NDArray[Any]:
        pair, half = np.divmod(rows % head_size, 2)
        stored: NDArray[Any] = rows - rows % head_size + half * (head_size // 2) + pair
        return stored

    return reordered_rows(view, order)
