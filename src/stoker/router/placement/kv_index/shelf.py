"""The blocks that one cache holds on one tier."""

from collections.abc import Iterable

# For one tier of the whole fleet: block key -> a mask with one bit for each holder.
Holders = dict[int, int]


class Shelf:
    """Keeps its bit in `holders` set for exactly the keys that it has."""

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
        """The newest go first, since a prefix is stored before what continues it."""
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
