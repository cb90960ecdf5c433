"""The routes through which routers use a worker."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from hashlib import sha256

import msgspec
from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.errors import (
    OverloadedError,
    RequestError,
    StokerError,
    UnavailableError,
    http_status,
)
from stoker.protocol.outputs import Delta
from stoker.protocol.packets import PacketReader, encode_packet, in_pieces
from stoker.protocol.predictor import MAX_TENSOR_BYTES, Predictor
from stoker.protocol.worker_protocol import (
    Output,
    RoutableWorker,
    TensorOutput,
    TensorQuery,
    WorkerStatus,
    frame,
)
from stoker.server.json_routes import JsonRoute, over_body
from stoker.server.responses import EventStream, Exchange, Respond, json_response
from stoker.version import VERSION

_BINARY = "application/octet-stream"

_encode = msgspec.msgpack.Encoder().encode


class _StatisticsQuery(BaseModel):
    name: str
    version: str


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


def tensor_routes(predictor: Predictor) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, include_in_schema=False)

    @router.post(protocol.INFER_PATH)
    async def infer(request: Request) -> Response:
        """Runs a tensor model for a router, in Stoker's binary format."""
        # A packet pads its tensors, so it is a little larger than the request that it came as.
        reader = PacketReader(TensorQuery, 2 * MAX_TENSOR_BYTES)
        query = None
        with suppress(ClientDisconnect):
            async for chunk in request.stream():
                query = next(reader.feed(chunk), query)
        if query is None:
            raise RequestError("the message is cut off")
        pieces = _tensor_outputs(predictor, query)

        async def run(respond: Respond) -> None:
            async with aclosing(pieces):
                first = await anext(pieces)  # so that a full queue is a status
                await respond(EventStream(_prefixed(first, pieces), _BINARY))

        return Exchange(run)

    @router.get(protocol.TENSOR_MODELS_PATH)
    async def tensor_models() -> Response:
        """Tells a router this worker's tensor models and their states."""
        return json_response(predictor.states())

    @router.post(protocol.STATISTICS_PATH)
    async def statistics(query: _StatisticsQuery) -> Response:
        """Tells a router a tensor model's statistics."""
        return json_response(await predictor.statistics(query.name, query.version))

    return router


def generation_routes(worker: RoutableWorker) -> APIRouter:
    router = APIRouter(route_class=JsonRoute, include_in_schema=False)

    @router.post(protocol.GENERATE_PATH)
    async def generate(http_request: Request) -> Response:
        """Streams a generation to a router, in Stoker's binary format."""
        fields = await http_request.json()
        request = await over_body(lambda: protocol.decode_request(fields))

        async def run(respond: Respond) -> None:
            async with worker.generate(request) as generation:
                await respond(EventStream(_outputs(generation.deltas), _BINARY))

        return Exchange(run)

    @router.get(protocol.TOKENIZER_PATH)
    async def tokenizer(model: str | None = None) -> Response:
        """Gives a router a model's tokenizer and chat template."""
        exported = await worker.language_model(model).export_tokenizer()
        return Response(exported, media_type=_BINARY)

    @router.get(protocol.EVENTS_PATH)
    async def kv_events(model: str | None = None) -> Response:
        """Streams a model's KV cache events to a router."""
        batches = worker.language_model(model).kv_events()

        async def run(respond: Respond) -> None:
            async with aclosing(batches):
                await respond(EventStream((frame(batch) async for batch in batches), _BINARY))

        return Exchange(run)

    @router.get("/kv_event_sources")
    async def kv_event_sources(model: str | None = None) -> Response:
        """Lists the ZeroMQ endpoints at which a model's KV cache events are published."""
        return json_response(worker.language_model(model).kv_event_sources())

    return router


async def _outputs(deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
    try:
        async for delta in deltas:
            yield frame(_encode(Output(delta)))
    except StokerError as error:
        failure = Output(error=str(error), may_retry=isinstance(error, UnavailableError))
        yield frame(_encode(failure))


async def _prefixed(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for piece in rest:
        yield piece


async def _tensor_outputs(predictor: Predictor, query: TensorQuery) -> AsyncGenerator[bytes, None]:
    last, has_responded = TensorOutput(), False
    try:
        if query.is_stream:
            async with aclosing(predictor.stream(query.request)) as responses:
                async for response in responses:
                    has_responded = True
                    for piece in in_pieces(encode_packet(TensorOutput(response))):
                        yield piece
        else:
            response = await predictor.infer(query.request)
            for piece in in_pieces(encode_packet(TensorOutput(response))):
                yield piece
    except StokerError as error:
        if isinstance(error, OverloadedError) and not has_responded:
            raise
        last = TensorOutput(status=http_status(error), error=str(error) or "the model failed")
    yield b"".join(encode_packet(last))
