"""Packed weights on disk, so that a second start neither calibrates nor packs.

A file is the packed memory, then a JSON trailer, then the trailer's length in four bytes. It is
written under another name and renamed, and never changed after that, so processes may share it.
The OpenVINO back end keeps its matrices and its compiled graphs here too, so this imports nothing
that needs the kernels.
"""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from xxhash import xxh3_128

from stoker.backends.memory import mapped_file
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

_VERSION = 1
_WEIGHTS = "packed weights"
_LENGTH_BYTES = 4
_MAX_TRAILER_BYTES = 2**20
_SPARE_DISK_BYTES = 2**30  # are left for others
_QUICK_BYTES = 2**27
_ABANDONED_SECONDS = 3600  # since a partial file was last written to

Layout = TypeVar("Layout")  # what a back end must know to find its matrices in the memory


class _Trailer(msgspec.Struct):
    version: int
    layout: msgspec.Raw
    checksum: str  # of the key, the layout and the memory


class WeightCache(Generic[Layout]):
    """One model's entry. No fault of the disk is an error: the weights are then packed anew."""

    def __init__(
        self,
        cache_folder: Path,
        max_bytes: int,
        key: str,
        layout: type[Layout],
        contents: str = _WEIGHTS,
    ) -> None:
        self._contents = contents  # as the log calls them
        self.checksum = ""  # once it is loaded
        self.file_bytes = 0  # once it is loaded or written
        self._layout_type = layout
        self._folder = cache_folder / f"weights-v{_VERSION}"
        self._max_bytes = max_bytes
        self._key = key
        self.path = self._folder / f"{key}.weights"

    def load(self) -> tuple[Layout, Bytes] | None:
        """The memory is mapped, and read-only."""
        try:
            found = self._read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning(
                "Making the %s again, since %s is unusable: %s", self._contents, self.path, error
            )
            return None
        with suppress(OSError):  # the folder may be read-only
            self.path.touch()
        return found

    def save(self, layout: Layout, memory: Bytes) -> None:
        """A large entry is written while the model serves. Python waits for it as it exits."""
        writer = threading.Thread(
            target=self.write, args=(layout, [memory]), name="weight-cache", daemon=False
        )
        writer.start()
        if len(memory) <= _QUICK_BYTES:
            writer.join()

    def write(self, layout: Layout, pieces: Sequence[Bytes], beside: int = 0) -> bool:
        """The memory is the pieces, end to end. Returns whether the entry was kept.

        `beside` is the bytes of entries that were just used, which must still fit.
        """
        encoded = msgspec.Raw(msgspec.json.encode(layout))
        trailer = msgspec.json.encode(_Trailer(_VERSION, encoded, self._sum(encoded, pieces)))
        size = sum(map(len, pieces)) + len(trailer) + _LENGTH_BYTES
        try:
            self._make_room(size, beside)
            with tempfile.TemporaryDirectory(".partial", dir=self._folder) as folder:
                partial = Path(folder, "weights")
                with partial.open("wb") as file:
                    file.writelines(piece.data for piece in pieces)
                    file.write(trailer + len(trailer).to_bytes(_LENGTH_BYTES, "little"))
                # Not synced: the checksum finds a file that a power cut has left incomplete.
                partial.replace(self.path)
        except OSError as error:
            logger.warning(
                "The %s are not kept in %s, so the next start is as slow: %s",
                self._contents,
                self._folder,
                error.strerror,
            )
            return False
        self.file_bytes = size
        return True

    def _read(self) -> tuple[Layout, Bytes]:
        pages = mapped_file(self.path)
        length = int.from_bytes(pages[-_LENGTH_BYTES:].data, "little")
        size = len(pages) - length - _LENGTH_BYTES
        if size <= 0 or length > _MAX_TRAILER_BYTES:
            raise ValueError("it is cut short")
        trailer = msgspec.json.decode(pages[size:-_LENGTH_BYTES].data, type=_Trailer)
        if trailer.version != _VERSION:
            raise ValueError(f"it is of version {trailer.version}")
        memory = pages[:size]
        if trailer.checksum != self._sum(trailer.layout, [memory]):
            raise ValueError("its checksum is wrong")
        self.checksum, self.file_bytes = trailer.checksum, len(pages)
        return msgspec.json.decode(trailer.layout, type=self._layout_type), memory

    def _sum(self, layout: msgspec.Raw, pieces: Sequence[Bytes]) -> str:
        digest = xxh3_128(msgspec.json.encode([self._key, layout]))
        for piece in pieces:
            digest.update(piece.data)
        return digest.hexdigest()

    def _make_room(self, size: int, beside: int) -> None:
        """Removes the entries that were loaded longest ago. Their maps on this host stay valid."""
        if size + beside > self._max_bytes:
            needed = format_bytes(size + beside)
            raise OSError(0, f"they need {needed}, which is more than --weight-cache-size")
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


def open_weight_cache(
    config: EngineConfig,
    checkpoint: Checkpoint,
    settings: object,
    layout: type[Layout],
    contents: str = _WEIGHTS,
) -> WeightCache[Layout] | None:
    """The text of `settings` must hold all else that the packed weights depend on."""
    if not config.weight_cache_size:
        return None
    key = sha256(f"{_code_digest()} {checkpoint.quick_digest()} {settings}".encode()).hexdigest()
    key = checkpoint.cache_prefix + key[:32]
    try:
        return WeightCache(
            config.cache_folder, int(config.weight_cache_size * 2**30), key, layout, contents
        )
    except StokerError as error:
        logger.warning("The %s are not kept: %s", contents, error)
        return None


@cache
def _code_digest() -> str:
    """Of all that turns a checkpoint into packed weights, so that another version packs its own."""
    package, digest = Path(__file__).parents[2], sha256()
    for folder in ("backends", "checkpoint", "models"):
        for path in sorted((package / folder).rglob("*")):
            if path.suffix in (".py", ".so", ".txt"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
