"""One gRPC call on an HTTP/2 stream: its length-prefixed messages, and its status."""

import asyncio
import io
import logging
import struct
import zlib
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import quote

import grpc
import ngh2

from stoker.protocol.errors import RequestError, StokerError, TooLargeError
from stoker.protocol.predictor import MAX_TENSOR_BYTES
from stoker.utils.lanes import off_loop_if_large

if TYPE_CHECKING:
    from stoker.server.grpc_connection import GrpcConnection

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**16  # of a call, as HTTP/2 counts them
FIELD_OVERHEAD = 32  # bytes that it adds for each header

_PREFIX = struct.Struct(">?I")  # whether a message is compressed, and its length
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_MAX_UNSENT_BYTES = 2**16  # of a call, past which `write` waits
_MAX_DETAILS = 2000  # bytes; clients refuse trailers of over 8 KiB
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_RESPONSE_HEADERS = (
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)
_TAKES_TURNS = ngh2.Priority(incremental=True)  # by default, an older call's data all goes first
_STATUSES = {code: (b"grpc-status", b"%d" % code.value[0]) for code in grpc.StatusCode}


class GrpcCall:
    """A handler's `context`, with the methods of grpcio's that Stoker uses."""

    def __init__(
        self, connection: "GrpcConnection", stream_id: int, headers: Sequence[tuple[bytes, bytes]]
    ) -> None:
        self.stream_id = stream_id
        self.headers = dict(headers)
        self.header_bytes = len(b"".join(chain(*headers))) + FIELD_OVERHEAD * len(headers)
        self.trailers: list[tuple[bytes, bytes]] = []
        self.task: asyncio.Task[None] | None = None
        self.has_all_input = False
        self.is_over = False  # its status is on its way, or the stream has closed
        self.num_held = 0  # bytes that the client has not been given room for again
        self._connection = connection
        self._unread: deque[tuple[bool, bytes] | StokerError] = deque()
        self._prefix = b""
        self._partial: io.BytesIO | None = None  # a message that has not arrived whole
        self._is_broken = False
        self._has_responded = False
        self._arrival: asyncio.Future[None] | None = None

    @property
    def has_message(self) -> bool:
        return bool(self._unread)

    def receive(self, data: bytes, is_last: bool) -> None:
        """The client gets no more room while an earlier message lies unread."""
        is_behind = bool(self._unread) and not self.is_over
        self.num_held += len(data)
        if not (self.is_over or self._is_broken):
            self._split(data)
        if is_last:
            self.has_all_input = True
            if self._prefix and not self._is_broken:
                self._unread.append(RequestError("the message is cut off"))
        if not is_behind:
            self._connection.make_room(self)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def arrival(self) -> None:
        """Waits for a message, or for the end of the client's."""
        while not (self._unread or self.has_all_input):
            self._arrival = self._connection.loop.create_future()
            await self._arrival

    async def read(self) -> Any:
        """The next message, or EOF."""
        if not self._unread:
            await self.arrival()
            if not self._unread:
                return grpc.aio.EOF
        message = self._unread.popleft()
        if self.num_held and not self._unread:
            self._connection.make_room(self)
        if isinstance(message, StokerError):
            raise message
        is_compressed, payload = message
        if not is_compressed:
            return payload
        inflate = partial(_inflated, payload, self.headers.get(b"grpc-encoding", b""))
        return await off_loop_if_large(16 * len(payload), inflate)

    async def messages(self) -> AsyncIterator[bytes]:
        while isinstance(payload := await self.read(), bytes):
            yield payload

    async def write(self, message: bytes) -> None:
        """Waits while much is unsent. If the client takes none of it in time, the call ends."""
        if self.is_over:
            return
        connection, h2 = self._connection, self._connection.h2
        if not self._has_responded:
            self._has_responded = True
            h2.set_stream_priority(self.stream_id, _TAKES_TURNS)
            h2.send_response(self.stream_id, _RESPONSE_HEADERS)
        prefix = _PREFIX.pack(False, len(message))
        for part in (prefix, message) if len(message) > _MAX_UNSENT_BYTES else (prefix + message,):
            h2.send_data(self.stream_id, part)
        connection.flush_soon()
        if h2.queued_body_size(self.stream_id) > _MAX_UNSENT_BYTES:
            await self._drain()

    async def abort(self, code: grpc.StatusCode, details: str = "") -> NoReturn:
        self.finish(code, details)
        raise grpc.aio.AbortError(details)

    def finish(self, code: grpc.StatusCode = grpc.StatusCode.OK, details: str = "") -> None:
        """Sends the status, unless the call is over already."""
        if self.is_over:
            return
        self.is_over = True
        self._unread.clear()
        self._partial = None
        trailers = [_STATUSES[code], *self.trailers]
        if details:
            text = details.encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore")
            trailers.append((b"grpc-message", quote(text.strip(), _PRINTABLE).encode()))
        if self._has_responded:
            self._connection.h2.send_trailers(self.stream_id, trailers)
        else:
            headers = *_RESPONSE_HEADERS, *trailers
            self._connection.h2.send_response(self.stream_id, headers, end_stream=True)
        self._connection.on_finish(self)

    def cancel(self, code: grpc.StatusCode | None = None, details: str = "") -> None:
        """Stops the handler. Without `code`, the stream has closed and takes no status."""
        if self.is_over:
            return
        if code is not None:
            self.finish(code, details)
        self.is_over = True
        if self.task is not None:
            self.task.cancel()

    def _split(self, data: bytes) -> None:
        if not self._prefix and len(data) >= _PREFIX.size:
            is_compressed, size = _PREFIX.unpack_from(data)
            if len(data) == _PREFIX.size + size:
                return self._unread.append((is_compressed, data[_PREFIX.size :]))
        rest = memoryview(data)
        while rest:
            missing = _PREFIX.size - len(self._prefix)
            self._prefix, rest = self._prefix + rest[:missing], rest[missing:]
            if len(self._prefix) < _PREFIX.size:
                break
            is_compressed, size = _PREFIX.unpack(self._prefix)
            if size > MAX_TENSOR_BYTES:
                self._is_broken = True
                return self._unread.append(_too_large())
            body = self._partial = self._partial or io.BytesIO()
            rest = rest[body.write(rest[: size - body.tell()]) :]
            if body.tell() == size:
                self._unread.append((is_compressed, body.getvalue()))
                self._prefix, self._partial = b"", None
        return None

    async def _drain(self) -> None:
        connection = self._connection
        seconds, unsent, deadline = connection.client_timeout, -1, 0.0
        while not self.is_over:
            if (left := connection.h2.queued_body_size(self.stream_id)) <= _MAX_UNSENT_BYTES:
                return
            if left != unsent:
                unsent, deadline = left, connection.loop.time() + seconds
            try:
                async with asyncio.timeout_at(deadline):
                    await connection.flushed()
            except TimeoutError:
                logger.warning("Dropped a gRPC client that has read nothing for %g s", seconds)
                self.cancel(grpc.StatusCode.DEADLINE_EXCEEDED, "the client stopped reading")


def _inflated(payload: bytes, encoding: bytes) -> bytes:
    if encoding not in _WINDOW_BITS:
        raise RequestError("a compressed message needs the grpc-encoding gzip or deflate")
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        message = inflater.decompress(payload, MAX_TENSOR_BYTES + 1)
    except zlib.error as error:
        raise RequestError(f"the message cannot be decompressed: {error}") from None
    if len(message) > MAX_TENSOR_BYTES:
        raise _too_large()
    if not inflater.eof or inflater.unused_data:
        raise RequestError(f"the message is not one whole {encoding.decode()} stream")
    return message


def _too_large() -> TooLargeError:
    return TooLargeError(f"the message is larger than the limit of {MAX_TENSOR_BYTES} bytes")
