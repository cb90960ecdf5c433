"""Which blocks are on disk, and which of them go when it is full."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from stoker.core.backend import BlockStorage
from stoker.core.kv_events import DISK_TIER
from stoker.engine.cache_changes import Change, ChangeLog, Content
from stoker.engine.disk.entries import EntryFolder, Found
from stoker.engine.disk.writer import Writer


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
        self._writer = Writer(folder)
        # By name, the next to be evicted first. A block comes after all that continue it.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._adopt(folder.scan())
        self._make_room(0, keep=None)

    def __contains__(self, block_hash: bytes) -> bool:
        while self._writer.failed:
            self._remove(self._writer.failed.popleft())
        entry = self._entries.get(self.folder.name(block_hash))
        return entry is not None and entry.content is not None

    def save(self, block: int, content: Content) -> bool:
        """False if there is no room for it now, or no use, since its parent is not here."""
        if content.block_hash in self:
            return True
        parent = content.parent_hash
        if not self._writer.has_room or (parent is not None and parent not in self):
            return False
        name = self.folder.name(content.block_hash)
        size = self.folder.file_size(content, self.block_bytes)
        self._remove(name)  # a damaged file of that name
        if not self._make_room(size, keep=parent):
            return False
        self._entries[name] = _Entry(size, content)
        self.num_bytes += size
        self._writer.write(name, content, self._storage.read_block(block))
        self.changes.record(Change(content, is_stored=True, tier=DISK_TIER))
        self._promote(content.block_hash)
        return True

    def load(self, block: int, content: Content) -> bool:
        """False if the entry proves to be damaged or gone. It is then forgotten."""
        name = self.folder.name(content.block_hash)
        data = self._writer.unwritten.get(name)
        if data is None and (data := self.folder.read(content, self.block_bytes)) is None:
            self.num_unreadable += 1
            self._remove(name)
            return False
        self._storage.write_block(block, data)
        return True

    def read_ahead(self, block_hashes: Iterable[bytes]) -> None:
        for block_hash in block_hashes:
            self._writer.try_later(self.folder.read_ahead, self.folder.name(block_hash))

    def mark_used(self, block_hash: bytes) -> None:
        """That block and all before it. The file's time carries this over a restart."""
        if block_hash in self:
            self._promote(block_hash)
            self._writer.try_later(self.folder.touch, self.folder.name(block_hash))

    def snapshot(self) -> list[Change]:
        contents = (entry.content for entry in reversed(self._entries.values()))
        return [Change(each, is_stored=True, tier=DISK_TIER) for each in contents if each]

    def flush(self) -> None:
        self._writer.flush()

    def _adopt(self, files: Iterable[Found]) -> None:
        remaining = {file.name: file for file in sorted(files, key=_worth)}
        while remaining:
            chain = [remaining.popitem()[1]]
            while (content := chain[-1].content) and content.parent_hash:
                if (parent := remaining.pop(self.folder.name(content.parent_hash), None)) is None:
                    break
                chain.append(parent)
            for file in reversed(chain):
                self._entries[file.name] = _Entry(file.num_bytes, file.content)
                self._entries.move_to_end(file.name, last=False)
                self.num_bytes += file.num_bytes

    def _promote(self, block_hash: bytes | None) -> None:
        while block_hash and (entry := self._entries.get(name := self.folder.name(block_hash))):
            self._entries.move_to_end(name)
            block_hash = entry.content.parent_hash if entry.content else None

    def _make_room(self, num_bytes: int, keep: bytes | None) -> bool:
        """Evicts neither `keep` nor a block before it."""
        if num_bytes > self.max_bytes:
            return False
        if self.num_bytes + num_bytes > self.max_bytes:
            self._promote(keep)
        while self.num_bytes + num_bytes > self.max_bytes:
            oldest = next(iter(self._entries))
            if keep is not None and oldest == self.folder.name(keep):
                return False
            self._remove(oldest)
        return True

    def _remove(self, name: str) -> None:
        if (entry := self._entries.pop(name, None)) is None:
            return
        self.num_bytes -= entry.num_bytes
        self._writer.try_later(self.folder.delete, name)
        if entry.content is not None:
            self.changes.record(Change(entry.content, is_stored=False, tier=DISK_TIER))


def _worth(file: Found) -> tuple[bool, float]:
    return file.content is not None, file.used_at
