"""Where a model with windows or recurrent state can take up a prefix that it has cached."""

from collections import Counter
from collections.abc import Iterable, Sequence


class ResumeBlocks:
    """A prefix is of use only if its last `span` blocks are here, on any tier."""

    def __init__(self, span: int) -> None:
        self._span = span
        self._keys: dict[tuple[str, int], int] = {}  # by tier and hash, oldest first
        self._copies: Counter[int] = Counter()  # by key

    def add(self, tier: str, block_hash: int, key: int, most: int) -> None:
        """The oldest is forgotten, if there are then more than `most`."""
        self.remove(tier, [block_hash])
        self._keys[tier, block_hash] = key
        self._copies[key] += 1
        if len(self._keys) > most:
            oldest_tier, oldest = next(iter(self._keys))
            self.remove(oldest_tier, [oldest])

    def remove(self, tier: str, block_hashes: Iterable[int]) -> None:
        for block_hash in block_hashes:
            if (key := self._keys.pop((tier, block_hash), None)) is not None:
                self._copies[key] -= 1
                if not self._copies[key]:
                    del self._copies[key]

    def usable(self, keys: Sequence[int], length: int) -> int:
        """The longest prefix of use, of at most `length` blocks."""
        for index in reversed(range(length)):
            if index < length - self._span:
                break
            if keys[index] not in self._copies:
                length = index
        return length
