"""HTTP responses that stop their work when the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

Respond = Callable[[Response], Awaitable[None]]

_encode = msgspec.json.Encoder().encode


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def data_event(body: object) -> bytes:
    return b"data: " + _encode(body) + b"\n\n"


class EventStream(StreamingResponse):
    """A stream inside an Exchange, which does the watching for a disconnect."""

    def __init__(self, events: AsyncIterator[bytes], media_type: str = "text/event-stream") -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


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
