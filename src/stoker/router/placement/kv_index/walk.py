"""Follows a prompt's blocks through all holders at once."""

from collections.abc import Iterator, Sequence
from itertools import groupby, repeat

from stoker.router.placement.kv_index.shelf import Holders


def walk(
    keys: Sequence[int], among: int, tiers: Sequence[tuple[float, Holders]]
) -> Iterator[tuple[int, int, float]]:
    """For each bit of `among` that holds the first key: the bit, the length of its unbroken
    prefix, and the sum over that prefix of the best tier's weight. `tiers` are the best first.

    Python runs only where the holders change, and then only for the bits that changed.
    """
    top_weight = tiers[0][0]
    columns = [map(holders.get, keys, repeat(0)) for _, holders in tiers]
    alive = among
    position = 0
    best_on = [0] * len(tiers)  # the bits whose best copy of the previous block was on each tier
    loss: dict[int, float] = {}  # by bit: what its blocks lack of the top weight

    def advance(masks: Sequence[int]) -> int:
        """Returns the bits that hold no copy of the block at `position`."""
        lacking = alive & ~masks[0]
        for tier in range(1, len(tiers)):
            here = lacking & masks[tier]
            lacking ^= here
            # A stretch on this tier costs its end minus its start.
            cost = (top_weight - tiers[tier][0]) * position
            for bit in _bits(here ^ best_on[tier]):
                loss[bit] = loss.get(bit, 0) + (-cost if bit & here else cost)
            best_on[tier] = here
        return lacking

    runs = ((masks, len(list(run))) for masks, run in groupby(zip(*columns, strict=True)))
    while alive:
        masks, length = next(runs, ((0,) * len(tiers), 0))
        ended = advance(masks)
        for bit in _bits(ended if position else 0):
            yield bit, position, top_weight * position - loss.get(bit, 0)
        alive ^= ended
        position += length


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest
