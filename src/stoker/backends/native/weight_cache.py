"""Packed weights on disk, so that a second start neither calibrates nor packs.

A file is the packed memory, then a JSON trailer, then the trailer's length in four bytes. It is
written under another name and renamed, and never changed after that, so processes may share it.
"""

import logging
import os
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec
from xxhash import xxh3_128

from stoker.backends.memory import mapped_file
from stoker.backends.native.packing import Precision
from stoker.protocol.arrays import Bytes
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

_VERSION = 1
_LENGTH_BYTES = 4
_MAX_TRAILER_BYTES = 2**20
_SPARE_DISK_BYTES = 2**30  # are left for others
_QUICK_BYTES = 2**27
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
        """A large entry is written while the model serves. Python waits for it as it exits."""
        writer = threading.Thread(
            target=self._write, args=(precisions, memory), name="weight-cache", daemon=False
        )
        writer.start()
        if len(memory) <= _QUICK_BYTES:
            writer.join()

    def _write(self, precisions: list[Precision], memory: Bytes) -> None:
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
        pages = mapped_file(self.path)
        length = int.from_bytes(pages[-_LENGTH_BYTES:].data, "little")
        size = len(pages) - length - _LENGTH_BYTES
        if size <= 0 or length > _MAX_TRAILER_BYTES:
            raise ValueError("it is cut short")
        trailer = msgspec.json.decode(pages[size:-_LENGTH_BYTES].data, type=_Trailer)
        if trailer.version != _VERSION:
            raise ValueError(f"it is of version {trailer.version}")
        memory = pages[:size]
        if trailer.checksum != self._sum(trailer.precisions, memory):
            raise ValueError("its checksum is wrong")
        return trailer.precisions, memory

    def _sum(self, precisions: list[Precision], memory: Bytes) -> str:
        digest = xxh3_128(msgspec.json.encode([self._key, precisions]))
        digest.update(memory.data)
        return digest.hexdigest()

    def _make_room(self, size: int) -> None:
        """Removes the entries that were loaded longest ago. Their maps on this host stay valid."""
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
        entries.sort(reverse=True)
        totals = accumulate(own for _, own, _ in entries)
        surplus = [
            entry
            for entry, total in zip(entries, totals, strict=True)
            if size + total > self._max_bytes
        ]
        free = shutil.disk_usage(self._folder).free + sum(own for _, own, _ in surplus)
        if free < size + _SPARE_DISK_BYTES:
            raise OSError(0, f"the disk has no room for {format_bytes(size)}")
        for *_, path in surplus:
            Path(path).unlink(missing_ok=True)
