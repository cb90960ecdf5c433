"""Finds where a sequence can start, from what is cached in memory and on disk.

It can start after `n` blocks if all `n` full-attention blocks are cached, the window blocks that
its next token sees, and the recurrent state after exactly `n` blocks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from stoker.engine.kv_cache.block_pool import BlockPool
from stoker.engine.kv_cache.changes import Content
from stoker.engine.kv_cache.connectors.disk.tier import DiskTier
from stoker.engine.limits import SchedulerLimits
from stoker.engine.sequence import Sequence
from stoker.protocol.kv_events.events import CacheGroup

_RESTORE_BYTES = 2**25  # in one step, so that running sequences hardly notice


class Hit(NamedTuple):
    blocks: dict[CacheGroup, list[int]]  # all that starting there needs
    num_matched: int  # full-attention blocks that are cached, which may be more
    first_miss: bytes | None  # the hash of the block after those

    @property
    def length(self) -> int:
        """In blocks."""
        return len(self.blocks[CacheGroup.FULL])


class PrefixCache:
    def __init__(
        self, limits: SchedulerLimits, pools: Mapping[CacheGroup, BlockPool], disk: DiskTier | None
    ) -> None:
        self.restored_tokens = 0  # since start
        self._limits = limits
        self._pools = pools
        self._disk = disk

    def find(self, sequence: Sequence) -> Hit:
        """In memory."""
        size = self._limits.block_size
        length, num_matched = self._longest(sequence, self._in_memory)
        blocks: dict[CacheGroup, list[int]] = {kind: [] for kind in self._pools}
        for kind, index in self._needs(length):
            blocks[kind].append(self._pools[kind][sequence.block_hash(index, size)])
        has_miss = num_matched < self._most_blocks(sequence)
        return Hit(
            blocks, num_matched, sequence.block_hash(num_matched, size) if has_miss else None
        )

    def on_disk(self, sequence: Sequence, hit: Hit) -> int:
        """The length of a hit that is longer than this one, given the disk. Else 0."""
        if (disk := self._disk) is None:
            return 0
        length, _ = self._longest(sequence, lambda *key: self._in_memory(*key) or disk.has(*key))
        return length if length > hit.length else 0

    def restore(self, sequence: Sequence, length: int) -> bool:
        """Brings some of that hit into the pools. False if they have no room for the rest."""
        assert self._disk is not None
        size, disk = self._limits.block_size, self._disk
        held: dict[CacheGroup, dict[int, int]] = {kind: {} for kind in self._pools}
        missing = []
        for kind, index in self._needs(length):
            if (block := self._pools[kind].find(sequence.block_hash(index, size))) is None:
                missing.append((kind, index))
            else:
                self._pools[kind].hold([block])
                held[kind][index] = block
        has_room = all(
            sum(each is kind for each, _ in missing) <= pool.num_free
            for kind, pool in self._pools.items()
        )
        loads: list[tuple[int, Content]] = []
        num_bytes = 0
        for kind, index in missing:
            if not has_room or num_bytes >= 2 * _RESTORE_BYTES:
                break
            content = sequence.block_content(index, size, kind)
            if num_bytes >= _RESTORE_BYTES:
                disk.read_ahead(content)
            else:
                (held[kind][index],) = self._pools[kind].allocate(1)
                loads.append((held[kind][index], content))
            num_bytes += disk.block_bytes[kind]
        for block, content in loads[: disk.load(loads)]:
            self._pools[content.kind].publish(block, content)
            self.restored_tokens += size * (content.kind is CacheGroup.FULL)
        for kind, blocks in held.items():
            self._pools[kind].release([blocks[index] for index in sorted(blocks)])
        return has_room

    def save(self, sequence: Sequence, length: int) -> None:
        """Renews on disk all that a start after `length` blocks needs, and adds what is missing."""
        if self._disk is None or not length:
            return
        for kind in self._pools:
            self.write(sequence, kind, needed := self._needed(kind, length))
            for index in needed[-1:] if kind is CacheGroup.FULL else needed:
                self._disk.mark_used(kind, sequence.block_hash(index, self._limits.block_size))

    def write(self, sequence: Sequence, kind: CacheGroup, indices: Iterable[int]) -> None:
        """Adds to the disk those of its blocks that are only in memory."""
        if (disk := self._disk) is None:
            return
        size, pool = self._limits.block_size, self._pools[kind]
        runs: list[list[tuple[int, Content]]] = []
        previous = None
        for index in indices:
            block_hash = sequence.block_hash(index, size)
            if (block := pool.find(block_hash)) is not None and not disk.has(kind, block_hash):
                if kind is not CacheGroup.FULL or previous != index - 1:
                    runs.append([])
                runs[-1].append((block, sequence.block_content(index, size, kind)))
                previous = index
        for run in runs:
            disk.save(run)

    def _in_memory(self, kind: CacheGroup, block_hash: bytes) -> bool:
        return self._pools[kind].find(block_hash) is not None

    def _most_blocks(self, sequence: Sequence) -> int:
        limits = self._limits
        return sequence.first_wanted // limits.block_size if limits.enable_prefix_caching else 0

    def _needed(self, kind: CacheGroup, length: int) -> range:
        span = (length, self._limits.window_span, 1)[kind]
        return range(max(length - span, 0), length)

    def _needs(self, length: int) -> Iterator[tuple[CacheGroup, int]]:
        return ((kind, index) for kind in self._pools for index in self._needed(kind, length))

    def _longest(
        self, sequence: Sequence, has: Callable[[CacheGroup, bytes], bool]
    ) -> tuple[int, int]:
        """The length at which it can start, and the full-attention blocks that are cached."""

        def lacks(kind: CacheGroup, index: int) -> bool:
            return not has(kind, sequence.block_hash(index, self._limits.block_size))

        most = self._most_blocks(sequence)
        length = num_matched = next((at for at in range(most) if lacks(CacheGroup.FULL, at)), most)
        while True:
            gaps = (
                index
                for kind in self._pools.keys() - {CacheGroup.FULL}
                for index in reversed(self._needed(kind, length))
                if lacks(kind, index)
            )
            if (gap := next(gaps, None)) is None:
                return length, num_matched
            length = gap  # every longer start needs that block too
