"""Messages that hold arrays, between Stoker's own processes. Large arrays are not copied.

A packet is two lengths, a msgpack header and the arrays' bytes. Header and arrays are padded so
that each array is aligned.
"""

import struct
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec
import numpy as np

from stoker.protocol.datatypes import DATATYPES, Buffer, from_binary, to_binary
from stoker.protocol.errors import RequestError, TooLargeError

T = TypeVar("T")

PREFIX = struct.Struct("<QQ")  # bytes in the header; bytes after the prefix
PIECE_BYTES = 2**18

_ALIGNMENT = 16
_JOINED_BYTES = 2**16  # a smaller packet is written in one piece
_ARRAY = 1  # msgpack's extension type

_encode_place = msgspec.msgpack.Encoder().encode
_decode_place = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], int, int]).decode
_arrays: ContextVar[memoryview] = ContextVar("arrays")  # of the packet that is being decoded


def encode_packet(message: object) -> list[Buffer]:
    parts: list[Buffer] = []
    size = 0

    def place(tensor: Any) -> msgspec.msgpack.Ext:
        nonlocal size
        data = to_binary(tensor)
        where = _encode_place((DATATYPES[tensor.dtype], tensor.shape, size, len(data)))
        parts.append(data)
        if padding := -len(data) % _ALIGNMENT:
            parts.append(bytes(padding))
        size += len(data) + padding
        return msgspec.msgpack.Ext(_ARRAY, where)

    header = msgspec.msgpack.encode(message, enc_hook=place)
    padded = header + bytes(-len(header) % _ALIGNMENT)
    parts.insert(0, PREFIX.pack(len(header), len(padded) + size) + padded)
    return [b"".join(parts)] if size < _JOINED_BYTES else parts


def in_pieces(parts: Iterable[Buffer]) -> Iterator[bytes]:
    """Cuts large buffers up, since asyncio copies whatever of a write the socket does not take."""
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield bytes(part[start : start + PIECE_BYTES])


def allocate(size: int) -> memoryview:
    """An uninitialised buffer, whose pages take memory only once they are written."""
    return np.empty(size, np.uint8).data


class PacketReader(Generic[T]):
    """Gathers packets from chunks of any size. The arrays in a message are writable."""

    def __init__(self, kind: type[T], max_bytes: int = 2**40) -> None:
        self._decode = _decoder(cast(Any, kind)).decode
        self._max_bytes = max_bytes
        self._prefix = b""
        self._header_size = self._filled = 0
        self._body: memoryview | None = None

    def feed(self, chunk: Buffer) -> Iterator[T]:
        rest = memoryview(chunk)
        while rest:
            if self._body is None:
                missing = PREFIX.size - len(self._prefix)
                self._prefix, rest = self._prefix + rest[:missing], rest[missing:]
                if len(self._prefix) < PREFIX.size:
                    return
                self._header_size, size = PREFIX.unpack(self._prefix)
                if size > self._max_bytes:
                    raise TooLargeError(f"the message is larger than {self._max_bytes} bytes")
                self._prefix, self._body, self._filled = b"", allocate(size), 0
            count = min(len(rest), len(self._body) - self._filled)
            self._body[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == len(self._body):
                yield self._take(self._body)

    def _take(self, body: memoryview) -> T:
        self._body, size = None, self._header_size
        token = _arrays.set(body[size + -size % _ALIGNMENT :])
        try:
            message: T = self._decode(body[:size])
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"the message is malformed: {error}") from None
        finally:
            _arrays.reset(token)
        return message


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    """Cached, since making a decoder takes longer than decoding a small message."""
    return msgspec.msgpack.Decoder(kind, ext_hook=_view)


def _view(code: int, where: memoryview) -> Any:
    datatype, shape, start, size = _decode_place(where)
    return from_binary("a tensor", datatype, shape, _arrays.get()[start : start + size])
