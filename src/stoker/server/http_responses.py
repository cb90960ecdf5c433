"""JSON and streamed responses, and those that cancel their work when the client disconnects."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from stoker.protocol.generator import Generation, Route
from stoker.protocol.outputs import Delta, Usage
from stoker.protocol.worker_protocol import LOAD_SECONDS_HEADER

Respond = Callable[[Response], Awaitable[None]]

WORKER_HEADER = "x-stoker-worker"
MATCHED_TOKENS_HEADER = "x-stoker-matched-tokens"
KEEP_ALIVE_SECONDS = 5
NDJSON = "application/x-ndjson"

_COMMENT = b": keep-alive\n\n"
_encode = msgspec.json.Encoder().encode


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def route_headers(route: Route) -> dict[str, str]:
    return {WORKER_HEADER: route.worker, MATCHED_TOKENS_HEADER: str(route.matched_tokens)}


def load_headers(seconds: float) -> dict[str, str]:
    return {LOAD_SECONDS_HEADER: f"{seconds:.6f}"} if seconds else {}


def data_event(body: object) -> bytes:
    return b"data: " + _encode(body) + b"\n\n"


def json_line(body: object) -> bytes:
    return _encode(body) + b"\n"


def named_event(name: str, fields: Mapping[str, object]) -> bytes:
    return f"event: {name}\n".encode() + data_event({"type": name, **fields})


class EventStream(StreamingResponse):
    """A streamed response, for use in a `CancellableResponse`, which watches for a disconnect."""

    def __init__(self, events: AsyncIterator[bytes], media_type: str = "text/event-stream") -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.media_type != "text/event-stream":
            await self.stream_response(send)
            return
        last_sent_at = time.monotonic()

        async def send_and_time(message: Message) -> None:
            nonlocal last_sent_at
            last_sent_at = time.monotonic()
            if message["type"] == "http.response.body" and not message.get("more_body"):
                keep_alive_task.cancel()
            await send(message)

        async def keep_alive() -> None:
            """Proxies and clients give up on a stream that is silent through a long prefill."""
            while True:
                await asyncio.sleep(last_sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= last_sent_at + KEEP_ALIVE_SECONDS:
                    await send_and_time(
                        {"type": "http.response.body", "body": _COMMENT, "more_body": True}
                    )

        keep_alive_task = asyncio.ensure_future(keep_alive())
        try:
            await self.stream_response(send_and_time)
        finally:
            keep_alive_task.cancel()


class CancellableResponse(Response):
    """Runs `handler`, which sends one response, and cancels it if the client disconnects.

    Whatever `handler` holds in a `with` block is thus released however the request ends. An error
    that it raises before responding reaches the app's error handlers.
    """

    def __init__(self, handler: Callable[[Respond], Awaitable[None]]) -> None:
        super().__init__()
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.ensure_future(self._handler(lambda reply: reply(scope, receive, send)))
        watch = asyncio.ensure_future(disconnected())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()
            del work  # it holds its error, whose traceback holds this frame and the request


class ResponseWriter(Protocol):
    """Puts one request's deltas in an API's form. Each generating API has one."""

    async def full_response(self, deltas: AsyncIterator[Delta]) -> object: ...

    def stream_events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        """The status has been sent by then, so a failure is an event too."""


def generation_response(
    start: Callable[[], AbstractAsyncContextManager[Generation]],
    is_streamed: bool,
    writer: ResponseWriter,
    stream_type: str = "text/event-stream",
) -> Response:
    async def run(respond: Respond) -> None:
        async with start() as generation:
            response = (
                EventStream(writer.stream_events(generation.deltas), stream_type)
                if is_streamed
                else json_response(await writer.full_response(generation.deltas))
            )
            if route := generation.route:
                response.headers.update(route_headers(route))
            response.headers.update(load_headers(generation.load_seconds))
            await respond(response)

    return CancellableResponse(run)


class UsageCounter:
    """Counts a request's tokens from its deltas, unless another server reports its own count."""

    def __init__(self, num_choices: int = 1) -> None:
        self._num_choices = num_choices  # for each prompt, which counts once
        self.usage = self._counted = Usage()

    def add(self, delta: Delta) -> None:
        self._counted.completion_tokens += len(delta.token_ids)
        if delta.prompt is not None and delta.index % self._num_choices == 0:
            self._counted.prompt_tokens += len(delta.prompt.token_ids)
            self._counted.cached_tokens += delta.prompt.num_cached_tokens
        self.usage = delta.usage or self.usage
