"""The blocks of one attention group of one cache, on all tiers."""

from collections.abc import Mapping
from typing import Literal

from stoker.protocol.kv_events.events import TOKEN_BYTES, BlocksStored, CacheId
from stoker.router.placement.kv_index.keys import Keying, chain_keys, root_key
from stoker.router.placement.kv_index.shelf import Holders, Shelf

Skipped = Literal["unknown_parent", "unknown_block", "misaligned", "other_block_size"]

# An engine may announce a block's copy on a lower tier, or its child, just after its removal.
_REMEMBERED_REMOVALS = 1024


class Group:
    def __init__(
        self, cache: CacheId, bit: int, first: BlocksStored, holders: Mapping[str, Holders]
    ) -> None:
        self.cache = cache
        self.bit = bit
        self.block_size = first.block_size
        self.keying = Keying(first.block_size, first.is_hash_only)
        self.is_full_attention = first.is_full_attention
        self.num_entries = 0
        self._holders = holders
        self._shelves: dict[str, Shelf] = {}
        self._removed: dict[int, int] = {}
        self._removed_earlier: dict[int, int] = {}

    def store(self, event: BlocksStored, tier: str) -> Skipped | None:
        """Returns why the event cannot be filed, if it cannot."""
        keys: list[int] | Skipped
        if self.keying.is_hash_only:
            keys = event.block_hashes if event.block_size == self.block_size else "other_block_size"
        else:
            keys = self._chained_keys(event) if event.tokens else self._known_keys(event)
        if isinstance(keys, str):
            return keys
        shelf = self._shelves.get(tier)
        if shelf is None:
            shelf = self._shelves[tier] = Shelf(self._holders[tier], self.bit)
        before = len(shelf.key_of_hash)
        shelf.add(event.block_hashes[: len(keys)], keys)
        self.num_entries += len(shelf.key_of_hash) - before
        return None

    def remove(self, block_hashes: list[int], tier: str) -> None:
        if (shelf := self._shelves.get(tier)) is None:
            return
        if len(self._removed) > _REMEMBERED_REMOVALS:
            self._removed_earlier, self._removed = self._removed, {}
        before = len(shelf.key_of_hash)
        shelf.remove(block_hashes, self._removed)
        self.num_entries -= before - len(shelf.key_of_hash)

    def trim(self, count: int) -> None:
        """Forgets up to `count` entries."""
        for shelf in self._shelves.values():
            taken = min(count, len(shelf.key_of_hash))
            shelf.trim(taken)
            count -= taken
            self.num_entries -= taken

    def _chained_keys(self, event: BlocksStored) -> list[int] | Skipped:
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

    def _known_keys(self, event: BlocksStored) -> list[int] | Skipped:
        """Up to the first hash that is unknown, past which a prefix is broken anyway."""
        keys = []
        for block_hash in event.block_hashes:
            if (key := self.key(block_hash)) is None:
                break
            keys.append(key)
        return keys or "unknown_block"

    def key(self, block_hash: int) -> int | None:
        for shelf in self._shelves.values():
            if (key := shelf.key_of_hash.get(block_hash)) is not None:
                return key
        return self._removed.get(block_hash, self._removed_earlier.get(block_hash))


def is_aligned(event: BlocksStored) -> bool:
    """False if blocks were left out of the hashes, since nothing says which."""
    return (
        event.is_hash_only
        or len(event.tokens) == len(event.block_hashes) * event.block_size * TOKEN_BYTES
    )
