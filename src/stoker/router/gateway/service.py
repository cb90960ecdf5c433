"""The picker's gRPC services: Envoy's `ExternalProcessor`, and `grpc.health.v1.Health`."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

# On the wire, a request is one string and a response one number, each in field 1, like these.
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from stoker.protocol.errors import StokerError, http_status
from stoker.router.gateway import messages
from stoker.router.gateway.exchange import BodyBudget, Exchange
from stoker.router.gateway.picker import Picker
from stoker.router.gateway.protos import SERVICE, ProcessingRequest
from stoker.server.grpc_server import describe_failure, log_grpc_refusal

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_SECONDS = 0.2


def picker_service(picker: Picker) -> grpc.GenericRpcHandler:
    budget = BodyBudget()

    async def process(requests: Any, context: Any) -> None:
        async def send(reply: Any) -> None:
            await context.write(reply.SerializeToString())

        exchange = Exchange(picker, budget, send)
        try:
            while isinstance(payload := await context.read(), bytes):
                await exchange.handle(ProcessingRequest.FromString(payload))
        except StokerError as error:
            log_grpc_refusal(error, http_status(error))
            await send(messages.error_reply(error, exchange.path))
        except grpc.aio.BaseError:
            pass  # the gateway has broken the stream
        except Exception as error:
            await context.abort(*describe_failure(error))
        finally:
            await exchange.close()

    methods: dict[str, Any] = {"Process": grpc.stream_stream_rpc_method_handler(process)}
    return grpc.method_handlers_generic_handler(SERVICE, methods)


def health_service(is_ready: Callable[[], bool]) -> grpc.GenericRpcHandler:
    def status(service: str) -> int:
        if service == "liveness":
            return _SERVING
        if service in ("", "readiness", SERVICE):
            return _SERVING if is_ready() else _NOT_SERVING
        return _SERVICE_UNKNOWN

    async def named(payload: bytes, context: Any) -> str:
        try:
            return StringValue.FromString(payload).value
        except DecodeError as error:
            await context.abort(*describe_failure(error))
            raise

    async def check(payload: bytes, context: Any) -> bytes:
        if (value := status(await named(payload, context))) == _SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return Int32Value(value=value).SerializeToString()

    async def watch(payload: bytes, context: Any) -> None:
        service, last = await named(payload, context), None
        while True:
            if (value := status(service)) != last:
                await context.write(Int32Value(value=(last := value)).SerializeToString())
            await asyncio.sleep(_WATCH_SECONDS)

    methods: dict[str, Any] = {
        "Check": grpc.unary_unary_rpc_method_handler(check),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
