"""Weights that are worked out from stored ones, so that back ends need no op for the difference."""

from collections.abc import Callable

import numpy as np

from stoker.checkpoint.weights import Computed, Weight
from stoker.protocol.arrays import Floats


def ones(size: int) -> Weight:
    return Computed("ones", (size,), compute=lambda _, __, count: np.ones(count, np.float32))


def mapped(source: Weight, label: str, function: Callable[[Floats], Floats]) -> Weight:
    """`function` of each element. `label` stands for it in the name."""
    return Computed(
        f"{source.name} ({label})",
        source.shape,
        compute=lambda read, start, count: function(read(source.rows(start, count))),
    )


def squeezed(source: Weight) -> Weight:
    """`[rows, 1, columns]` as a matrix."""
    return Computed(
        f"{source.name} (squeezed)",
        source.shape[::2],
        compute=lambda read, start, count: read(source.rows(start, count))[:, 0],
    )


def alternate_runs(source: Weight, run: int, phase: int) -> Weight:
    """The even (phase 0) or the odd runs of `run` rows."""

    def compute(read: Callable[[Weight], Floats], start: int, count: int) -> Floats:
        own = np.arange(start, start + count)
        rows = own + (own // run + phase) * run
        covering = read(source.rows(int(rows[0]), int(rows[-1] - rows[0]) + 1))
        values: Floats = covering[rows - rows[0]]
        return values

    shape = (source.shape[0] // 2, *source.shape[1:])
    name, role, layer = f"{source.name} (half {phase})", source.role, source.layer
    return Computed(name, shape, role=role, layer=layer, compute=compute, copied_from=source)


def columns(source: Weight, start: int, stop: int) -> Weight:
    return Computed(
        f"{source.name} (columns from {start})",
        (source.shape[0], stop - start),
        role=source.role,
        compute=lambda read, first, count: read(source.rows(first, count))[:, start:stop],
        copied_from=source,
    )
