"""Finds blocks again by their content: in memory, and below that on disk."""

from stoker.engine.block_pool import BlockPool
from stoker.engine.cache_changes import Change
from stoker.engine.disk.tier import DiskTier
from stoker.engine.sequence import Sequence

_RESTORE_BYTES = 2**25  # in one step, so that running sequences hardly notice


class PrefixCache:
    def __init__(self, pool: BlockPool, block_size: int, disk: DiskTier | None) -> None:
        self.disk = disk
        self.restored_tokens = 0  # since start
        self._pool = pool
        self._block_size = block_size

    def publish(self, sequence: Sequence, index: int) -> None:
        """A block that the sequence has just filled."""
        content = sequence.block_content(index, self._block_size)
        sequence.block_ids[index] = self._pool.publish(sequence.block_ids[index], content)
        if self.disk is not None:
            self.disk.save(sequence.block_ids[index], content)

    def note_hit(self, sequence: Sequence, cached: list[int]) -> None:
        """Renews those blocks on disk, and saves any that it had no room for, or has dropped."""
        if self.disk is None or not cached:
            return
        for index, block in enumerate(cached):
            if not self.disk.save(block, sequence.block_content(index, self._block_size)):
                break
        self.disk.mark_used(sequence.block_hash(len(cached) - 1, self._block_size))

    def can_restore(self, block_hash: bytes | None) -> bool:
        return self.disk is not None and block_hash is not None and block_hash in self.disk

    def restore(self, sequence: Sequence, cached: list[int]) -> None:
        """Brings some of the blocks that follow `cached` into the pool, which must have room."""
        assert self.disk is not None
        size, count = self._block_size, max(_RESTORE_BYTES // self.disk.block_bytes, 1)
        wanted = range(len(cached), sequence.first_wanted // size)
        self.disk.read_ahead(sequence.block_hash(at, size) for at in wanted[count : 2 * count])
        held = list(cached)
        self._pool.hold(held)
        for index in wanted[:count]:
            content = sequence.block_content(index, size)
            if content.block_hash not in self.disk:
                break
            held += self._pool.allocate(1)
            if not self.disk.load(held[-1], content):
                break
            held[-1] = self._pool.publish(held[-1], content)
            self.restored_tokens += size
        self._pool.release(held)

    def snapshot(self) -> list[Change]:
        """The changes that would fill an empty cache with what is here now."""
        return self._pool.snapshot() + (self.disk.snapshot() if self.disk else [])

    def take_changes(self) -> list[Change]:
        """Since the last call. None are kept before the first."""
        return self._pool.changes.take() + (self.disk.changes.take() if self.disk else [])
