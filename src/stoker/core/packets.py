"""Messages that hold arrays, between Stoker's own processes. Large arrays are not copied.

A packet is two lengths, a msgpack header and the arrays' bytes. Header and arrays are padded so
that each array is aligned.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np

from stoker.core.datatypes import DATATYPES, Buffer, from_binary, to_binary
from stoker.core.errors import RequestError

T = TypeVar("T")

PREFIX = struct.Struct("<QQ")  # bytes in the header; bytes after the prefix
PIECE_BYTES = 2**18

_ALIGNMENT = 16
_JOINED_BYTES = 2**16  # a smaller packet is written in one piece
_ARRAY = 1  # msgpack's extension type

_encode_place = msgspec.msgpack.Encoder().encode
_decode_place = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], int, int]).decode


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


def decode_packet(header_size: int, body: memoryview, kind: type[T]) -> T:
    """`body` is what follows the prefix. The arrays are views of it."""
    arrays = body[header_size + -header_size % _ALIGNMENT :]

    def view(code: int, where: memoryview) -> Any:
        datatype, shape, start, size = _decode_place(where)
        return from_binary("a tensor", datatype, shape, arrays[start : start + size])

    try:
        return msgspec.msgpack.decode(body[:header_size], type=kind, ext_hook=view)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"the message is malformed: {error}") from None


def in_pieces(parts: Iterable[Buffer]) -> Iterator[bytes]:
    """For a writer that would otherwise copy all that the socket does not take at once."""
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield bytes(part[start : start + PIECE_BYTES])


def allocate(size: int) -> memoryview:
    """Takes memory only as it is written."""
    return np.empty(size, np.uint8).data


class PacketReader:
    """Gathers packets from chunks of any size."""

    def __init__(self, max_bytes: int = 2**40) -> None:
        self._max_bytes = max_bytes
        self._prefix = b""
        self._header_size = self._filled = 0
        self._body: memoryview | None = None

    def feed(self, chunk: bytes, kind: type[T]) -> Iterator[T]:
        rest = memoryview(chunk)
        while rest:
            if self._body is None:
                missing = PREFIX.size - len(self._prefix)
                self._prefix, rest = self._prefix + rest[:missing], rest[missing:]
                if len(self._prefix) < PREFIX.size:
                    return
                self._header_size, size = PREFIX.unpack(self._prefix)
                if size > self._max_bytes:
                    raise RequestError(f"the message is larger than {self._max_bytes} bytes")
                self._prefix, self._body, self._filled = b"", allocate(size), 0
            count = min(len(rest), len(self._body) - self._filled)
            self._body[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == len(self._body):
                body, self._body = self._body, None
                yield decode_packet(self._header_size, body, kind)
