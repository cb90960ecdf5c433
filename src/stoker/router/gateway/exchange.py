"""One HTTP request and its response, as a gateway shows them on one ext_proc stream."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from urllib.parse import unquote

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.errors import OverloadedError, RequestError, TooLargeError
from stoker.router.gateway import messages
from stoker.router.gateway.answers import AnswerWatcher
from stoker.router.gateway.needs import depends_on_body, need_of
from stoker.router.gateway.picking import Pick, Picker
from stoker.router.gateway.protos import BodyMode
from stoker.server.responses import route_headers
from stoker.server.uploads import BUDGET_BYTES, FREE_BYTES
from stoker.utils.lanes import off_loop_if_large
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

_CHUNK_BYTES = 2**16  # the most that Envoy recommends
_MODES_THAT_WAIT = (BodyMode.BUFFERED, BodyMode.BUFFERED_PARTIAL, BodyMode.FULL_DUPLEX_STREAMED)


class HeldBytes:
    """Of the bodies that wait for a pick, on all streams."""

    def __init__(self, limit: int = BUDGET_BYTES) -> None:
        self._left = limit

    def take(self, count: int) -> None:
        if count > self._left:
            raise OverloadedError("too many request bodies are on their way in")
        self._left -= count

    def give_back(self, count: int) -> None:
        self._left += count


class Exchange:
    def __init__(
        self, picker: Picker, held: HeldBytes, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        self.path = ""
        self._picker = picker
        self._held = held
        self._send = send
        self._method = ""
        # What the protocol prescribes, for a gateway that does not say.
        self._request_mode = self._response_mode = int(BodyMode.FULL_DUPLEX_STREAMED)
        self._subset: set[str] | None = None
        self._body = bytearray()
        self._stack = AsyncExitStack()
        self._pick: Pick | None = None
        self._answer: AnswerWatcher | None = None

    async def handle(self, message: Any) -> None:
        """Raises StokerError if the request is to be refused."""
        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._response_mode = message.protocol_config.response_body_mode
        if (subset := messages.subset_of(message)) is not None:
            self._subset = subset
        match messages.phase_of(message):
            case "request_headers":
                await self._request_headers(message.request_headers)
            case "request_body":
                await self._request_body(message.request_body)
            case "request_trailers":
                await self._request_trailers()
            case "response_headers":
                await self._response_headers(message.response_headers, messages.served_by(message))
            case "response_body":
                if self._answer is not None:
                    self._answer.see(message.response_body.body)
                if message.response_body.end_of_stream:
                    self._end_answer()
                await self._pass_on("response_body", message.response_body, self._response_mode)
            case phase:
                self._end_answer()
                await self._send(messages.proceed(phase))

    async def close(self) -> None:
        self._drop_body()
        # Such a gateway gives no other sign of the end, and may not even show the headers.
        if self._response_mode == BodyMode.NONE and self._pick is not None:
            if self._answer is None and await self._pick.responded(200, None):
                self._answer = AnswerWatcher(self._pick, is_stream=False)
            self._end_answer()
        await self._stack.aclose()

    async def _request_headers(self, part: Any) -> None:
        if self._pick is not None:
            raise RequestError("a stream holds one request")
        headers = messages.headers_of(part)
        adopt_request_id(headers.get(REQUEST_ID_HEADER, ""))
        self._method = headers.get(":method", "POST")
        self.path = unquote(headers.get(":path", "").partition("?")[0])
        can_wait = self._request_mode in _MODES_THAT_WAIT and not part.end_of_stream
        if not (can_wait and depends_on_body(self._method, self.path)):
            await self._choose("request_headers")
            return
        _check_size(_number(headers.get("content-length", "")))
        if self._request_mode != BodyMode.FULL_DUPLEX_STREAMED:
            await self._send(messages.proceed("request_headers"))

    async def _request_body(self, part: Any) -> None:
        if self._pick is not None:
            await self._pass_on("request_body", part, self._request_mode)
            return
        data = part.body
        _check_size(len(self._body) + len(data))
        self._held.take(_counted(len(self._body) + len(data)) - _counted(len(self._body)))
        self._body += data
        if self._request_mode != BodyMode.FULL_DUPLEX_STREAMED:
            await self._choose("request_body")
        elif part.end_of_stream:
            await self._choose_and_return_body(is_last=True)

    async def _request_trailers(self) -> None:
        if self._pick is None and self._request_mode != BodyMode.FULL_DUPLEX_STREAMED:
            await self._choose("request_trailers")
            return
        if self._pick is None:
            await self._choose_and_return_body(is_last=False)
        await self._send(messages.proceed("request_trailers"))

    async def _choose(self, phase: str) -> None:
        await self._send(messages.destination(phase, await self._picked()))
        self._drop_body()

    async def _choose_and_return_body(self, is_last: bool) -> None:
        """In full duplex, the gateway holds the headers back until they are answered."""
        await self._send(messages.destination("request_headers", await self._picked()))
        size = len(self._body)
        for start in range(0, max(size, is_last), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            data = bytes(self._body[start:end])
            await self._send(messages.chunk("request_body", data, is_last and end >= size))
        self._drop_body()

    async def _picked(self) -> Pick:
        read = partial(need_of, self._method, self.path, bytes(self._body))
        need = await off_loop_if_large(len(self._body), read)
        self._pick = await self._stack.enter_async_context(self._picker.pick(need, self._subset))
        return self._pick

    async def _response_headers(self, part: Any, served_by: str | None) -> None:
        headers, added = messages.headers_of(part), {}
        status = _number(headers.get(":status", "")) or 200
        if self._pick is not None and (route := await self._pick.responded(status, served_by)):
            is_stream = headers.get("content-type", "").startswith("text/event-stream")
            self._answer = AnswerWatcher(self._pick, is_stream)
            added = route_headers(route)
        if part.end_of_stream:
            self._end_answer()
        await self._send(messages.proceed("response_headers", added))

    async def _pass_on(self, phase: str, part: Any, mode: int) -> None:
        if mode == BodyMode.FULL_DUPLEX_STREAMED:
            await self._send(messages.chunk(phase, part.body, part.end_of_stream))
        else:
            await self._send(messages.proceed(phase))

    def _end_answer(self) -> None:
        if self._answer is not None:
            self._answer.end()
            self._answer = None

    def _drop_body(self) -> None:
        self._held.give_back(_counted(len(self._body)))
        self._body = bytearray()


def _counted(num_bytes: int) -> int:
    """So that a small body passes when the budget is spent."""
    return max(num_bytes - FREE_BYTES, 0)


def _number(text: str) -> int:
    """0 unless it is one."""
    return int(text[:20]) if text.isdecimal() else 0


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise TooLargeError(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
