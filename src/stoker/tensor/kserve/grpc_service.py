"""KServe's gRPC service, `inference.GRPCInferenceService`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf import json_format

from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import InferResponse
from stoker.server.grpc_server import KSERVE_SERVICE, describe_failure, unary, unary_bytes
from stoker.tensor.kserve import grpc_messages
from stoker.tensor.kserve.protos import FINAL_RESPONSE, WANTS_EMPTY_FINAL, config_pb, service_pb
from stoker.tensor.kserve.service import KServe

_MAX_STREAM_REQUESTS = 256  # in flight on one stream; more wait in the client


def kserve_service(service: KServe) -> grpc.GenericRpcHandler:
    predictor = service.predictor

    async def infer(payload: bytes) -> bytes:
        request = grpc_messages.read_unary_request(payload)
        del payload
        response = await predictor.infer(request)
        request.inputs.clear()  # before the outputs are copied
        return grpc_messages.write_response(request, response, streamed=False)

    def model_config(request: Any) -> object:
        config = predictor.info(request.name, request.version).config
        return service_pb.ModelConfigResponse(config=config_pb.ModelConfig.FromString(config))

    async def statistics(request: Any) -> object:
        return {"model_stats": await predictor.statistics(request.name, request.version)}

    async def load(request: Any) -> object:
        await service.load(request.model_name, request.parameters)
        return {}

    async def unload(request: Any) -> object:
        await service.unload(request.model_name, request.parameters["unload_dependents"].bool_param)
        return {}

    plain: dict[str, Callable[[Any], object]] = {
        "ServerLive": lambda request: {"live": service.is_live()},
        "ServerReady": lambda request: {"ready": service.is_ready()},
        "ModelReady": lambda request: {"ready": service.is_ready(request.name, request.version)},
        "ServerMetadata": lambda request: service.server_metadata(),
        "ModelMetadata": lambda request: service.model_metadata(request.name, request.version),
        "ModelConfig": model_config,
        "ModelStatistics": statistics,
        "RepositoryIndex": lambda request: {"models": service.index(request.ready)},
        "RepositoryModelLoad": load,
        "RepositoryModelUnload": unload,
    }
    methods = {name: _method(name, handle) for name, handle in plain.items()}
    methods["ModelInfer"] = unary_bytes(infer)

    async def stream(payloads: Any, context: Any) -> None:
        await _Stream(service, context).serve(payloads)

    methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(stream)
    return grpc.method_handlers_generic_handler(KSERVE_SERVICE, methods)


def _method(name: str, handle: Callable[[Any], object]) -> Any:
    """A unary method. `handle`, which may be async, returns the response or its fields."""

    async def answer(request: Any) -> Any:
        if isinstance(result := handle(request), Awaitable):
            result = await result
        if isinstance(result, dict):
            response = getattr(service_pb, f"{name}Response")()
            return json_format.ParseDict(result, response, ignore_unknown_fields=True)
        return result

    return unary(answer, getattr(service_pb, f"{name}Request"))


class _Stream:
    """One ModelStreamInfer call. Requests overlap, and a failure leaves the stream open."""

    def __init__(self, service: KServe, context: Any) -> None:
        self._service = service
        self._context = context
        self._writing = asyncio.Lock()
        self._slots = asyncio.Semaphore(_MAX_STREAM_REQUESTS)

    async def serve(self, payloads: AsyncIterator[bytes]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                async for payload in payloads:
                    await self._slots.acquire()
                    task = group.create_task(self._answer(payload))
                    task.add_done_callback(lambda _: self._slots.release())
        except* StokerError as errors:  # a message that cannot be read, which ends the stream
            raise errors.exceptions[0] from None

    async def _answer(self, payload: bytes) -> None:
        async with aclosing(self._messages(payload)) as messages:
            async for message in messages:
                async with self._writing:
                    await self._context.write(message)

    async def _messages(self, payload: bytes) -> AsyncGenerator[bytes, None]:
        request_id = ""
        try:
            message, raw = grpc_messages.parse_request(payload)
            request_id = message.id
            request = grpc_messages.read_request(message, raw)
            wants_end = request.parameters.pop(WANTS_EMPTY_FINAL, False)
            info = self._service.predictor.info(request.model, request.version)
            is_final = False
            async with aclosing(self._service.stream(request)) as responses:
                async for response in responses:
                    is_final = response.is_final or not info.is_decoupled
                    response.parameters = {**response.parameters, FINAL_RESPONSE: is_final}
                    yield grpc_messages.write_response(request, response, streamed=True)
            if wants_end and not is_final:
                end = InferResponse(info.version, {}, {FINAL_RESPONSE: True})
                yield grpc_messages.write_response(request, end, streamed=True)
        except Exception as error:
            failure = service_pb.ModelStreamInferResponse(error_message=describe_failure(error)[1])
            failure.infer_response.id = request_id
            failure.infer_response.parameters[FINAL_RESPONSE].bool_param = True
            yield failure.SerializeToString()
