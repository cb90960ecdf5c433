"""`grpc.health.v1.Health`, with the services that the picker's protocol names."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

# On the wire, a request is one string and a response one number, each in field 1, like these.
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from stoker.router.gateway.protos import SERVICE
from stoker.server.grpc_server import describe_failure

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_SECONDS = 0.2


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
