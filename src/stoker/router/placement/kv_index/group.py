"""The blocks of one cache group of one worker's cache, on all tiers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from stoker.protocol.kv_events.events import TOKEN_BYTES, BlocksStored, CacheId
from stoker.router.placement.kv_index.keys import KeyScheme, chain_keys, root_key
from stoker.router.placement.kv_index.tiers import Holders, TierIndex

SkipReason = Literal["unknown_parent", "unknown_block", "misaligned", "other_block_size"]

# An engine may announce a block's copy on a lower tier, or its child, just after its removal.
_REMEMBERED_REMOVALS = 1024


class CacheGroupIndex:
    def __init__(
        self, cache: CacheId, bit: int, first: BlocksStored, holders: Mapping[str, Holders]
    ) -> None:
        self.cache = cache
        self.bit = bit
        self.block_size = first.block_size
        self.key_scheme = KeyScheme(first.block_size, first.is_hash_only)
        self.is_full_attention = first.is_full_attention
        self.num_entries = 0
        self._holders = holders
        self._tiers: dict[str, TierIndex] = {}
        self._removed: dict[int, int] = {}
        self._removed_earlier: dict[int, int] = {}

    def store(self, event: BlocksStored, tier: str) -> SkipReason | None:
        """Returns why the event cannot be filed, if it cannot."""
        keys: list[int] | SkipReason
        if self.key_scheme.is_hash_only:
            keys = event.block_hashes if event.block_size == self.block_size else "other_block_size"
        else:
            keys = self._chained_keys(event) if event.tokens else self._known_keys(event)
        if isinstance(keys, str):
            return keys
        tier_index = self._tiers.get(tier)
        if tier_index is None:
            tier_index = self._tiers[tier] = TierIndex(self._holders[tier], self.bit)
        before = len(tier_index.key_of_hash)
        tier_index.add(event.block_hashes[: len(keys)], keys)
        self.num_entries += len(tier_index.key_of_hash) - before
        return None

    def remove(self, block_hashes: list[int], tier: str) -> None:
        if (tier_index := self._tiers.get(tier)) is None:
            return
        if len(self._removed) > _REMEMBERED_REMOVALS:
            self._removed_earlier, self._removed = self._removed, {}
        before = len(tier_index.key_of_hash)
        tier_index.remove(block_hashes, self._removed)
        self.num_entries -= before - len(tier_index.key_of_hash)

    def trim(self, count: int) -> None:
        """Forgets up to `count` entries."""
        for tier_index in self._tiers.values():
            taken = min(count, len(tier_index.key_of_hash))
            tier_index.trim(taken)
            count -= taken
            self.num_entries -= taken

    def _chained_keys(self, event: BlocksStored) -> list[int] | SkipReason:
        if event.block_size != self.block_size:
            return "other_block_size"
        if not is_aligned(event):
            return "misaligned"
        if event.parent_hash is None:
            parent = root_key(event.lora_name, event.cache_salt)
        elif (known := self.key(event.parent_hash)) is not None:
            parent = known
        else:
            # Filed under the root, the middle of a prompt would pass for the start of one.
            return "unknown_parent"
        return chain_keys(parent, event.tokens, event.block_size, event.extras)

    def _known_keys(self, event: BlocksStored) -> list[int] | SkipReason:
        """The keys of blocks seen before. An unknown hash ends them, as it breaks the prefix."""
        keys = []
        for block_hash in event.block_hashes:
            if (key := self.key(block_hash)) is None:
                break
            keys.append(key)
        return keys or "unknown_block"

    def key(self, block_hash: int) -> int | None:
        for tier_index in self._tiers.values():
            if (key := tier_index.key_of_hash.get(block_hash)) is not None:
                return key
        return self._removed.get(block_hash, self._removed_earlier.get(block_hash))


class ResumeBlocks:
    """Where a cache group with a sliding window or recurrent state can resume a prefix.

    A prefix is usable only if its last `span` blocks are here, on any tier.
    """

    def __init__(self, span: int) -> None:
        self._span = span
        self._keys: dict[tuple[str, int], int] = {}  # by tier and hash, oldest first
        self._copies: Counter[int] = Counter()  # by key

    def add(self, tier: str, block_hash: int, key: int, max_blocks: int) -> None:
        """Forgets the oldest block if there are then more than `max_blocks`."""
        self.remove(tier, [block_hash])
        self._keys[tier, block_hash] = key
        self._copies[key] += 1
        if len(self._keys) > max_blocks:
            oldest_tier, oldest = next(iter(self._keys))
            self.remove(oldest_tier, [oldest])

    def remove(self, tier: str, block_hashes: Iterable[int]) -> None:
        for block_hash in block_hashes:
            if (key := self._keys.pop((tier, block_hash), None)) is not None:
                self._copies[key] -= 1
                if not self._copies[key]:
                    del self._copies[key]

    def usable(self, keys: Sequence[int], length: int) -> int:
        """The blocks in the longest usable prefix of `keys[:length]`."""
        for index in reversed(range(length)):
            if index < length - self._span:
                break
            if keys[index] not in self._copies:
                length = index
        return length


def is_aligned(event: BlocksStored) -> bool:
    """Whether each block of tokens has a hash. If some lack one, nothing says which."""
    return (
        event.is_hash_only
        or len(event.tokens) == len(event.block_hashes) * event.block_size * TOKEN_BYTES
    )
