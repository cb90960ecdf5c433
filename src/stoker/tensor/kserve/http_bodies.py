"""Reading and writing HTTP bodies that may be large, with no spare copy."""

import asyncio
import zlib
from collections.abc import Iterator, Sequence

from starlette.types import Receive, Send

from stoker.protocol.datatypes import Buffer
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.packets import PIECE_BYTES, allocate, in_pieces
from stoker.server.middleware.uploads import Upload

Headers = dict[bytes, bytes]

_ALIGNMENT = 16
_MAX_COMPRESSED_BYTES = 2**20  # larger answers are tensors, which hardly shrink, and slowly
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}


def header_number(headers: Headers, name: bytes) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not text.strip().isdigit() or len(text) > 18:
        raise RequestError(f"{name.decode().title()} must be a number of bytes")
    return int(text)


async def read_body(
    headers: Headers, receive: Receive, limit: int, aligned_at: int = 0
) -> memoryview:
    """The decompressed body. A large one is writable, and its byte `aligned_at` is aligned."""
    declared = header_number(headers, b"content-length")
    if (declared or 0) > limit:
        raise _too_large(limit)
    chunk, has_more = await _next_chunk(receive)
    if not has_more and len(chunk) <= limit and b"content-encoding" not in headers:
        return memoryview(chunk)  # it is small, so whoever needs to can copy it
    encoding = headers.get(b"content-encoding", b"identity").strip().lower()
    if encoding not in (b"identity", *_WINDOW_BITS):
        raise RequestError("Content-Encoding must be gzip or deflate")
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding]) if encoding in _WINDOW_BITS else None
    start = -aligned_at % _ALIGNMENT
    body = allocate(start + (limit if inflater or declared is None else declared))[start:]
    size = num_received = 0
    while True:
        num_received += len(chunk)
        for piece in _inflated(inflater, chunk) if inflater else (chunk,):
            if max(size + len(piece), num_received) > limit:
                raise _too_large(limit)
            body[size : size + len(piece)] = piece
            size += len(piece)
            if inflater and isinstance(receive, Upload):
                receive.hold(len(piece))
            if inflater and len(piece) == PIECE_BYTES:  # one chunk can inflate a thousandfold
                await asyncio.sleep(0)
        if not has_more:
            break
        chunk, has_more = await _next_chunk(receive)
    if inflater and (not inflater.eof or inflater.unused_data):
        raise RequestError(f"the body is not one whole {encoding.decode()} stream")
    return body[:size]


def encode_body(
    headers: list[tuple[bytes, bytes]], parts: list[Buffer], accepted_encodings: bytes
) -> list[Buffer]:
    """Compresses a body if the client accepts that, and adds to `headers` what describes it."""
    size = sum(map(len, parts))
    if accepted_encodings and 0 < size <= _MAX_COMPRESSED_BYTES:
        offered = [item.replace(b" ", b"") for item in accepted_encodings.lower().split(b",")]
        names = [item.partition(b";")[0] for item in offered if item.rstrip(b"0.")[-3:] != b";q="]
        if encoding := next((name for name in names if name in _WINDOW_BITS), None):
            parts = [zlib.compress(b"".join(parts), 1, _WINDOW_BITS[encoding])]
            size = len(parts[0])
            headers.append((b"content-encoding", encoding))
    headers.append((b"content-length", b"%d" % size))
    return parts


async def send_body(
    send: Send, status: int, headers: list[tuple[bytes, bytes]], parts: Sequence[Buffer]
) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if sum(map(len, parts)) <= PIECE_BYTES:
        return await send({"type": "http.response.body", "body": b"".join(parts)})
    for piece in in_pieces(parts):
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    return await send({"type": "http.response.body"})


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    """The next chunk of the body, and whether more follow."""
    message = await receive()
    if message["type"] != "http.request":
        raise RequestError("the client left before it had sent the body")
    return message.get("body", b""), message.get("more_body", False)


def _inflated(inflater: "zlib._Decompress", chunk: bytes) -> Iterator[bytes]:
    try:
        while piece := inflater.decompress(chunk, PIECE_BYTES):
            yield piece
            chunk = inflater.unconsumed_tail
    except zlib.error as error:
        raise RequestError(f"the body cannot be decompressed: {error}") from None


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"the body is larger than the limit of {limit} bytes")
