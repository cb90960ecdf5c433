"""What a target could pull from the others, and what that costs beside computing it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stoker.router.placement.target import Target

# Until both speeds are measured, moving a token is taken to cost this much of computing it.
_PRIOR_MOVE_COST = 0.05
_PRIOR_SETUP_TOKENS = 8
_SETUP_SECONDS = 0.01  # the round trips before the first block comes


class Holder(NamedTuple):
    """The most that targets of one KV identity have of a prompt."""

    target: Target
    num_tokens: int  # that it has now
    num_expected: int  # that any will have, once its queue has run


class Move(NamedTuple):
    sources: tuple[Target, ...] = ()
    num_pulled: int = 0  # tokens, beyond those that the target has now
    num_tokens: int = 0  # those of them that no earlier request is about to bring there
    cost: float = 0  # of `num_tokens`, in tokens of prefill on the target
    num_too_soon: int = 0  # tokens that it would compute, though it could pull them a little later


NO_MOVE = Move()


def best_holders(
    held: Mapping[Target, Sequence[int]], matched: Mapping[Target, Sequence[int]]
) -> dict[tuple[str, int], Holder]:
    """By KV identity and a prompt's index. The arguments have each target's tokens of each prompt.

    Of several that hold as much, the least busy is asked.
    """
    best: dict[tuple[str, int], Holder] = {}
    for target, counts in held.items():
        for index, (count, expected) in enumerate(zip(counts, matched[target], strict=True)):
            if not (expected and target.transfer):
                continue
            key = target.transfer.identity, index
            other = best.setdefault(key, Holder(target, count, expected))
            rank = other.num_tokens, -other.target.load.num_requests
            if (count, -target.load.num_requests) > rank:
                best[key] = Holder(target, count, max(expected, other.num_expected))
            elif expected > other.num_expected:
                best[key] = other._replace(num_expected=expected)
    return best


def plan_move(
    target: Target,
    held: Sequence[int],
    matched: Sequence[int],
    holders: Mapping[tuple[str, int], Holder],
    prefill_seconds: float | None,
) -> Move:
    """`held` and `matched` are for each prompt. `prefill_seconds` is for a token, if known."""
    if (own := target.transfer) is None:
        return NO_MOVE
    sources: dict[Target, None] = {}
    num_pulled = num_tokens = num_too_soon = 0
    for index, count in enumerate(held):
        holder = holders.get((own.identity, index))
        if holder is None or holder.target.url in own.avoided:
            continue
        num_too_soon += holder.num_expected - max(holder.num_tokens, matched[index])
        if holder.num_tokens > count:
            sources[holder.target] = None
            num_pulled += holder.num_tokens - count
            num_tokens += max(holder.num_tokens - matched[index], 0)
    if not (sources or num_too_soon):
        return NO_MOVE
    setup, each = float(_PRIOR_SETUP_TOKENS), _PRIOR_MOVE_COST
    if prefill_seconds:
        setup = _SETUP_SECONDS / prefill_seconds
        each = each if own.seconds_per_token is None else own.seconds_per_token / prefill_seconds
    if setup >= (1 - each) * (num_pulled + num_too_soon):
        return NO_MOVE
    if setup >= (1 - each) * num_pulled:
        return Move(num_too_soon=num_too_soon)
    cost = setup + each * num_tokens if num_tokens else 0
    return Move(tuple(sources), num_pulled, num_tokens, cost, num_too_soon)
