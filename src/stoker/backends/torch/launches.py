"""How a step's sequences reach the layers that must tell them apart."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.shapes import Bucket

Indices = NDArray[Any]
RunLaunch = Callable[[Hashable, Sequence[Tensor]], None]


class Launch(NamedTuple):
    """One call in every layer of one shape. The shapes of its arrays follow from `key`."""

    key: Hashable
    arrays: list[Indices]
    padding_blocks: int = 0


class Planner(Protocol):
    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        """With `only`, the batch is empty, and that bucket is filled with padding."""


def padded(values: Indices, length: int, filler: int) -> Indices:
    result = np.full(length, filler, np.int64)
    result[: len(values)] = values
    return result


def run_offsets(counts: Indices) -> Indices:
    """0 to count - 1, for each count in turn."""
    offsets: Indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return offsets


def padded_runs(starts: Indices, sequences: Indices, height: int, width: int) -> Indices:
    """A row for each sequence, with the indices from its start to the next, and then -1."""
    firsts, ends = (padded(starts[each], height, 0)[:, None] for each in (sequences, sequences + 1))
    indices = firsts + np.arange(width)
    return np.where(indices < ends, indices, -1)
