"""The prefix cache: where a sequence can start, given the blocks in memory and in a KV connector.

It can start after `n` blocks if all `n` full-attention blocks are cached, the window blocks that
its next token sees, and the recurrent state after exactly `n` blocks.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from stoker.backends.base import BlockStorage
from stoker.engine.kv_cache.block_pool import BlockPool
from stoker.engine.kv_cache.changes import BlockContent
from stoker.engine.kv_cache.connectors.base import KVConnector, KVSource
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup

_NO_BYTES = np.empty(0, np.uint8)  # where all layers have windows, a full block is only a name


def read_block(storage: BlockStorage | None, group: CacheGroup, block: int) -> Bytes:
    if storage is None or not storage.block_bytes[group]:
        return _NO_BYTES
    return storage.read_block(group, block)


class CacheHit(NamedTuple):
    length: int  # in blocks
    # For each group, the last blocks up to `length` that a start there needs. None is a block that
    # only a connector has.
    blocks: dict[CacheGroup, list[int | None]]
    num_matched: int  # full-attention blocks that are cached, which may be more than `length`
    first_miss: bytes | None  # the hash of the block after those


class PrefixCache:
    def __init__(
        self,
        limits: SchedulerLimits,
        pools: Mapping[CacheGroup, BlockPool],
        storage: BlockStorage | None,
        connector: KVConnector | None,
    ) -> None:
        self._limits = limits
        self._pools = pools
        self._storage = storage
        self._connector = connector

    def find(self, sequence: Sequence, sources: Collection[KVSource] = ()) -> CacheHit:
        """The longest prefix that it can start after, with the blocks in memory and `sources`."""
        size = self._limits.block_size

        def lacks(group: CacheGroup, index: int) -> bool:
            block_hash = sequence.block_hash(index, size)
            is_in_memory = self._pools[group].find(block_hash) is not None
            return not (is_in_memory or any(each.has(group, block_hash) for each in sources))

        most = sequence.first_wanted // size if self._limits.enable_prefix_caching else 0
        length = num_matched = next((at for at in range(most) if lacks(CacheGroup.FULL, at)), most)
        while length:
            gaps = (
                index
                for group in self._pools.keys() - {CacheGroup.FULL}
                for index in reversed(self._needed(group, length))
                if lacks(group, index)
            )
            if (gap := next(gaps, None)) is None:
                break
            length = gap  # every longer start needs that block too
        blocks = {
            group: [pool.find(sequence.block_hash(at, size)) for at in self._needed(group, length)]
            for group, pool in self._pools.items()
        }
        first_miss = sequence.block_hash(num_matched, size) if num_matched < most else None
        return CacheHit(length, blocks, num_matched, first_miss)

    def save_prefix(self, sequence: Sequence, length: int) -> None:
        """Has the connector keep, or keep for longer, all that a start after `length` needs."""
        if self._connector is None or not length:
            return
        for group in self._pools:
            self.save_blocks(sequence, group, needed := self._needed(group, length))
            for index in needed[-1:] if group is CacheGroup.FULL else needed:
                self._connector.touch(group, sequence.block_hash(index, self._limits.block_size))

    def save_blocks(self, sequence: Sequence, group: CacheGroup, indices: Iterable[int]) -> None:
        """Offers the connector those of a sequence's blocks that are only in memory."""
        if (connector := self._connector) is None:
            return
        size, pool = self._limits.block_size, self._pools[group]
        runs: list[list[BlockContent]] = []
        previous = None
        for index in indices:
            block_hash = sequence.block_hash(index, size)
            if pool.find(block_hash) is not None and not connector.has(group, block_hash):
                if group is not CacheGroup.FULL or previous != index - 1:
                    runs.append([])
                runs[-1].append(sequence.block_content(index, size, group))
                previous = index
        for run in runs:
            connector.save(run, self._read)

    def _read(self, content: BlockContent) -> Bytes:
        return read_block(
            self._storage, content.group, self._pools[content.group][content.block_hash]
        )

    def _needed(self, group: CacheGroup, length: int) -> range:
        """The indices of that group's blocks that a start after `length` blocks needs."""
        span = (length, self._limits.window_span, 1)[group]
        return range(max(length - span, 0), length)
