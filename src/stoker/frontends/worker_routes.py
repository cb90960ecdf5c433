"""The routes through which routers use a worker."""

from collections.abc import AsyncIterator
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response

from stoker.core import worker_protocol as protocol
from stoker.core.errors import StokerError, UnavailableError
from stoker.core.outputs import Delta
from stoker.core.worker_protocol import Output, RoutableWorker, frame
from stoker.frontends.guards import JsonRoute
from stoker.frontends.responses import EventStream, Exchange, Respond, json_response

_BINARY = "application/octet-stream"

_encode = msgspec.msgpack.Encoder().encode


def worker_routes(worker: RoutableWorker) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, include_in_schema=False)

    @router.post(protocol.GENERATE_PATH)
    async def generate(http_request: Request) -> Response:
        request = protocol.decode_request(await http_request.json())

        async def run(respond: Respond) -> None:
            async with worker.generate(request) as generation:
                await respond(EventStream(_outputs(generation.deltas), _BINARY))

        return Exchange(run)

    @router.get(protocol.STATUS_PATH)
    async def status() -> Response:
        return json_response(await worker.status())

    @router.get(protocol.TOKENIZER_PATH)
    async def tokenizer() -> Response:
        return Response(await worker.export_tokenizer(), media_type=_BINARY)

    @router.get(protocol.EVENTS_PATH)
    async def kv_events() -> Response:
        batches = worker.kv_events()

        async def run(respond: Respond) -> None:
            async with aclosing(batches):
                await respond(EventStream((frame(batch) async for batch in batches), _BINARY))

        return Exchange(run)

    @router.get("/kv_event_sources")
    async def kv_event_sources() -> Response:
        return json_response(worker.kv_event_sources())

    return router


async def _outputs(deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
    try:
        async for delta in deltas:
            yield frame(_encode(Output(delta)))
    except StokerError as error:
        failure = Output(error=str(error), may_retry=isinstance(error, UnavailableError))
        yield frame(_encode(failure))
