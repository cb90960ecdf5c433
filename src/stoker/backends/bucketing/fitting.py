"""Chooses the sizes that pad recorded lengths least."""

from collections.abc import Iterable, Sequence

import numpy as np

_MAX_CANDIDATES = 2048  # the search takes their square; more lengths are thinned by rank


def chunk_lengths(lengths: Iterable[int], budget: int) -> list[int]:
    """What a scheduler makes of prompts that come one at a time."""
    chunks = []
    for length in lengths:
        chunks += [budget] * (length // budget) + [length % budget]
    return [chunk for chunk in chunks if chunk]


def padding(sizes: Sequence[int], lengths: Sequence[int]) -> int:
    """`sizes` ascend, and the last holds every length."""
    return int(np.asarray(sizes)[np.searchsorted(sizes, lengths)].sum()) - sum(lengths)


def fit_sizes(lengths: Sequence[int], count: int, largest: int) -> list[int]:
    """At most `count`, ending with `largest`, by dynamic programming."""
    ordered = np.sort(lengths)
    candidates = np.unique(np.append(ordered, largest))
    if len(candidates) > _MAX_CANDIDATES:
        candidates = candidates[np.linspace(0, len(candidates) - 1, _MAX_CANDIDATES).astype(int)]
    covered = np.searchsorted(ordered, candidates, side="right")
    # [i, j]: the padded total of the lengths above candidate i, up to candidate j.
    span = (covered[None, :] - covered[:, None]) * candidates[None, :].astype(np.float64)
    span[np.tril_indices(len(candidates), -1)] = np.inf
    best = covered * candidates.astype(np.float64)  # with each candidate as the last size
    choices = []
    for _ in range(min(count, len(candidates)) - 1):
        totals = best[:, None] + span
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    chosen = [len(candidates) - 1]
    for earlier in reversed(choices):
        chosen.append(earlier[chosen[-1]])
    return sorted({int(candidates[index]) for index in chosen})
