"""A gRPC server on the running event loop, with the API key and the errors of the HTTP one."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stoker.core.errors import StokerError
from stoker.frontends.errors import describe_error
from stoker.frontends.guards import KEY_PROBLEM, MAX_BODY_BYTES, ApiKeys

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    503: grpc.StatusCode.UNAVAILABLE,
}


def unary(handle: Callable[[Any], Awaitable[Any]], request_type: Any) -> Any:
    async def run(payload: bytes, context: Any) -> Any:
        try:
            return (await handle(request_type.FromString(payload))).SerializeToString()
        except DecodeError:
            code, message = _CODES[400], "the message is malformed"
        except Exception as error:
            if not isinstance(error, StokerError):
                logger.exception("A gRPC call failed")
            status, body = describe_error(error)
            code, message = _CODES.get(status, grpc.StatusCode.INTERNAL), body["error"]["message"]
        return await context.abort(code, message)

    return grpc.unary_unary_rpc_method_handler(run)


class _RequireApiKey(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        metadata = dict(handler_call_details.invocation_metadata or ())
        if self._keys.allow(metadata.get("authorization", "")):
            return await continuation(handler_call_details)

        async def refuse(requests: Any, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_PROBLEM)

        return grpc.stream_stream_rpc_method_handler(refuse)


@asynccontextmanager
async def serving_grpc(
    services: Sequence[grpc.GenericRpcHandler], host: str, port: int, api_keys: Sequence[str]
) -> AsyncIterator[None]:
    server = grpc.aio.server(
        handlers=services,
        interceptors=[_RequireApiKey(ApiKeys(api_keys))] if api_keys else [],
        # By default, a second server would share the port and take half of the calls.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)],
    )
    address = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{address}:{port}")
    except RuntimeError:
        raise StokerError(
            f"cannot listen on {address}:{port} for gRPC; choose another with --grpc-port"
        ) from None
    await server.start()
    logger.info("Listening for gRPC at %s:%d", address, port)
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)
