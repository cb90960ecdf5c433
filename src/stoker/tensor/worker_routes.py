"""The routes through which a router uses a worker's tensor models."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.errors import OverloadedError, RequestError, StokerError, http_status
from stoker.protocol.packets import PacketReader, encode_packet, in_pieces
from stoker.protocol.predictor import MAX_TENSOR_BYTES, Predictor
from stoker.protocol.worker_protocol import TensorOutput, TensorQuery
from stoker.server.http_responses import CancellableResponse, EventStream, Respond, json_response
from stoker.server.json_routes import JsonRoute

_BINARY = "application/octet-stream"


class _StatisticsQuery(BaseModel):
    name: str
    version: str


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

        return CancellableResponse(run)

    @router.get(protocol.TENSOR_MODELS_PATH)
    async def tensor_models() -> Response:
        """Tells a router this worker's tensor models and their states."""
        return json_response(predictor.states())

    @router.post(protocol.STATISTICS_PATH)
    async def statistics(query: _StatisticsQuery) -> Response:
        """Tells a router a tensor model's statistics."""
        return json_response(await predictor.statistics(query.name, query.version))

    return router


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
