"""HTTP responses that stop their work when the client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from stoker.protocol.generator import Route

Respond = Callable[[Response], Awaitable[None]]

WORKER_HEADER = "x-stoker-worker"
MATCHED_TOKENS_HEADER = "x-stoker-matched-tokens"
KEEP_ALIVE_SECONDS = 5

_COMMENT = b": keep-alive\n\n"
_encode = msgspec.json.Encoder().encode


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def route_headers(route: Route) -> dict[str, str]:
    return {WORKER_HEADER: route.worker, MATCHED_TOKENS_HEADER: str(route.matched_tokens)}


def data_event(body: object) -> bytes:
    return b"data: " + _encode(body) + b"\n\n"


def named_event(name: str, fields: Mapping[str, object]) -> bytes:
    return f"event: {name}\n".encode() + data_event({"type": name, **fields})


class EventStream(StreamingResponse):
    """A stream inside an Exchange, which does the watching for a disconnect."""

    def __init__(self, events: AsyncIterator[bytes], media_type: str = "text/event-stream") -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.media_type != "text/event-stream":
            await self.stream_response(send)
            return
        last_sent_at = time.monotonic()

        async def noting(message: Message) -> None:
            nonlocal last_sent_at
            last_sent_at = time.monotonic()
            if message["type"] == "http.response.body" and not message.get("more_body"):
                keeper.cancel()
            await send(message)

        async def keep_alive() -> None:
            """Proxies and clients give up on a line that is silent through a long prefill."""
            while True:
                await asyncio.sleep(last_sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= last_sent_at + KEEP_ALIVE_SECONDS:
                    await noting(
                        {"type": "http.response.body", "body": _COMMENT, "more_body": True}
                    )

        keeper = asyncio.ensure_future(keep_alive())
        try:
            await self.stream_response(noting)
        finally:
            keeper.cancel()


class Exchange(Response):
    """Runs `answer`, which sends one response, and cancels it if the client disconnects.

    Whatever `answer` holds in a `with` block is thus released however the request ends. An error
    that it raises before responding reaches the app's error handlers.
    """

    def __init__(self, answer: Callable[[Respond], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.ensure_future(self._answer(lambda reply: reply(scope, receive, send)))
        watch = asyncio.ensure_future(disconnected())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()
            del work  # it holds its error, whose traceback holds this frame and the request
