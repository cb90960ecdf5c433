"""Weights to integers with a scale for each group, in slabs that fit the CPU's cache.

A few input channels of a transformer are far larger than the rest, and would set the scale of
their whole group. Rotating a matrix's columns and its input alike leaves the product unchanged,
and spreads each outlier over a block of channels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weights import Weight
from stoker.protocol.arrays import Bytes, Floats

_SLAB_VALUES = 2**20
_SMALLEST_SCALE = 2.0**-24  # float16's smallest
_GRID_TOLERANCE = 0.02  # of a step
_ROTATED_BLOCK = 64  # channels


@dataclass(frozen=True)
class Quantized:
    """`weight ≈ (codes - zero_points) * scales`."""

    codes: Bytes  # [rows, groups, group size]
    zero_points: Bytes  # [rows, groups, 1]
    scales: NDArray[np.float16]  # [rows, groups, 1]


def slabs(weight: Weight, row_multiple: int = 1) -> Iterator[Weight]:
    """Runs of rows that cover a matrix, each small enough to widen to float32."""
    num_rows, width = weight.shape
    step = max(_SLAB_VALUES // width // row_multiple, 1) * row_multiple
    for start in range(0, num_rows, step):
        yield weight.rows(start, min(step, num_rows - start))


def quantize(values: Floats, bits: int, group_size: int) -> Quantized:
    """Rounds to nearest over each group's range. Overwrites `values`."""
    top = 2**bits - 1
    groups = values.reshape(len(values), -1, group_size)
    low = np.minimum(groups.min(axis=2, keepdims=True), 0)
    high = np.maximum(groups.max(axis=2, keepdims=True), 0)
    # Codes are chosen against the scale as it is stored, so that its rounding adds no error.
    # The smallest step is added because subnormal scales would otherwise round down by a lot.
    scales = ((high - low) / top + _SMALLEST_SCALE).astype(np.float16)
    inverse = 1 / scales.astype(np.float32)
    zero_points = np.rint(-low * inverse).clip(0, top)
    groups *= inverse
    groups += zero_points + 0.5  # the cast below truncates
    np.clip(groups, 0, top, out=groups)
    return Quantized(groups.astype(np.uint8), zero_points.astype(np.uint8), scales)


def quantize_signed(values: Floats, bits: int, group_size: int) -> tuple[NDArray[np.int8], Floats]:
    """Codes and scales, shaped as in `Quantized`, with no zero points. Overwrites `values`."""
    half = 2 ** (bits - 1)
    groups = values.reshape(len(values), -1, group_size)
    # The lowest code has no positive twin, so it goes to the largest value, whatever its sign.
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), 2)
    scales = extremes / np.float32(-half)
    groups /= np.where(scales == 0, np.float32(1), scales)
    np.rint(groups, out=groups)
    return groups.clip(-half, half - 1, out=groups).astype(np.int8), scales


@dataclass(frozen=True)
class Grid:
    """`weight = lowest + codes * steps`, with codes of 4 bits."""

    codes: Bytes  # [rows, width]
    steps: Floats  # [rows, groups]
    lowest: Floats


def find_grid(values: Floats, group_size: int) -> Grid | None:
    """Recovers what they were decoded from, if each group lies on 16 evenly spaced levels.

    This needs nothing from the format, and holds however its rows have been split or moved since.
    """
    groups = values.reshape(-1, group_size)
    lowest = groups.min(1)
    heights, ranges = groups - lowest[:, None], groups.max(1) - lowest
    codes, steps = np.zeros(groups.shape, np.uint8), np.zeros_like(ranges)
    left = np.flatnonzero(ranges != 0)
    # A group need not use its top and bottom levels. Any count below 8 divides one of these.
    for count in range(15, 7, -1):
        places = heights[left] * (count / ranges[left, None])
        nearest = np.rint(places)
        fits = np.abs(places - nearest).max(1) < _GRID_TOLERANCE
        found, left = left[fits], left[~fits]
        codes[found], steps[found] = nearest[fits], ranges[found] / count
    rows = len(values), -1
    return (
        None if len(left) else Grid(codes.reshape(rows), steps.reshape(rows), lowest.reshape(rows))
    )


@cache
def hadamard(width: int) -> Floats:
    """The Hadamard rotation of one block of a row of `width` values. It is its own inverse."""
    size = math.gcd(width, _ROTATED_BLOCK)
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)


def rotate(rows: Floats) -> Floats:
    block = hadamard(rows.shape[1])
    return (rows.reshape(-1, len(block)) @ block).reshape(rows.shape)
