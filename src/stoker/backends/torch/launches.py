"""How a step's sequences reach the layers that must tell them apart."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.shapes import Bucket

Indices = NDArray[Any]
RunLaunch = Callable[[Hashable, Sequence[Tensor]], None]
_Layer = TypeVar("_Layer", contravariant=True)

LEAST_LOG_DECAY = -30.0  # anything less is lost in rounding, and slow once it is subnormal


class IndexWeights(NamedTuple):
    """An `Indexer`'s, in float32."""

    norm: Tensor
    eps: float
    frequencies: Tensor
    gain: float
    group: int
    top: int


class LayerIndex(NamedTuple):
    keys: Tensor  # [blocks + 1, block size, size], as they were projected
    queries: Tensor  # [most tokens + 1, heads, size], shared by the layers
    weights: IndexWeights


@dataclass(frozen=True)
class LayerCache:
    """The last block of a cache and the last row of a buffer are for padding to write to."""

    keys: Tensor  # [KV heads, blocks + 1, head size, block size], ready to be multiplied by
    values: Tensor  # [KV heads, blocks + 1, block size, head size]
    queries: Tensor  # [most tokens + 1, heads, head size], shared by the layers
    outputs: Tensor  # likewise
    scale: float
    sinks: Tensor | None  # [heads], in float32
    index: LayerIndex | None = None


class LayerState(NamedTuple):
    """The last state and the last row of a buffer are for padding to write to."""

    matrices: Tensor  # [states + 1, value heads, key size, value size], in float32
    histories: Tensor  # [states + 1, taps - 1, channels]: the convolution's inputs, in float32
    inputs: Tensor  # [most tokens + 1, channels], shared by the layers
    decays: Tensor | None  # [most tokens + 1, value heads], likewise; None for a convolution alone
    strengths: Tensor | None  # the same shape; None for a selective scan too
    outputs: Tensor  # [most tokens + 1, value heads * value size]
    convolution: Tensor  # [taps, channels]; it and the rest are in float32
    convolution_bias: Tensor | None
    decay_rate: Tensor | None
    decay_bias: Tensor | None
    skip: Tensor | None


class Launch(NamedTuple):
    """One call in every layer of one shape. The shapes of its arrays follow from `key`."""

    key: Hashable
    arrays: list[Indices]
    padding_blocks: int = 0


class Planner(Protocol[_Layer]):
    """Serves all the recurrent layers, or all attention layers with the same heads and window."""

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        """With `only`, the batch is empty, and that bucket is filled with padding."""

    def bind(self, layer: _Layer) -> RunLaunch:
        """Runs a launch: from the layer's buffers into its `outputs`, advancing any states."""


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
