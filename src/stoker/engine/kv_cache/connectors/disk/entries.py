"""The files of the disk cache: one for each block, in a folder that one process holds.

A file is `_PREAMBLE`, a msgpack `_Header`, and the block's bytes. The checksum covers the last two.
"""

import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple
from weakref import finalize

import msgspec
import numpy as np
from xxhash import xxh3_128

from stoker.engine.kv_cache.changes import BlockContent
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

FORMAT_VERSION = 1

_MAGIC = b"STOKERKV"
_PREAMBLE = struct.Struct("<8sII16s")  # magic, format version, header's length, checksum
_MAX_HEADER_BYTES = 2**16
_SUFFIX, _UNFINISHED = ".kv", ".kv-part"


class _Header(msgspec.Struct, frozen=True):
    identity: bytes  # of the weights, the back end and the precision
    content: BlockContent


class EntryFile(NamedTuple):
    name: str
    num_bytes: int
    used_at: float
    content: BlockContent | None  # None if it is damaged, or was made by something else


class EntryFolder:
    """Any thread may use it. All but `scan` and `read` raise OSError."""

    def __init__(self, root: Path, identity: bytes) -> None:
        self._identity = identity
        self._prefix = f"{identity[:8].hex()}-"
        self._root = root
        try:
            self._claim()
        except OSError as error:
            raise StokerError(f"cannot use {root} as a KV cache: {error.strerror}") from None

    def _claim(self) -> None:
        self.path, self._descriptor = _claim(self._root, self._prefix)
        self._release = finalize(self, os.close, self._descriptor)

    @property
    def is_gone(self) -> bool:
        """Whether it was deleted or moved. A folder made in its place is not locked by us."""
        try:
            return not os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        except OSError:
            return True

    def claim_another(self) -> None:
        release = self._release
        self._claim()
        release()

    def release(self) -> None:
        """Unlocks it, for the next model or process."""
        self._release()

    def name(self, group: CacheGroup, block_hash: bytes) -> str:
        return f"{self._prefix}{group:d}-{block_hash.hex()}{_SUFFIX}"

    def name_of(self, content: BlockContent) -> str:
        return self.name(content.group, content.block_hash)

    def file_size(self, content: BlockContent, block_bytes: int) -> int:
        return _PREAMBLE.size + len(self._header(content)) + block_bytes

    def scan(self) -> Iterator[EntryFile]:
        """Reads only headers. Files that are not named as entries are left alone."""
        for path in self.path.iterdir():
            with suppress(OSError):
                if path.suffix == _UNFINISHED:
                    path.unlink()
                elif path.suffix == _SUFFIX and stat.S_ISREG((info := path.lstat()).st_mode):
                    yield EntryFile(path.name, info.st_size, info.st_mtime, self._content(path))

    def read(self, content: BlockContent, block_bytes: int) -> Bytes | None:
        """None unless the file is exactly what `write` made of this content."""
        header = self._header(content)
        start = _PREAMBLE.size + len(header)
        data = np.empty(block_bytes, np.uint8)
        try:
            with (self.path / self.name_of(content)).open("rb") as file:
                front = file.read(start)
                is_whole = file.readinto(data.data) == block_bytes
        except OSError:
            return None
        return data if is_whole and front == _front(header, data) else None

    def write(self, content: BlockContent, data: Bytes) -> None:
        """Not synced: a file that a power cut tears fails its checksum."""
        path = self.path / self.name_of(content)
        unfinished = path.with_suffix(_UNFINISHED)
        try:
            descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(_front(self._header(content), data))
                file.write(data.data)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def touch(self, name: str) -> None:
        os.utime(self.path / name)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def _header(self, content: BlockContent) -> bytes:
        """Without an adapter's name. The base model's has only the fields of release 0.1."""
        *fields, adapter_digest, _ = content
        if adapter_digest:
            fields.append(adapter_digest)
        return msgspec.msgpack.encode({"identity": self._identity, "content": fields})

    def _content(self, path: Path) -> BlockContent | None:
        try:
            with path.open("rb") as file:
                magic, version, length, _ = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
                if (magic, version) != (_MAGIC, FORMAT_VERSION) or length > _MAX_HEADER_BYTES:
                    return None
                header = msgspec.msgpack.decode(file.read(length), type=_Header)
            content = header.content
            is_sound = content.is_sound  # routers are told of it before its checksum is ever read
        except (OSError, ValueError, struct.error, msgspec.DecodeError):
            return None
        is_ours = header.identity == self._identity and path.name == self.name_of(content)
        return content if is_sound and is_ours else None


def _front(header: bytes, data: Bytes) -> bytes:
    checksum = xxh3_128(header)
    checksum.update(data.data)
    return _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, len(header), checksum.digest()) + header


def _claim(root: Path, prefix: str) -> tuple[Path, int]:
    """A subfolder that is this user's and that no one holds, and the lock on it.

    Those with entries named `prefix` come first, since models may start in any order.
    """
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    familiar = (each for each in sorted(root.glob("blocks-*")) if any(each.glob(f"{prefix}*")))
    for folder in chain(familiar, (root / f"blocks-{number}" for number in count())):
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        info = folder.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
            continue
        descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.fchmod(descriptor, 0o700)
        except OSError as error:
            os.close(descriptor)
            if not isinstance(error, BlockingIOError):
                raise
        else:
            return folder, descriptor
    raise AssertionError
