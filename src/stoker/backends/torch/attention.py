"""What the ways of attending over the paged cache share."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.backends.torch.launches import Planner, RunLaunch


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
