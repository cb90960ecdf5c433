"""Which blocks are on disk, and which of them go when it is full."""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from stoker.backends.base import BlockStorage
from stoker.engine.kv_cache.changes import Change, ChangeLog, Content
from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder, Found
from stoker.engine.kv_cache.connectors.disk.writer import Writer
from stoker.protocol.kv_events.events import DISK_TIER, CacheGroup

logger = logging.getLogger(__name__)

_NO_BYTES = np.empty(0, np.uint8)  # where all layers have windows, a full block is only a name
# Loading mostly waits: for the disk, and for pages of the cache that have never been written. Each
# thread takes a run of neighbours, so that they seldom wait for the same huge page.
_LOADERS = 4
_CHECK_SECONDS = 1  # between looks at whether the folder is still there


class _Entry(NamedTuple):
    num_bytes: int
    content: Content | None  # None: it is of no use here, but may be to the next process


class DiskTier:
    """Belongs to the engine's thread. Nothing that happens to the disk makes it raise."""

    def __init__(self, folder: EntryFolder, max_bytes: int, storage: BlockStorage) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self.block_bytes = storage.block_bytes
        self.num_bytes = 0
        self.num_unreadable = 0
        self.changes = ChangeLog()
        self._storage = storage
        self._next_check_at = 0.0
        self._writer = Writer(folder)
        self._loaders = ThreadPoolExecutor(_LOADERS, "stoker-disk-load")
        # By name, the next to be evicted first. A block comes after all that continue it.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._adopt(folder.scan())
        self._make_room(0, keep=None)

    def has(self, kind: CacheGroup, block_hash: bytes) -> bool:
        self._follow_folder()
        while self._writer.failed:
            self._remove(self._writer.failed.popleft())
        entry = self._entries.get(self.folder.name(kind, block_hash))
        return entry is not None and entry.content is not None

    def save(self, run: Iterable[tuple[int, Content]]) -> None:
        """New blocks that each continue the one before, as far as there is room for them now."""
        keep = last = None
        for block, content in run:
            name, parent = self.folder.name_of(content), self._parent(content)
            if not self._writer.has_room or (parent is not None and parent not in self._entries):
                break
            if last is None:  # once for the run: a promotion walks the whole prefix
                self._promote(parent)
                keep = parent or name
            size = self.folder.file_size(content, self.block_bytes[content.kind])
            self._remove(name)  # a damaged file of that name
            if not self._make_room(size, keep):
                break
            self._entries[last := name] = _Entry(size, content)
            self.num_bytes += size
            has_bytes = self.block_bytes[content.kind]
            data = self._storage.read_block(content.kind, block) if has_bytes else _NO_BYTES
            self._writer.write(name, content, data)
            self.changes.record(Change(content, is_stored=True, tier=DISK_TIER))
        self._promote(last)

    def load(self, blocks: Sequence[tuple[int, Content]]) -> int:
        """How many come before the first that is damaged or gone. All such are forgotten."""
        length = max(-(-len(blocks) // _LOADERS), 1)
        runs = [blocks[at : at + length] for at in range(0, len(blocks), length)]
        found = [*chain.from_iterable(self._loaders.map(self._load_run, runs))]
        if all(found):
            return len(blocks)
        self.num_unreadable += 1
        for (_, content), is_found in zip(blocks, found, strict=True):
            if not is_found:
                self._remove(self.folder.name_of(content))
        return found.index(False)

    def read_ahead(self, content: Content) -> None:
        self._writer.try_later(self.folder.read_ahead, self.folder.name_of(content))

    def mark_used(self, kind: CacheGroup, block_hash: bytes) -> None:
        """That block and all before it. The file's time carries this over a restart."""
        if self.has(kind, block_hash):
            self._promote(name := self.folder.name(kind, block_hash))
            self._writer.try_later(self.folder.touch, name)

    def snapshot(self) -> list[Change]:
        contents = (entry.content for entry in reversed(self._entries.values()))
        return [Change(each, is_stored=True, tier=DISK_TIER) for each in contents if each]

    def flush(self) -> None:
        self._writer.flush()

    def _follow_folder(self) -> None:
        """People free space by deleting a cache's folder, so it starts over in a new one."""
        if (now := time.monotonic()) < self._next_check_at:
            return
        self._next_check_at = now + _CHECK_SECONDS
        if not self.folder.is_gone:
            return
        self._writer.flush()
        for name in list(self._entries):
            self._forget(name)
        with suppress(OSError):  # the writer reports it, and the next check tries again
            self.folder.claim_another()
            logger.warning("The disk cache's folder is gone; starting over in %s", self.folder.path)
            self._writer.resume()
            self._adopt(self.folder.scan())
            for change in self.snapshot():
                self.changes.record(change)
            self._make_room(0, keep=None)

    def _load_run(self, run: Sequence[tuple[int, Content]]) -> list[bool]:
        """On another thread, while the engine's waits."""
        found = []
        for block, content in run:
            if (data := self._writer.unwritten.get(self.folder.name_of(content))) is None:
                data = self.folder.read(content, self.block_bytes[content.kind])
            if data is not None and len(data):
                self._storage.write_block(content.kind, block, data)
            found.append(data is not None)
        return found

    def _adopt(self, files: Iterable[Found]) -> None:
        remaining = {file.name: file for file in sorted(files, key=_worth)}
        while remaining:
            line = [remaining.popitem()[1]]
            while parent := remaining.pop(self._parent(line[-1].content) or "", None):
                line.append(parent)
            for file in reversed(line):
                self._entries[file.name] = _Entry(file.num_bytes, file.content)
                self._entries.move_to_end(file.name, last=False)
                self.num_bytes += file.num_bytes

    def _parent(self, content: Content | None) -> str | None:
        """The full-attention block without which this one is useless."""
        if content is None:
            return None
        block_hash = content.parent_hash if content.kind is CacheGroup.FULL else content.block_hash
        return None if block_hash is None else self.folder.name(CacheGroup.FULL, block_hash)

    def _promote(self, name: str | None) -> None:
        while name and (entry := self._entries.get(name)):
            self._entries.move_to_end(name)
            name = self._parent(entry.content)

    def _make_room(self, num_bytes: int, keep: str | None) -> bool:
        """Evicts neither `keep` nor an entry that is to outlast it."""
        if num_bytes > self.max_bytes:
            return False
        while self.num_bytes + num_bytes > self.max_bytes:
            oldest = next(iter(self._entries))
            if oldest == keep:
                return False
            self._remove(oldest)
        return True

    def _remove(self, name: str) -> None:
        if name in self._entries:
            self._forget(name)
            self._writer.try_later(self.folder.delete, name)

    def _forget(self, name: str) -> None:
        entry = self._entries.pop(name)
        self.num_bytes -= entry.num_bytes
        if entry.content is not None:
            self.changes.record(Change(entry.content, is_stored=False, tier=DISK_TIER))


def _worth(file: Found) -> tuple[bool, float]:
    return file.content is not None, file.used_at
