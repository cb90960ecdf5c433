"""What the ways of attending over the paged cache share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.bucketing.shapes import Bucket
from stoker.core.backend import StepBatch

Indices = NDArray[Any]


@dataclass(frozen=True)
class LayerCache:
    """The last block of a cache and the last row of a buffer are for padding to write to."""

    keys: Tensor  # [KV heads, blocks + 1, head size, block size], ready to be multiplied by
    values: Tensor  # [KV heads, blocks + 1, block size, head size]
    queries: Tensor  # [most tokens + 1, heads, head size], shared by the layers
    outputs: Tensor  # likewise
    scale: float
    window: int | None


class Launch(NamedTuple):
    """One call in every layer. The shapes of its arrays follow from `key`."""

    key: Hashable
    arrays: list[Indices]
    padding_blocks: int = 0


class Attention(Protocol):
    @property
    def uses_buckets(self) -> bool:
        """Whether its shapes are the prompt and decode buckets, or only the number of tokens."""

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        """With `only`, the batch is empty, and that bucket is filled with padding."""

    def bind(self, layer: LayerCache) -> Callable[[Hashable, Sequence[Tensor]], None]:
        """Runs a launch: from the layer's `queries` and its cache into its `outputs`."""


def padded(values: Indices, length: int, filler: int) -> Indices:
    result = np.full(length, filler, np.int64)
    result[: len(values)] = values
    return result


def run_offsets(counts: Indices) -> Indices:
    """0 to count - 1, for each count in turn."""
    offsets: Indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return offsets
