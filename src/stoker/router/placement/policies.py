"""The routing policies. Each gives every candidate a cost, and the lowest wins."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stoker.config.engine import PolicyName
from stoker.router.placement.approximate_prefix_cache import UNKNOWN_CACHE_TOKENS
from stoker.router.placement.target import Target

# Generating a token takes about as long as prefilling two, and most answers are short.
_DECODE_COST = 2
_TYPICAL_OUTPUT_TOKENS = 128
# A token computed again delays this request, but also those that queue behind it, and it evicts
# another that would have been a hit.
_MISS_WEIGHT = 8.0
# What a prompt token costs on a cache that has just turned over, against one with room to spare.
# It exceeds the miss weight so that even a perfect match gives way to an empty cache in the end;
# otherwise a shared system prompt would draw all chats of a quiet fleet to one worker.
_CROWDING_WEIGHT = 1.5 * _MISS_WEIGHT
_PRIOR_TOKENS = 2000  # a worker counts as of average speed until it has been timed on this many


class Candidate(NamedTuple):
    target: Target
    num_tokens: int  # in the prompts
    matched: int
    uncached: float  # what is left to compute, counting the cost of loading from lower tiers


class PolicyContext(NamedTuple):
    now: float
    num_sharers: int  # requests in flight whose best match was the same prefix as this one's


Policy = Callable[[Sequence[Candidate], PolicyContext], list[float]]


def decode_work(num_sequences: float, max_tokens: int | None = None) -> int:
    tokens = _TYPICAL_OUTPUT_TOKENS if max_tokens is None else max_tokens
    return round(num_sequences * min(tokens, _TYPICAL_OUTPUT_TOKENS) * _DECODE_COST)


def cache_sizes(candidates: Sequence[Candidate]) -> list[int]:
    """In tokens. A worker that caches nothing counts as the smallest, so that it gets its share.

    With no cache to crowd it would draw every new prompt, and keep none for the next turn.
    """
    reported = (candidate.target.cache_tokens for candidate in candidates)
    sizes = [UNKNOWN_CACHE_TOKENS if size is None else size for size in reported]
    smallest = min(filter(None, sizes), default=UNKNOWN_CACHE_TOKENS)
    return [size or smallest for size in sizes]


def cache_aware(candidates: Sequence[Candidate], context: PolicyContext) -> list[float]:
    """The expected wait, in tokens of prefill at the fleet's mean speed."""
    now = context.now
    # A second copy of a prefix that many are using is no waste, so a hot one spills over sooner.
    miss_weight = 1 + (_MISS_WEIGHT - 1) / (1 + context.num_sharers)
    timed_tokens = timed_seconds = 0.0
    for candidate in candidates:
        load = candidate.target.load
        load.decay(now)
        timed_tokens += load.timed_tokens
        timed_seconds += load.timed_seconds
    mean = timed_seconds / timed_tokens if timed_tokens >= 1 and timed_seconds else None

    costs = []
    for (target, num_tokens, _, uncached), size in zip(
        candidates, cache_sizes(candidates), strict=True
    ):
        load = target.load
        slowness = 1.0
        if mean is not None:
            slowness = (load.timed_seconds / mean + _PRIOR_TOKENS) / (
                load.timed_tokens + _PRIOR_TOKENS
            )
        ahead = load.backlog(now, mean and mean * slowness) + load.decode_work
        ahead += decode_work(load.num_other_sequences) if load.num_other_sequences else 0
        crowding = (load.cache_inflow + uncached) / size
        costs.append(
            (miss_weight * uncached + ahead) * slowness + _CROWDING_WEIGHT * num_tokens * crowding
        )
    return costs


def least_loaded(candidates: Sequence[Candidate], context: PolicyContext) -> list[float]:
    loads = (candidate.target.load for candidate in candidates)
    return [load.num_sequences + load.num_other_sequences for load in loads]


def round_robin(candidates: Sequence[Candidate], context: PolicyContext) -> list[float]:
    """All costs tie, and the balancer gives a tie to the target that has waited longest."""
    return [0.0] * len(candidates)


POLICIES: dict[PolicyName, Policy] = {
    "cache-aware": cache_aware,
    "round-robin": round_robin,
    "least-loaded": least_loaded,
}
