"""The bodies of the routes between workers.

Queries are JSON. BLOCKS_PATH answers with a record for each block, in the order asked, and ends
early at one that it lacks. A record is the cache's identity, a checksum, and the block's bytes,
whose number both sides know from the identity.
"""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
import numpy as np
from xxhash import xxh3_128

from stoker.backends.base import PerGroup
from stoker.engine.kv_cache.changes import BlockContent, BlockKey
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

FORMAT_VERSION = 1
MAX_BLOCKS = 2**15  # in a query

_IDENTITY_BYTES, _CHECKSUM_BYTES = 32, 16

_Hash = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class _Query(msgspec.Struct, frozen=True, kw_only=True):
    identity: bytes
    version: int


class LookupQuery(_Query, frozen=True):
    """The answer has a number for each hash, with bit `1 << group` set for each block held."""

    hashes: Annotated[list[_Hash], msgspec.Meta(max_length=MAX_BLOCKS)]
    is_for_prefill: bool = False  # of a request that another worker answers, perhaps this one


class BlocksQuery(_Query, frozen=True):
    keys: Annotated[list[tuple[CacheGroup, _Hash]], msgspec.Meta(max_length=MAX_BLOCKS)]


class HandedPrefix(msgspec.Struct, frozen=True):
    contents: list[BlockContent]
    idle_seconds: Annotated[float, msgspec.Meta(ge=0)]


class HandoverQuery(_Query, frozen=True):
    """Asks a worker to pull prefixes. The answer is for how many of the first it had room."""

    donor: str  # a URL
    prefixes: list[HandedPrefix]
    is_last: bool = False  # the donor is about to exit

    def __post_init__(self) -> None:
        if sum(len(each.contents) for each in self.prefixes) > MAX_BLOCKS:
            raise ValueError(f"the prefixes have more than {MAX_BLOCKS} blocks")


class DamagedBlockError(StokerError):
    """A block is not the one that was asked for, or not as it was sent."""


def record_header(identity: bytes, key: BlockKey, data: Bytes) -> bytes:
    checksum = xxh3_128(bytes([key[0]]) + key[1])
    checksum.update(data.data)
    return identity + checksum.digest()


async def read_records(
    chunks: AsyncIterator[bytes], identity: bytes, keys: Sequence[BlockKey], sizes: PerGroup
) -> AsyncIterator[Bytes]:
    """Yields the blocks of `keys`, until the answer ends."""
    start, rest = _IDENTITY_BYTES + _CHECKSUM_BYTES, memoryview(b"")
    for key in keys:
        record = np.empty(start + sizes[key[0]], np.uint8)
        empty = record.data
        while empty:
            if not (rest := rest or memoryview(await anext(chunks, b""))):
                return
            count = min(len(empty), len(rest))
            empty[:count], rest = rest[:count], rest[count:]
            empty = empty[count:]
        header, data = record[:start].tobytes(), record[start:]
        if not header.startswith(identity):
            raise DamagedBlockError("it sent a block of other weights or of another format")
        if header != record_header(identity, key, data):
            raise DamagedBlockError("a block failed its checksum")
        yield data
    await anext(chunks, b"")  # its end, after which the connection can be used again


def in_pieces(
    keys: Iterable[BlockKey], sizes: PerGroup, num_bytes: int
) -> Iterator[list[BlockKey]]:
    """Runs of keys whose blocks just reach `num_bytes`."""
    piece: list[BlockKey] = []
    total = 0
    for key in keys:
        piece.append(key)
        if (total := total + sizes[key[0]]) >= num_bytes:
            yield piece
            piece, total = [], 0
    if piece:
        yield piece
