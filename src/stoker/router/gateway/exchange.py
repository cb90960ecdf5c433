"""One HTTP request and its response, as a gateway shows them on one ext_proc stream."""

import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from urllib.parse import unquote

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.errors import OverloadedError, RequestError, TooLargeError
from stoker.router.gateway import messages
from stoker.router.gateway.parsing import depends_on_body, parse_request
from stoker.router.gateway.picker import Pick, Picker
from stoker.router.gateway.protos import BodyMode
from stoker.server.http_responses import NDJSON, route_headers
from stoker.server.middleware.uploads import BUDGET_BYTES, FREE_BYTES
from stoker.utils.lanes import off_loop_if_large
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

_CHUNK_BYTES = 2**16  # the most that Envoy recommends
_MODES_THAT_WAIT = (BodyMode.BUFFERED, BodyMode.BUFFERED_PARTIAL, BodyMode.FULL_DUPLEX_STREAMED)

# The Responses and Messages APIs open a stream with other events, before any token is computed.
_TOKEN_EVENT = re.compile(rb'"(?:choices|delta|done)":')
# In generated text, a quote is escaped, so these match only keys.
_COUNT = re.compile(
    rb'"(?:(cached_tokens|cache_read_input_tokens)|completion_tokens|output_tokens|eval_count)"'
    rb": ?(\d{1,9})\b"
)
_OVERLAP_BYTES = 64  # longer than any match, which a chunk may cut
_USAGE_BYTES = 2**16  # usage comes last, so the start of a larger chunk is not searched


class BodyBudget:
    """Bounds the bytes of the request bodies that wait for a pick, over all streams."""

    def __init__(self, limit: int = BUDGET_BYTES) -> None:
        self._left = limit

    def resize(self, old_bytes: int, new_bytes: int) -> None:
        """The start of each body is free, so that a small one passes when the budget is spent."""
        growth = max(new_bytes, FREE_BYTES) - max(old_bytes, FREE_BYTES)
        if growth > self._left:
            raise OverloadedError("too many request bodies are on their way in")
        self._left -= growth


class _ResponseWatcher:
    """Finds the first token and the usage in a response as it passes, keeping only a few bytes."""

    def __init__(self, pick: Pick, is_stream: bool) -> None:
        self._pick = pick
        self._is_stream = is_stream
        self._has_first_token = False
        self._tail = b""
        self._cached_tokens = self._output_tokens = 0

    def feed(self, data: bytes) -> None:
        data = self._tail + data[-_USAGE_BYTES:]
        self._tail = data[-_OVERLAP_BYTES:]
        if self._is_stream and not self._has_first_token and _TOKEN_EVENT.search(data):
            self._has_first_token = True
            self._pick.on_first_token()
        for is_cached, count in _COUNT.findall(data):
            if is_cached:
                self._cached_tokens = int(count)
            else:
                self._output_tokens = int(count)

    def end(self) -> None:
        self._pick.on_end(self._cached_tokens, self._output_tokens)


class Exchange:
    def __init__(
        self, picker: Picker, budget: BodyBudget, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        self.path = ""
        self._picker = picker
        self._budget = budget
        self._send = send
        self._method = ""
        # What the protocol prescribes, for a gateway that does not say.
        self._request_mode = self._response_mode = int(BodyMode.FULL_DUPLEX_STREAMED)
        self._subset: set[str] | None = None
        self._body = bytearray()
        self._stack = AsyncExitStack()
        self._pick: Pick | None = None
        self._response: _ResponseWatcher | None = None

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
                if self._response is not None:
                    self._response.feed(message.response_body.body)
                if message.response_body.end_of_stream:
                    self._end_response()
                await self._pass_on("response_body", message.response_body, self._response_mode)
            case phase:
                self._end_response()
                await self._send(messages.proceed(phase))

    async def close(self) -> None:
        self._drop_body()
        # Such a gateway gives no other sign of the end, and may not even show the headers.
        if self._response_mode == BodyMode.NONE and self._pick is not None:
            if self._response is None and await self._pick.on_response(200, None):
                self._response = _ResponseWatcher(self._pick, is_stream=False)
            self._end_response()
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
        _check_size(_int_or_zero(headers.get("content-length", "")))
        if self._request_mode != BodyMode.FULL_DUPLEX_STREAMED:
            await self._send(messages.proceed("request_headers"))

    async def _request_body(self, part: Any) -> None:
        if self._pick is not None:
            await self._pass_on("request_body", part, self._request_mode)
            return
        data = part.body
        _check_size(len(self._body) + len(data))
        self._budget.resize(len(self._body), len(self._body) + len(data))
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
        read = partial(parse_request, self._method, self.path, bytes(self._body))
        parsed = await off_loop_if_large(len(self._body), read)
        self._pick = await self._stack.enter_async_context(self._picker.pick(parsed, self._subset))
        return self._pick

    async def _response_headers(self, part: Any, served_by: str | None) -> None:
        headers, added = messages.headers_of(part), {}
        status = _int_or_zero(headers.get(":status", "")) or 200
        if self._pick is not None and (route := await self._pick.on_response(status, served_by)):
            is_stream = headers.get("content-type", "").startswith(("text/event-stream", NDJSON))
            self._response = _ResponseWatcher(self._pick, is_stream)
            added = route_headers(route)
        if part.end_of_stream:
            self._end_response()
        await self._send(messages.proceed("response_headers", added))

    async def _pass_on(self, phase: str, part: Any, mode: int) -> None:
        if mode == BodyMode.FULL_DUPLEX_STREAMED:
            await self._send(messages.chunk(phase, part.body, part.end_of_stream))
        else:
            await self._send(messages.proceed(phase))

    def _end_response(self) -> None:
        if self._response is not None:
            self._response.end()
            self._response = None

    def _drop_body(self) -> None:
        self._budget.resize(len(self._body), 0)
        self._body = bytearray()


def _int_or_zero(text: str) -> int:
    return int(text[:20]) if text.isdecimal() else 0


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise TooLargeError(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
