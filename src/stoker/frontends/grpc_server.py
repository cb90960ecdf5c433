"""A gRPC server on the running event loop, with the API key and the errors of the HTTP one."""

import ctypes
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stoker.core.errors import RequestError, StokerError
from stoker.core.predictor import MAX_TENSOR_BYTES
from stoker.core.server_config import ServerConfig
from stoker.frontends.errors import describe_error
from stoker.frontends.guards import KEY_PROBLEM, ApiKeys
from stoker.kserve.protos import GRPC_CODES, SERVICE

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 6  # a little past the moment at which the requests that remain are failed
_TRIM_BYTES = 2**24
_OPEN_METHODS = (f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady")
_HEALTH_SERVICE = "/grpc.health.v1.Health/"


def is_health_method(method: str) -> bool:
    """These need no key, and answer during a shutdown."""
    return method in _OPEN_METHODS or method.startswith(_HEALTH_SERVICE)


def describe_failure(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT, "the message is malformed"
    if not isinstance(error, StokerError):
        logger.exception("A gRPC call failed")
    status, body = describe_error(error)
    return GRPC_CODES.get(status, grpc.StatusCode.INTERNAL), body["error"]["message"]


def unary_bytes(handle: Callable[[bytes], Awaitable[bytes]]) -> Any:
    """The same on the wire as a unary method, whose request gRPC would hold to the end."""

    async def run(requests: Any, context: Any) -> Any:
        try:
            return await handle(await _read(context))
        except Exception as error:
            failure = describe_failure(error)
        return await context.abort(*failure)

    return grpc.stream_unary_rpc_method_handler(run)


async def _read(context: Any) -> bytes:
    payload = await context.read()
    if not isinstance(payload, bytes):
        raise RequestError("the call holds no request")
    if len(payload) >= _TRIM_BYTES and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # gRPC has just freed two more copies, in small pieces that glibc would keep
    return payload


def unary(handle: Callable[[Any], Awaitable[Any]], request_type: Any) -> Any:
    async def run(payload: bytes) -> Any:
        return (await handle(request_type.FromString(payload))).SerializeToString()

    return unary_bytes(run)


class _RequireApiKey(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        metadata = dict(handler_call_details.invocation_metadata or ())
        is_open = is_health_method(handler_call_details.method)
        if is_open or self._keys.allow(metadata.get("authorization", "")):
            return await continuation(handler_call_details)

        async def refuse(requests: Any, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_PROBLEM)

        return grpc.stream_stream_rpc_method_handler(refuse)


@asynccontextmanager
async def serving_grpc(
    services: Sequence[grpc.GenericRpcHandler], config: ServerConfig
) -> AsyncIterator[str]:
    """Gives the address that it listens on."""
    host, port, api_keys = config.host, config.grpc_port, config.api_keys
    server = grpc.aio.server(
        handlers=services,
        interceptors=[_RequireApiKey(ApiKeys(api_keys))] if api_keys else [],
        # By default, a second server would share the port and take half of the calls.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_TENSOR_BYTES)],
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
        yield f"{address}:{port}"
    finally:
        await server.stop(_GRACE_SECONDS)
