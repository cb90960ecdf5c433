"""Drawing one token from a row of logits: the definition that faster versions are held to.

Each candidate runs in a race with a time drawn from an exponential distribution, divided by its
probability, and the first to finish wins. Its time depends only on the key and its token id. So
a small change in the logits changes the winner only in a near tie, and nothing depends on what
else was sampled before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.protocol.arrays import Floats

NO_TOKEN = -1  # the row held NaN or +inf, or nothing but -inf

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class SamplingInput(NamedTuple):
    row: int
    temperature: float  # 0: the likeliest token
    top_k: int  # 0: no limit
    top_p: float
    min_p: float
    key: int  # 64 bits


def sample_tokens(logits: Floats, inputs: Sequence[SamplingInput]) -> list[int]:
    """Filters by min-p, top-k and then top-p; tokens tied with the last one kept stay too."""
    return [_sample(logits[each.row], each) for each in inputs]


def _sample(logits: Floats, given: SamplingInput) -> int:
    best = int(logits.argmax())
    top = logits[best]
    if not np.isfinite(top):
        return NO_TOKEN
    if given.temperature == 0:
        return best
    # Below e^-30 of the likeliest, no token can win: race times span less than that.
    floor = top + given.temperature * (np.log(given.min_p) if given.min_p > 1e-13 else -30)
    if 0 < given.top_k < len(logits):
        floor = max(floor, np.partition(logits, -given.top_k)[-given.top_k])
    tokens = np.flatnonzero(logits >= np.float32(floor))
    weights = np.exp((logits[tokens] - top) / np.float32(given.temperature))
    if given.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum(dtype=np.float64)
        kept = weights >= descending[mass.searchsorted(given.top_p * mass[-1])]
        tokens, weights = tokens[kept], weights[kept]
    return int(tokens[(_race_times(given.key, tokens) / weights).argmin()])


def _race_times(key: int, tokens: np.typing.NDArray[np.intp]) -> np.typing.NDArray[np.float64]:
    bits = tokens.astype(np.uint64) * _GOLDEN + np.uint64(key)
    # SplitMix64's finaliser.
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits >> np.uint64(32)) + 0.5) * 2.0**-32
    times: np.typing.NDArray[np.float64] = -np.log1p(-uniform)
    return times
