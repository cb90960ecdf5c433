"""The blocks that memory and a connector store and evict, and the KV events that tell of them."""

from collections.abc import Iterable
from typing import NamedTuple

from stoker.protocol.block_hash import chain_hash, root_hash, short_hash
from stoker.protocol.kv_events.events import (
    MAIN_TIER,
    TOKEN_BYTES,
    BlocksRemoved,
    BlocksStored,
    CacheGroup,
    KVEvent,
    unpack_tokens,
)

_MAX_BLOCKS_PER_EVENT = 256

BlockKey = tuple[CacheGroup, bytes]  # with a block's hash


class BlockContent(NamedTuple):
    """What a cached block holds."""

    block_hash: bytes
    parent_hash: bytes | None  # None for a sequence's first block
    tokens: bytes  # packed; then the keys of any images that begin in it
    cache_salt: str | None
    group: CacheGroup
    adapter_digest: str = ""
    lora_name: str | None = None  # only for events: adapters with equal weights share their blocks

    @property
    def key(self) -> BlockKey:
        return self.group, self.block_hash

    @property
    def is_sound(self) -> bool:
        """Whether its hash is that of its tokens."""
        if len(self.tokens) % TOKEN_BYTES:
            return False
        parent = self.parent_hash or root_hash(self.cache_salt, self.adapter_digest)
        return self.block_hash == chain_hash(parent, unpack_tokens(self.tokens))


class BlockChange(NamedTuple):
    content: BlockContent
    is_stored: bool  # else evicted
    tier: str = MAIN_TIER


class ChangeLog:
    """Keeps nothing until it is first read."""

    def __init__(self) -> None:
        self._changes: list[BlockChange] | None = None

    def record(self, change: BlockChange) -> None:
        if self._changes is not None:
            self._changes.append(change)

    def take(self) -> list[BlockChange]:
        changes, self._changes = self._changes, []
        return changes or []


def as_events(
    changes: Iterable[BlockChange], block_size: int, window_span: int = 0
) -> list[KVEvent]:
    """Joins neighbours into one event where it can."""
    events: list[BlocksStored | BlocksRemoved] = []
    for content, is_stored, tier in changes:
        group = int(content.group)
        last = (
            events[-1] if events and (events[-1].tier, events[-1].group) == (tier, group) else None
        )
        block_hash = short_hash(content.block_hash)
        if not is_stored:
            if not isinstance(last, BlocksRemoved):
                events.append(last := BlocksRemoved([], tier, group))
            last.block_hashes.append(block_hash)
            continue
        if content.group is not CacheGroup.FULL:
            if not isinstance(last, BlocksStored):
                span = window_span if content.group is CacheGroup.WINDOW else 1
                last = BlocksStored([], None, b"", block_size, tier, group, False, resume_span=span)
                events.append(last)
            last.block_hashes.append(block_hash)
            continue
        parent = None if content.parent_hash is None else short_hash(content.parent_hash)
        if (
            not isinstance(last, BlocksStored)
            or last.block_hashes[-1] != parent
            or len(last.block_hashes) >= _MAX_BLOCKS_PER_EVENT
        ):
            last = BlocksStored([], parent, b"", block_size, tier, cache_salt=content.cache_salt)
            # A block that was found on disk has no name, and must not pass for the base model's.
            last.lora_name = content.lora_name or content.adapter_digest or None
            events.append(last)
        size = block_size * TOKEN_BYTES
        if len(content.tokens) > size and last.extras is None:
            last.extras = [b""] * len(last.block_hashes)
        if last.extras is not None:
            last.extras.append(content.tokens[size:])
        last.block_hashes.append(block_hash)
        last.tokens += content.tokens[:size]
    return list(events)
