"""A gRPC server on the running event loop, with the API key and the errors of the HTTP one."""

import asyncio
import ctypes
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stoker.core.errors import RequestError, StokerError, UnavailableError
from stoker.core.logs import REQUEST_ID_HEADER, adopt_request_id
from stoker.core.predictor import MAX_TENSOR_BYTES
from stoker.core.server_config import ServerConfig
from stoker.frontends.errors import describe_error
from stoker.frontends.guards import KEY_PROBLEM, ApiKeys
from stoker.frontends.tls import read_pems
from stoker.frontends.vitals import Vitals
from stoker.kserve.protos import GRPC_CODES, SERVICE

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1  # after the grace period, when the requests that remain have been failed
_TRIM_BYTES = 2**24
_OPEN_METHODS = (f"/{SERVICE}/ServerLive", f"/{SERVICE}/ServerReady")
_SHARED_STREAM = f"/{SERVICE}/ModelStreamInfer"  # stays open when idle; KServe counts its requests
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
        given = dict(context.invocation_metadata() or ()).get(REQUEST_ID_HEADER, "")
        context.set_trailing_metadata(((REQUEST_ID_HEADER, adopt_request_id(given)),))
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
        return _refusal(grpc.StatusCode.UNAUTHENTICATED, KEY_PROBLEM)


class _VitalsGate(grpc.aio.ServerInterceptor):
    """Counts running calls, and refuses new ones during a shutdown."""

    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if not is_health_method(method := handler_call_details.method):
            try:
                self._vitals.check_open()
            except UnavailableError as error:
                return _refusal(*describe_failure(error))
            # The task that runs the interceptors goes on to run the call.
            if method != _SHARED_STREAM and (call := asyncio.current_task()):
                self._vitals.num_running += 1
                call.add_done_callback(self._end)
        return await continuation(handler_call_details)

    def _end(self, call: object) -> None:
        self._vitals.num_running -= 1


def _refusal(code: grpc.StatusCode, message: str) -> Any:
    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


@asynccontextmanager
async def serving_grpc(
    services: Sequence[grpc.GenericRpcHandler], config: ServerConfig, vitals: Vitals | None = None
) -> AsyncIterator[str]:
    """Gives the address that it listens on. With `vitals`, a shutdown waits for its calls."""
    host, port, api_keys = config.host, config.grpc_port, config.api_keys
    interceptors: list[Any] = [_RequireApiKey(ApiKeys(api_keys))] if api_keys else []
    interceptors += [_VitalsGate(vitals)] if vitals else []
    server = grpc.aio.server(
        handlers=services,
        interceptors=interceptors,
        # By default, a second server would share the port and take half of the calls.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_TENSOR_BYTES)],
    )
    address = f"[{host}]" if ":" in host else host
    try:
        if (pems := read_pems(config)) is None:
            port = server.add_insecure_port(f"{address}:{port}")
        else:
            credentials = grpc.ssl_server_credentials(
                [(pems.key, pems.chain)], pems.authorities, config.ssl_cert_reqs == 2
            )
            port = server.add_secure_port(f"{address}:{port}", credentials)
    except RuntimeError:
        raise StokerError(
            f"cannot listen on {address}:{port} for gRPC; choose another with --grpc-port"
        ) from None
    await server.start()
    logger.info("Listening for gRPC at %s:%d", address, port)
    try:
        yield f"{address}:{port}"
    finally:
        await server.stop(_LAST_WORDS_SECONDS)
