"""Tiers of memory: their weights, the blocks on each, and the prefix match across them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, repeat

from stoker.protocol.errors import StokerError

OTHER_TIER = "other"  # every tier that has no weight of its own
DEFAULT_TIER_WEIGHTS = {"gpu": 1.0, "cpu": 0.8, "disk": 0.5, OTHER_TIER: 0.3}

_SYNONYMS = {"cpu_pinned": "cpu", "storage": "disk"}

# For one tier of the whole fleet: block key -> a mask with one bit for each holder.
Holders = dict[int, int]


class Tiers:
    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        """`weights` add to the defaults, or replace them."""
        given = {}
        for name, weight in (weights or {}).items():
            if not isinstance(weight, int | float) or not 0 <= weight <= 1:
                raise StokerError(f"the weight of tier {name} must be from 0 to 1, not {weight!r}")
            given[name.lower()] = float(weight)
        best_first = sorted((DEFAULT_TIER_WEIGHTS | given).items(), key=lambda item: -item[1])
        self.weights = dict(best_first)

    def name(self, announced: str) -> str:
        """The key in `weights` for a tier as an event names it."""
        return announced if announced in self.weights else _SYNONYMS.get(announced, OTHER_TIER)


class TierIndex:
    """One cache group's blocks on one tier. Keeps its bit in `holders` set for just their keys."""

    __slots__ = ("_aliases", "_bit", "_holders", "_repeats", "key_of_hash")

    def __init__(self, holders: Holders, bit: int) -> None:
        self._holders = holders
        self._bit = bit
        self.key_of_hash: dict[int, int] = {}  # oldest first
        # Both are rare, so they are counted apart, beyond the first.
        self._repeats: dict[int, int] = {}  # by hash: copies, each of which gets its own removal
        self._aliases: dict[int, int] = {}  # by key: hashes that the engine tells apart

    def add(self, block_hashes: Iterable[int], keys: Iterable[int]) -> None:
        key_of_hash, holders, bit = self.key_of_hash, self._holders, self._bit
        for block_hash, key in zip(block_hashes, keys, strict=True):
            if block_hash in key_of_hash:
                self._repeats[block_hash] = self._repeats.get(block_hash, 0) + 1
                continue
            key_of_hash[block_hash] = key
            mask = holders.get(key)
            if mask is None:
                holders[key] = bit  # one shared object: most blocks have a single holder
            elif mask & bit:
                self._aliases[key] = self._aliases.get(key, 0) + 1
            else:
                holders[key] = mask | bit

    def remove(self, block_hashes: Iterable[int], removed: dict[int, int]) -> None:
        """Records in `removed` the key of each hash whose last copy went."""
        for block_hash in block_hashes:
            if block_hash in self._repeats:
                _count_down(self._repeats, block_hash)
            elif (key := self.key_of_hash.pop(block_hash, None)) is not None:
                removed[block_hash] = key
                self._release(key)

    def trim(self, count: int) -> None:
        """Forgets the newest `count` blocks, since a prefix is stored before what continues it."""
        for _ in range(min(count, len(self.key_of_hash))):
            block_hash, key = self.key_of_hash.popitem()
            self._repeats.pop(block_hash, None)
            self._release(key)

    def _release(self, key: int) -> None:
        if key in self._aliases:
            _count_down(self._aliases, key)
        elif (mask := self._holders[key]) == self._bit:
            del self._holders[key]
        else:
            self._holders[key] = mask ^ self._bit


def _count_down(counts: dict[int, int], item: int) -> None:
    counts[item] -= 1
    if not counts[item]:
        del counts[item]


def longest_prefixes(
    keys: Sequence[int], among: int, tiers: Sequence[tuple[float, Holders]]
) -> Iterator[tuple[int, int, float]]:
    """Matches a prompt's block keys against all the cache groups in the mask `among` at once.

    For each that holds the first key, yields its bit, the blocks in its unbroken prefix, and the
    sum over them of the best tier's weight. `tiers` come best first. Python runs only where the
    holders change, and then only for the bits that changed.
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
