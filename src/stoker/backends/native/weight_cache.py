"""Packed weights on disk, so that a second start neither calibrates nor packs.

A file is the packed memory, then a JSON trailer, then the trailer's length in four bytes. It is
written under another name and renamed, and never changed after that, so processes may share it.
"""

import logging
import mmap
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from xxhash import xxh3_128

from stoker.backends.native.packing import Precision
from stoker.protocol.arrays import Bytes
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

_VERSION = 1
_LENGTH_BYTES = 4
_MAX_TRAILER_BYTES = 2**20
_SPARE_DISK_BYTES = 2**30  # are left for others
_ABANDONED_SECONDS = 3600  # since a partial file was last written to


class _Trailer(msgspec.Struct):
    version: int
    precisions: list[Precision]
    checksum: str  # of the key, the precisions and the memory


class WeightCache:
    """One model's entry. No fault of the disk is an error: the weights are then packed anew."""

    def __init__(self, cache_folder: Path, max_bytes: int, key: str) -> None:
        self._folder = cache_folder / f"weights-v{_VERSION}"
        self._max_bytes = max_bytes
        self._key = key
        self.path = self._folder / f"{key}.weights"

    def load(self) -> tuple[list[Precision], Bytes] | None:
        """The memory is mapped, and read-only."""
        try:
            found = self._read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("Packing the weights again, since %s is unusable: %s", self.path, error)
            return None
        with suppress(OSError):  # the folder may be read-only
            self.path.touch()
        return found

    def save(self, precisions: list[Precision], memory: Bytes) -> None:
        trailer = msgspec.json.encode(_Trailer(_VERSION, precisions, self._sum(precisions, memory)))
        try:
            self._make_room(len(memory) + len(trailer) + _LENGTH_BYTES)
            with tempfile.TemporaryDirectory(".partial", dir=self._folder) as folder:
                partial = Path(folder, "weights")
                with partial.open("wb") as file:
                    file.write(memory.data)
                    file.write(trailer + len(trailer).to_bytes(_LENGTH_BYTES, "little"))
                # Not synced: the checksum finds a file that a power cut has left incomplete.
                partial.replace(self.path)
        except OSError as error:
            logger.warning(
                "The packed weights are not kept in %s, so the next start is as slow: %s",
                self._folder,
                error.strerror,
            )

    def _read(self) -> tuple[list[Precision], Bytes]:
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # the kernel may be built without them
                pages.madvise(mmap.MADV_HUGEPAGE)
        length = int.from_bytes(pages[-_LENGTH_BYTES:], "little")
        size = len(pages) - length - _LENGTH_BYTES
        if size <= 0 or length > _MAX_TRAILER_BYTES:
            raise ValueError("it is cut short")
        trailer = msgspec.json.decode(pages[size:-_LENGTH_BYTES], type=_Trailer)
        if trailer.version != _VERSION:
            raise ValueError(f"it is of version {trailer.version}")
        memory = np.frombuffer(pages, np.uint8, size)
        if trailer.checksum != self._sum(trailer.precisions, memory):
            raise ValueError("its checksum is wrong")
        return trailer.precisions, memory

    def _sum(self, precisions: list[Precision], memory: Bytes) -> str:
        digest = xxh3_128(msgspec.json.encode([self._key, precisions]))
        digest.update(memory.data)
        return digest.hexdigest()

    def _make_room(self, size: int) -> None:
        """Removes the entries that were loaded longest ago. A process that maps one keeps it."""
        if size > self._max_bytes:
            raise OSError(0, f"their {format_bytes(size)} are more than --weight-cache-size")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self.path.unlink(missing_ok=True)
        entries = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):  # another process is making room too
                if entry.name.endswith(".weights"):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
                elif entry.name.endswith(".partial"):
                    paths = [Path(entry), *Path(entry).iterdir()]
                    if time.time() - max(p.stat().st_mtime for p in paths) > _ABANDONED_SECONDS:
                        shutil.rmtree(entry.path)
        total = size
        for _, own, path in sorted(entries, reverse=True):
            if (total := total + own) > self._max_bytes:
                Path(path).unlink(missing_ok=True)
        if shutil.disk_usage(self._folder).free < size + _SPARE_DISK_BYTES:
            raise OSError(0, f"the disk has no room for {format_bytes(size)}")
