"""The routing policies. Each gives every candidate a cost, and the lowest wins."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from stoker.config.engine import PolicyName
from stoker.router.placement.approximate_prefix_cache import UNKNOWN_CACHE_TOKENS
from stoker.router.placement.target import Target
from stoker.router.placement.transfers import NO_MOVE, Move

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
# A token that another worker is computing can soon be pulled, so it is worth a longer wait. That
# is scaled by the share of the prompt that the two have in common: a system prompt is not worth it.
_TOO_SOON_WEIGHT = 64.0
_PRIOR_TOKENS = 2000  # a worker counts as of average speed until it has been timed on this many


class Candidate(NamedTuple):
    target: Target
    num_tokens: int  # in the prompts
    matched: int
    uncached: float  # what it lacks, counting the cost of loading from lower tiers
    move: Move = NO_MOVE  # the part of that which it would pull from other workers


class PolicyContext(NamedTuple):
    now: float
    num_sharers: int  # requests in flight whose best match was the same prefix as this one's
    speeds: "PrefillSpeeds"


class PrefillSpeeds:
    """The measured speeds of some targets."""

    def __init__(self, targets: Iterable[Target], now: float) -> None:
        timed_tokens = timed_seconds = 0.0
        for target in targets:
            target.load.decay(now)
            timed_tokens += target.load.timed_tokens
            timed_seconds += target.load.timed_seconds
        self._mean = timed_seconds / timed_tokens if timed_tokens >= 1 and timed_seconds else None

    def slowness(self, target: Target) -> float:
        """Its time for a token, over the mean."""
        if self._mean is None:
            return 1
        load = target.load
        return (load.timed_seconds / self._mean + _PRIOR_TOKENS) / (
            load.timed_tokens + _PRIOR_TOKENS
        )

    def seconds_per_token(self, target: Target) -> float | None:
        return self._mean and self._mean * self.slowness(target)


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
    now, speeds = context.now, context.speeds
    # A second copy of a prefix that many are using is no waste, so a hot one spills over sooner.
    spread = 1 / (1 + context.num_sharers)
    miss_weight = 1 + (_MISS_WEIGHT - 1) * spread
    sizes = cache_sizes(candidates)
    holder, holder_size = max(zip(candidates, sizes, strict=True), key=lambda pair: pair[0].matched)
    holder_crowding = holder.target.load.cache_inflow / holder_size
    # Relief for a cache that is far from full saves no eviction, and is worth no move.
    holder_room = 1 - min(holder_crowding, 1) ** 3
    costs = []
    for (target, num_tokens, matched, uncached, move), size in zip(candidates, sizes, strict=True):
        load = target.load
        ahead = load.backlog(now, speeds.seconds_per_token(target)) + load.decode_work
        ahead += decode_work(load.num_other_sequences) if load.num_other_sequences else 0
        if target.transfer is None:
            costs.append(
                (miss_weight * uncached + ahead) * speeds.slowness(target)
                + _CROWDING_WEIGHT * num_tokens * ((load.cache_inflow + uncached) / size)
            )
            continue
        computed = uncached - move.num_tokens
        wait = (computed + move.cost + ahead) * speeds.slowness(target)
        waste = (miss_weight - 1) * computed
        if move.num_too_soon:
            shared = (matched + move.num_tokens + move.num_too_soon) / num_tokens
            waste += _TOO_SOON_WEIGHT * move.num_too_soon * shared
        # What moves here frees as much on its source, and a copy of a hot prefix is nearly free.
        # The rest of the cached prefix stays where it is, which costs the same for any target.
        staying = matched + move.num_tokens * (1 - spread)
        added = num_tokens - staying
        own_crowding = (load.cache_inflow + added) / size
        crowding = added * own_crowding + staying * holder_crowding
        if own_crowding < holder_crowding:
            crowding += move.num_tokens * spread * (holder_crowding - own_crowding) * holder_room
        costs.append(wait + waste + _CROWDING_WEIGHT * crowding)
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
