"""uvicorn's protocol, with a response's head and body in one write, and an end to stalled clients.

Each write is a system call that wakes the client, which is much of what a small request costs.
"""

import asyncio
import json
import logging
import time
from http import HTTPStatus
from typing import Any, Literal

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.protocol.errors import TooLargeError
from stoker.server.middleware.request_log import Cause, log_refusal

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 2**16
MIN_BODY_RATE = 2**12  # bytes a second, over each timeout, which any modem manages

# Bytes a second, over all connections, of bodies that were refused. They are still read, since many
# clients read no answer until they have sent all.
_DISCARD_RATE = 2**27
_CHECKS = 4  # in one timeout. Counting checks, not seconds, a stalled server blames no client.
_TOO_LARGE = f"the request line and headers are larger than the limit of {MAX_HEAD_BYTES} bytes"

_Part = Literal["request", "head", "body"]


class HttpProtocol(HttpToolsProtocol):
    _discarded_until = 0.0  # when the last pause for a refused body ends, by time.monotonic

    def __init__(self, *args: Any, client_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout = client_timeout
        self._awaited: _Part | None = "request"
        self._num_held = 0  # bytes of a head or of trailers, which the parser keeps without limit
        self._num_fresh = 0  # bytes of a body, since it last counted as progress
        self._num_taken = 0  # bytes of responses, at the last check
        self._checks_unsent = self._checks_unread = 0

    @property
    def has_unread(self) -> bool:
        """Whether the client has yet to make room for something that was written."""
        return self.flow.write_paused or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: Any) -> None:
        corked: Any = _CorkedTransport(transport)
        self._corked = corked
        super().connection_made(corked)
        self._timer = self.loop.call_later(self._timeout / _CHECKS, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_held += len(data)
        super().data_received(data)
        if self._num_held > MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refuse(431, _TOO_LARGE)

    def send_400_response(self, msg: str) -> None:
        if self._num_held > MAX_HEAD_BYTES:
            self._refuse(431, _TOO_LARGE)
        else:
            super().send_400_response(msg)

    def on_message_begin(self) -> None:
        self._progress("head")  # which must then come whole within the time
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._num_held = len(self.url) + sum(len(name) + len(text) for name, text in self.headers)
        if self._num_held > MAX_HEAD_BYTES:
            raise TooLargeError(_TOO_LARGE)  # stops the parser, and leads to send_400_response
        self._progress("body")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_held = 0
        self._num_fresh += len(body)
        if self._num_fresh >= MIN_BODY_RATE * self._timeout:
            self._progress("body")
        if self.cycle.response_complete and len(body) >= MIN_BODY_RATE:
            self._pause_for(len(body) / _DISCARD_RATE)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._progress(None)
        super().on_message_complete()

    def _pause_for(self, seconds: float) -> None:
        """Stops reading for `seconds` beyond the pauses that other connections already serve."""
        now = time.monotonic()
        until = HttpProtocol._discarded_until = max(HttpProtocol._discarded_until, now) + seconds
        self.flow.pause_reading()
        self.loop.call_later(until - now, self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _progress(self, awaited: _Part | None) -> None:
        self._awaited = awaited
        self._num_held = self._num_fresh = self._checks_unsent = 0

    def _check_progress(self) -> None:
        self._timer = self.loop.call_later(self._timeout / _CHECKS, self._check_progress)
        num_taken = self._corked.num_written - self.transport.get_write_buffer_size()
        is_stalled = self.has_unread and num_taken == self._num_taken
        self._num_taken = num_taken
        self._checks_unread = self._checks_unread + 1 if is_stalled else 0
        is_awaited = self._awaited is not None and not self.flow.read_paused
        self._checks_unsent = self._checks_unsent + 1 if is_awaited else 0
        if self._checks_unread >= _CHECKS:
            logger.warning("Dropped a client that has read nothing for %g s", self._timeout)
            self.transport.abort()
        elif self._checks_unsent > _CHECKS and not self.transport.is_closing():
            pace = f"brought under {MIN_BODY_RATE} bytes a second" if self._num_fresh else "stalled"
            self._refuse(408, f"the request {pace} for {self._timeout:g} s")

    def _refuse(self, status: int, message: str) -> None:
        """Closes the connection, with an error unless it would land inside another response."""
        cycle = self.cycle
        if self._awaited == "body":
            may_answer = not cycle.response_started and not self.pipeline
        else:
            may_answer = self._awaited == "head" and (cycle is None or cycle.response_complete)
        if may_answer:
            log_refusal("a request", status, Cause())
            error = {"message": message, "type": "invalid_request_error"}
            body = json.dumps({"error": error | {"param": None, "code": None}})
            self.transport.write(
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()


class _CorkedTransport:
    """Holds a head back until the next write, or else the event loop's next turn."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._head = b""
        self.is_closing = transport.is_closing
        self.num_written = 0  # bytes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self.num_written += len(data)
        if not self._head and data[:12] == b"HTTP/1.1 200":
            self._head = data
            self._loop.call_soon(self._flush)
        else:
            head, self._head = self._head, b""
            self._transport.write(head + data if head else data)

    def write_now(self, data: bytes) -> None:
        """For a whole response, when no head is held."""
        self.num_written += len(data)
        self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")
