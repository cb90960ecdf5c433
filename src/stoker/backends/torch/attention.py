"""What the ways of attending over the paged cache share."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.torch.launches import Planner, RunLaunch, run_offsets


@dataclass(frozen=True)
class LayerCache:
    """The last block of a cache and the last row of a buffer are for padding to write to."""

    keys: Tensor  # [KV heads, blocks + 1, head size, block size], ready to be multiplied by
    values: Tensor  # [KV heads, blocks + 1, block size, head size]
    queries: Tensor  # [most tokens + 1, heads, head size], shared by the layers
    outputs: Tensor  # likewise
    scale: float
    sinks: Tensor | None  # [heads], in float32


class Attention(Planner, Protocol):
    """Serves all the layers that have the same heads and window."""

    def bind(self, layer: LayerCache) -> RunLaunch:
        """Runs a launch: from the layer's `queries` and its cache into its `outputs`."""


def within_window(batch: StepBatch, window: int | None, block_size: int) -> StepBatch:
    """The step as a layer sees it: each sequence begins at the first block that it can reach."""
    if window is None:
        return batch
    gone = np.maximum(batch.past_lens - window + 1, 0) // block_size
    counts = np.diff(batch.block_starts) - gone
    places = np.repeat(batch.block_starts[:-1] + gone, counts) + run_offsets(counts)
    return replace(
        batch,
        positions=batch.positions - np.repeat(gone * block_size, np.diff(batch.token_starts)),
        past_lens=batch.past_lens - gone * block_size,
        block_ids=batch.window_block_ids[places],
        block_starts=np.append(0, counts.cumsum()),
    )
