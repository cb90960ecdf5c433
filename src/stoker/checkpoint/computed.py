"""Weights that are worked out from stored ones, so that back ends need no op for the difference."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weights import Computed, Weight
from stoker.protocol.arrays import Floats

_SHORT_GAP = 16  # rows: fewer are quicker to read than to skip


def constant(size: int, value: float) -> Weight:
    return Computed(
        f"all {value}", (size,), compute=lambda _, __, count: np.full(count, value, np.float32)
    )


def mapped(source: Weight, label: str, function: Callable[[Floats], Floats]) -> Weight:
    """`function` of each element. `label` stands for it in the name."""
    return Computed(
        f"{source.name} ({label})",
        source.shape,
        compute=lambda read, start, count: function(read(source.rows(start, count))),
    )


def exponential(source: Weight) -> Weight:
    """In doubles, since the last bit of NumPy's float32 routine varies with the CPU."""
    return mapped(source, "exp", lambda values: np.exp(values, dtype=float).astype(np.float32))


def squeezed(source: Weight) -> Weight:
    """`[rows, 1, columns]` as a matrix."""
    return Computed(
        f"{source.name} (squeezed)",
        source.shape[::2],
        compute=lambda read, start, count: read(source.rows(start, count))[:, 0],
    )


def selected_rows(source: Weight, label: str, rows: NDArray[np.intp]) -> Weight:
    """Some of its rows, in any order. `label` stands for them in the name."""

    def compute(read: Callable[[Weight], Floats], start: int, count: int) -> Floats:
        ascending, places = np.unique(rows[start : start + count], return_inverse=True)
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > _SHORT_GAP) + 1)
        values = [
            read(source.rows(int(run[0]), int(run[-1] - run[0]) + 1))[run - run[0]] for run in runs
        ]
        selected: Floats = np.concatenate(values)[places]
        return selected

    return Computed(
        f"{source.name} ({label})",
        (len(rows), *source.shape[1:]),
        role=source.role,
        layer=source.layer,
        compute=compute,
        copied_from=source,
        takes_rows=True,
    )


def alternate_runs(source: Weight, run: int, phase: int) -> Weight:
    """The even (phase 0) or the odd runs of `run` rows."""
    rows = np.arange(source.shape[0]).reshape(-1, 2, run)[:, phase]
    return selected_rows(source, f"half {phase}", rows.ravel())


def columns(source: Weight, start: int, stop: int) -> Weight:
    return Computed(
        f"{source.name} (columns from {start})",
        (source.shape[0], stop - start),
        role=source.role,
        compute=lambda read, first, count: read(source.rows(first, count))[:, start:stop],
        copied_from=source,
    )


def rearranged(
    source: Weight, label: str, width: int, function: Callable[[Floats], Floats]
) -> Weight:
    """A matrix with a row of `width` for each of the source's, which `function` makes of them."""
    return Computed(
        f"{source.name} ({label})",
        (source.shape[0], width),
        role=source.role,
        compute=lambda read, start, count: function(read(source.rows(start, count))).reshape(
            count, width
        ),
    )


def transposed(source: Weight) -> Weight:
    """Of a small matrix: any of its rows takes reading all of the source."""
    return Computed(
        f"{source.name} (transposed)",
        source.shape[::-1],
        role=source.role,
        compute=lambda read, start, count: read(source)[:, start : start + count].T.copy(),
        copied_from=source,
    )
