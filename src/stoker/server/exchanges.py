"""Answers a generation request, whole or streamed, in any API's form."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from starlette.responses import Response

from stoker.protocol.generator import Generation, Generator
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest
from stoker.server.responses import EventStream, Exchange, Respond, json_response, route_headers


class Answer(Protocol):
    async def whole(self, deltas: AsyncIterator[Delta]) -> object: ...

    def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        """A failure is an event too."""


def exchange(generator: Generator, request: GenerationRequest, answer: Answer) -> Response:
    return answer_with(lambda: generator.generate(request), request.stream, answer)


def answer_with(
    start: Callable[[], AbstractAsyncContextManager[Generation]], is_streamed: bool, answer: Answer
) -> Response:
    async def run(respond: Respond) -> None:
        async with start() as generation:
            response = (
                EventStream(answer.events(generation.deltas))
                if is_streamed
                else json_response(await answer.whole(generation.deltas))
            )
            if route := generation.route:
                response.headers.update(route_headers(route))
            await respond(response)

    return Exchange(run)
