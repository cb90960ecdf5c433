"""What a target could pull from the others, and what that costs beside computing it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stoker.router.placement.target import Target

# Until both speeds are measured, moving a token is taken to cost this much of computing it.
_PRIOR_MOVE_COST = 0.05
_PRIOR_SETUP_TOKENS = 8
_SETUP_SECONDS = 0.01  # the round trips before the first block comes


class Holder(NamedTuple):
    target: Target
    num_tokens: int


class Move(NamedTuple):
    sources: tuple[Target, ...] = ()
    num_pulled: int = 0  # tokens, beyond those that the target has now
    num_tokens: int = 0  # those of them that no earlier request is about to bring there
    cost: float = 0  # of `num_tokens`, in tokens of prefill on the target


def best_holders(held: Mapping[Target, Sequence[int]]) -> dict[tuple[str, int], Holder]:
    """By KV identity and a prompt's index. `held` has each target's cached tokens of each prompt.

    Of several that hold as much, the least busy is asked.
    """
    best: dict[tuple[str, int], Holder] = {}
    for target in sorted(held, key=lambda each: -each.load.num_requests):
        for index, num_tokens in enumerate(held[target] if target.transfer else ()):
            key = target.transfer.identity if target.transfer else "", index
            if num_tokens and (key not in best or num_tokens >= best[key].num_tokens):
                best[key] = Holder(target, num_tokens)
    return best


def plan_move(
    target: Target,
    held: Sequence[int],
    matched: Sequence[int],
    holders: Mapping[tuple[str, int], Holder],
    prefill_seconds: float | None,
) -> Move:
    """`held` and `matched` are for each prompt. `prefill_seconds` is for a token, if known."""
    if (own := target.transfer) is None or not holders:
        return Move()
    sources: dict[Target, None] = {}
    num_pulled = num_tokens = 0
    for index, count in enumerate(held):
        if (holder := holders.get((own.identity, index))) and holder.num_tokens > count:
            sources[holder.target] = None
            num_pulled += holder.num_tokens - count
            num_tokens += max(holder.num_tokens - matched[index], 0)
    setup, each = float(_PRIOR_SETUP_TOKENS), _PRIOR_MOVE_COST
    if prefill_seconds:
        setup = _SETUP_SECONDS / prefill_seconds
        each = each if own.seconds_per_token is None else own.seconds_per_token / prefill_seconds
    if setup + each * num_pulled >= num_pulled:
        return Move()
    return Move(tuple(sources), num_pulled, num_tokens, num_tokens and setup + each * num_tokens)
