"""A short way for a connection's small requests that repeat, past the parser, ASGI and middleware.

A route may offer a `Shortcut` as it answers. That then holds for the connection's requests whose
head is the same, byte for byte, but for the values of its lengths and ids. The parser and the
middleware would treat each as they did the first, since keys and origins are fixed while a server
runs. Any other request goes the usual way, and so does every request in a shutdown.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextvars import Context
from http import HTTPStatus
from typing import Any, NamedTuple, cast

from starlette.types import Scope

from stoker.protocol.datatypes import Buffer
from stoker.protocol.packets import PIECE_BYTES, in_pieces
from stoker.server.http_protocol import HttpProtocol
from stoker.server.middleware import request_log
from stoker.server.middleware.health import Health
from stoker.server.middleware.uploads import FREE_BYTES
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

_SCOPE_KEY = "stoker.shortcut"
_MAX_HEAD_BYTES = 2**12

Headers = dict[bytes, bytes]
Reply = tuple[int, list[tuple[bytes, bytes]], list[Buffer]]  # a status, headers and a body's parts

_REQUEST_ID = REQUEST_ID_HEADER.encode()
_VARYING_NAMES = re.compile(
    rb"(?i)\n(content-length|inference-header-content-length|x-request-id|traceparent):"
)
_VARYING = re.compile(_VARYING_NAMES.pattern + rb" ([0-9a-z-]{1,128})(?=\r)")
# With these, a request takes more than reading a body of a known length, or a response has more.
_SPECIAL = {b"content-encoding", b"expect", b"origin", b"transfer-encoding", b"upgrade"}
_STATUS_LINES = {each.value: f"HTTP/1.1 {each} {each.phrase}\r\n".encode() for each in HTTPStatus}


class Shortcut(NamedTuple):
    # Takes the headers that vary, and the body. It logs its own refusals, and raises nothing.
    answer: Callable[[Headers, bytes], Awaitable[Reply]]
    health: Health


def offer(scope: Scope, shortcut: Shortcut) -> None:
    is_logged = request_log.logger.isEnabledFor(logging.DEBUG)  # each request, by the middleware
    if not is_logged and _SPECIAL.isdisjoint(name for name, _ in scope["headers"]):
        scope[_SCOPE_KEY] = shortcut


class _Template:
    """The head of a request that was offered a shortcut. A head ends with one line break."""

    def __init__(self, head: bytes, shortcut: Shortcut) -> None:
        self.answer, self.health = shortcut
        parts = _VARYING.split(head)  # fixed text, and then a name, a value and fixed text, ...
        self._names = [name.lower() for name in parts[1::3]]
        del parts[2::3]
        self._fixed = parts
        # Such as one with spaces, which would pass for fixed text and never reach the route.
        self._has_odd_value = len(_VARYING_NAMES.findall(head)) > len(self._names)
        self._last: tuple[bytes, tuple[Headers, int]] | None = None

    def match(self, head: bytes) -> tuple[Headers, int] | None:
        """The headers that vary and the body's length, if the request may take the shortcut."""
        if self._last is not None and self._last[0] == head:
            return self._last[1]
        parts = _VARYING.split(head)
        values = parts[2::3]
        del parts[2::3]
        if parts != self._fixed or self._has_odd_value:
            return None
        headers = dict(zip(self._names, values, strict=True))
        length = headers.get(b"content-length", b"")
        if len(headers) < len(values) or not length.isdigit() or int(length) > FREE_BYTES:
            return None
        self._last = head, (headers, int(length))
        return self._last[1]


class ShortcutProtocol(HttpProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._template: _Template | None = None
        self._head: bytes | None = None  # that the read which is being parsed begins with
        self._latest: tuple[bytes | None, Any] = None, None  # a parsed request's head and scope
        self._held = b""  # a request that lacks some of its body, or what came during an answer
        self._answering: asyncio.Task[None] | None = None
        self._was_used = False  # since the keep-alive timer was set

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()  # after a reset, uvicorn leaves the timer running
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._answering is not None:
            self._held += data
            self.flow.pause_reading()
            return
        may_hold = not self._held
        data, self._held = self._held + data, b""
        is_idle = self._awaited in (None, "request") and not self.pipeline
        is_idle = is_idle and (self.cycle is None or self.cycle.response_complete)
        end = data.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES) if is_idle else -1
        head, template = data[: end + 2] if end > 0 else None, self._template
        if head and template and self._is_open(template) and (found := template.match(head)):
            (headers, length), body = found, data[end + 4 :]
            if len(body) == length:
                template.health.num_running += 1
                answer = self._answer(template, headers, body)
                self._answering = self.loop.create_task(answer, context=Context())
                return
            if len(body) < length and may_hold:  # many clients write the head and the body apart
                self._held = data
                return
        self._parse(data, head)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        # Only the first request of a read can have the head that the read begins with.
        self._latest, self._head = (self._head, self.scope), None

    def on_response_complete(self) -> None:
        head, scope = self._latest
        if head and self.cycle.scope is scope and (shortcut := cast(Scope, scope).get(_SCOPE_KEY)):
            self._template = _Template(head, shortcut)
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        """The shortcut leaves the timer running, since setting one is much of a request's work."""
        if self._was_used or self._answering or self._held:
            self._was_used = False
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            super().timeout_keep_alive_handler()

    def _check_progress(self) -> None:
        if (
            self._held and self._answering is None and not self.transport.is_closing()
        ):  # from here on, a stall is timed as usual
            data, self._held = self._held, b""
            self._parse(data, None)
        super()._check_progress()

    def _parse(self, data: bytes, head: bytes | None) -> None:
        self._head = head
        super().data_received(data)
        self._head = None

    def _is_open(self, template: _Template) -> bool:
        return not (template.health.is_draining or self.flow.write_paused)

    async def _answer(self, template: _Template, given: Headers, body: bytes) -> None:
        transport = self.transport
        try:
            request_id = adopt_request_id(given.get(_REQUEST_ID, b"").decode())
            status, headers, parts = await template.answer(given, body)
            headers.append((_REQUEST_ID, request_id.encode()))
            head = [_STATUS_LINES[status], *[b"%b: %b\r\n" % pair for pair in headers], b"\r\n"]
            if sum(map(len, parts)) <= PIECE_BYTES:
                if not transport.is_closing():
                    self._corked.write_now(b"".join(head + parts))
            else:
                for piece in in_pieces([b"".join(head), *parts]):
                    if self.flow.write_paused:
                        await self.flow.drain()
                    if transport.is_closing():
                        break
                    self._corked.write_now(piece)
        except BaseException:
            transport.abort()
            raise
        finally:
            template.health.num_running -= 1
            self._answering, self._was_used = None, True
        if self._held and not transport.is_closing():
            data, self._held = self._held, b""
            self.flow.resume_reading()
            Context().run(self.data_received, data)
