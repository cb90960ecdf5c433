"""The routes through which a router uses a worker: its status, generation and KV events."""

import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from hashlib import sha256

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.errors import StokerError, UnavailableError, http_status
from stoker.protocol.keep_alive import parse_keep_alive
from stoker.protocol.model_host import ModelHost
from stoker.protocol.outputs import Delta
from stoker.protocol.predictor import Predictor
from stoker.protocol.stored import PullProgress
from stoker.protocol.worker_protocol import (
    ModelQuery,
    Output,
    PullOutput,
    RoutableWorker,
    WorkerStatus,
    frame,
)
from stoker.server.http_responses import (
    CancellableResponse,
    EventStream,
    Respond,
    json_response,
    load_headers,
)
from stoker.server.json_routes import JsonRoute, process_body
from stoker.version import VERSION

_BINARY = "application/octet-stream"

_encode = msgspec.msgpack.Encoder().encode


def status_route(worker: RoutableWorker | None, predictor: Predictor | None) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    instance = uuid.uuid4().hex

    @router.get(protocol.STATUS_PATH)
    async def status() -> Response:
        """Tells a router this worker's version, models and load."""
        own = {"version": VERSION, "instance": instance}
        if predictor is not None:
            predictor.check_health()
            own["tensor_models"] = sha256(_encode(predictor.states())).hexdigest()
        language = await worker.status() if worker else WorkerStatus([])
        return json_response(msgspec.structs.replace(language, **own))

    return router


def generation_routes(worker: RoutableWorker) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, include_in_schema=False)

    @router.post(protocol.GENERATE_PATH)
    async def generate(http_request: Request) -> Response:
        """Streams a generation to a router, in Stoker's binary format."""
        fields = await http_request.json()
        request = await process_body(lambda: protocol.decode_request(fields))

        async def run(respond: Respond) -> None:
            async with worker.generate(request) as generation:
                response = EventStream(_outputs(generation.deltas), _BINARY)
                response.headers.update(load_headers(generation.load_seconds))
                await respond(response)

        return CancellableResponse(run)

    @router.get(protocol.TOKENIZER_PATH)
    async def tokenizer(model: str | None = None) -> Response:
        """Gives a router a model's tokenizer and chat template."""
        exported = await worker.export_tokenizer(model)
        return Response(exported, media_type=_BINARY)

    @router.get(protocol.EVENTS_PATH)
    async def kv_events(model: str | None = None) -> Response:
        """Streams a model's KV cache events to a router."""
        batches = worker.language_model(model).kv_events()

        async def run(respond: Respond) -> None:
            async with aclosing(batches):
                await respond(EventStream((frame(batch) async for batch in batches), _BINARY))

        return CancellableResponse(run)

    @router.get("/kv_event_sources")
    async def kv_event_sources(model: str | None = None) -> Response:
        """Lists the ZeroMQ endpoints at which a model's KV cache events are published."""
        return json_response(worker.language_model(model).kv_event_sources())

    return router


def model_host_routes(host: ModelHost) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, include_in_schema=False)

    @router.get(protocol.STORED_PATH)
    async def stored() -> Response:
        """Lists for a router the models that can be served, loaded or not."""
        return json_response(await host.stored())

    @router.get(protocol.LOADED_PATH)
    async def loaded() -> Response:
        """Lists for a router the loaded models, with their memory and expiry."""
        return json_response(await host.loaded())

    @router.get(protocol.DESCRIBE_PATH)
    async def describe(model: str = "") -> Response:
        """Gives a router a model's template and capabilities, without loading it."""
        return json_response(await host.describe(model))

    @router.post(protocol.LOAD_PATH)
    async def load(request: Request) -> Response:
        """Loads or unloads a model for a router."""
        query = protocol.decode_body(await request.json(), ModelQuery)

        async def run(respond: Respond) -> None:
            seconds = await host.load(query.model, parse_keep_alive(query.keep_alive))
            await respond(json_response(seconds))

        return CancellableResponse(run)

    @router.post(protocol.PULL_PATH)
    async def pull(request: Request) -> Response:
        """Downloads a model for a router, with --allow-pull, and streams the progress."""
        query = protocol.decode_body(await request.json(), ModelQuery)

        async def run(respond: Respond) -> None:
            async with aclosing(host.pull(query.model)) as events:
                await respond(EventStream(_pull_outputs(events), _BINARY))

        return CancellableResponse(run)

    return router


async def _pull_outputs(events: AsyncIterator[PullProgress]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield frame(_encode(PullOutput(event)))
    except StokerError as error:
        yield frame(_encode(PullOutput(status=http_status(error), error=str(error))))


async def _outputs(deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
    try:
        async for delta in deltas:
            yield frame(_encode(Output(delta)))
    except StokerError as error:
        failure = Output(error=str(error), may_retry=isinstance(error, UnavailableError))
        yield frame(_encode(failure))
