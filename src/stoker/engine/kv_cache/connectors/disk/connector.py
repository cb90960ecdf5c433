"""The disk's `KVConnector`: which blocks are there, and which of them go when it is full."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from stoker.backends.base import PerGroup
from stoker.engine.kv_cache.changes import BlockChange, BlockContent, BlockKey, ChangeLog
from stoker.engine.kv_cache.connectors.base import ConnectorStats
from stoker.engine.kv_cache.connectors.disk.entries import EntryFile, EntryFolder
from stoker.engine.kv_cache.connectors.disk.writer import Writer
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import DISK_TIER, CacheGroup

logger = logging.getLogger(__name__)

_NUM_READERS = 4  # threads, which mostly wait for the disk
_CHECK_SECONDS = 1  # between looks at whether the folder is still there


class _Entry(NamedTuple):
    num_bytes: int
    content: BlockContent | None  # None: it is of no use here, but may be to the next process


class DiskConnector:
    def __init__(self, folder: EntryFolder, max_bytes: int, block_bytes: PerGroup) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self._block_bytes = block_bytes
        self.num_bytes = 0
        self.changes = ChangeLog()
        self._unreadable: deque[str] = deque()  # names, from the readers' threads
        self._num_failed_loads = 0
        self._next_check_at = 0.0
        self._writer = Writer(folder)
        self._readers = ThreadPoolExecutor(_NUM_READERS, "stoker-disk-read")
        # By name, the next to be evicted first. A block comes after all that continue it.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._adopt(folder.scan())
        self._make_room(0, keep=None)

    def has(self, group: CacheGroup, block_hash: bytes) -> bool:
        self._follow_folder()
        while self._writer.failed:
            self._remove(self._writer.failed.popleft())
        while self._unreadable:
            self._num_failed_loads += 1
            self._remove(self._unreadable.popleft())
        entry = self._entries.get(self.folder.name(group, block_hash))
        return entry is not None and entry.content is not None

    def peek(self, key: BlockKey) -> BlockContent | None:
        entry = self._entries.get(self.folder.name(*key))
        return entry.content if entry else None

    def save(self, run: Sequence[BlockContent], read: Callable[[BlockContent], Bytes]) -> None:
        keep = last = None
        for content in run:
            name, parent = self.folder.name_of(content), self._parent(content)
            if not self._writer.has_room or (parent is not None and parent not in self._entries):
                break
            if last is None:  # once for the run: a promotion walks the whole prefix
                self._promote(parent)
                keep = parent or name
            size = self.folder.file_size(content, self._block_bytes[content.group])
            self._remove(name)  # a damaged file of that name
            if not self._make_room(size, keep):
                break
            self._entries[last := name] = _Entry(size, content)
            self.num_bytes += size
            self._writer.write(name, content, read(content))
            self.changes.record(BlockChange(content, is_stored=True, tier=DISK_TIER))
        self._promote(last)

    def load(self, content: BlockContent) -> Future[Bytes | None]:
        return self._readers.submit(self._read, content)

    def touch(self, group: CacheGroup, block_hash: bytes) -> None:
        """The file's modification time carries this over a restart."""
        if self.has(group, block_hash):
            self._promote(name := self.folder.name(group, block_hash))
            self._writer.try_later(self.folder.touch, name)

    def snapshot(self) -> list[BlockChange]:
        contents = (entry.content for entry in reversed(self._entries.values()))
        return [BlockChange(each, is_stored=True, tier=DISK_TIER) for each in contents if each]

    def stats(self) -> ConnectorStats:
        return ConnectorStats(self.num_bytes, self._num_failed_loads)

    def flush(self) -> None:
        """Waits until all that was saved is in files."""
        self._writer.flush()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.close()
        self.folder.release()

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

    def _read(self, content: BlockContent) -> Bytes | None:
        """On a reader's thread."""
        name = self.folder.name_of(content)
        if (data := self._writer.unwritten.get(name)) is None:
            data = self.folder.read(content, self._block_bytes[content.group])
        if data is None:
            self._unreadable.append(name)
        return data

    def _adopt(self, files: Iterable[EntryFile]) -> None:
        remaining = {file.name: file for file in sorted(files, key=_worth)}
        while remaining:
            line = [remaining.popitem()[1]]
            while parent := remaining.pop(self._parent(line[-1].content) or "", None):
                line.append(parent)
            for file in reversed(line):
                self._entries[file.name] = _Entry(file.num_bytes, file.content)
                self._entries.move_to_end(file.name, last=False)
                self.num_bytes += file.num_bytes

    def _parent(self, content: BlockContent | None) -> str | None:
        """The full-attention block without which this one is useless."""
        if content is None:
            return None
        block_hash = content.parent_hash if content.group is CacheGroup.FULL else content.block_hash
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
            self.changes.record(BlockChange(entry.content, is_stored=False, tier=DISK_TIER))


def _worth(file: EntryFile) -> tuple[bool, float]:
    return file.content is not None, file.used_at
