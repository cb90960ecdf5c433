"""A gRPC server on the running event loop, with the API key and the errors of the HTTP one."""

import asyncio
import ctypes
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2
from google.protobuf.message import DecodeError

from stoker.config.server import ServerConfig
from stoker.protocol.errors import RequestError, StokerError, UnavailableError
from stoker.protocol.predictor import MAX_TENSOR_BYTES
from stoker.server.errors import status_and_message
from stoker.server.middleware.auth import BAD_KEY_MESSAGE, ApiKeys, warn_if_exposed
from stoker.server.middleware.health import Health
from stoker.server.middleware.request_log import Cause, cause_of, log_refusal
from stoker.server.tls import read_pems
from stoker.utils.addresses import netloc
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 1  # after the grace period, when the requests that remain have been failed
_TRIM_BYTES = 2**24  # after a request this large, freed memory goes back to the system
GRPC_CODES = {  # by HTTP status
    400: grpc.StatusCode.INVALID_ARGUMENT,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
KSERVE_SERVICE = "inference.GRPCInferenceService"
# These two and the health service need no key, and answer during a shutdown.
_OPEN_METHODS = (f"/{KSERVE_SERVICE}/ServerLive", f"/{KSERVE_SERVICE}/ServerReady")
_HEALTH_SERVICE = "/grpc.health.v1.Health/"
# This stream stays open when idle, so a shutdown waits only for its requests, which KServe counts.
_SHARED_STREAM = f"/{KSERVE_SERVICE}/ModelStreamInfer"

# Seconds for one message to arrive, or to be taken. gRPC shows no progress within a message.
_client_timeout: ContextVar[float | None] = ContextVar("client_timeout", default=None)
# The call's method, for the log. Only one that is served, since a client can name any.
_route: ContextVar[str] = ContextVar("route", default="gRPC *")


def message_types(messages: Mapping[str, Mapping[str, tuple[int, str]]]) -> dict[str, Any]:
    """Protobuf classes by name, from each field's number and type, such as `repeated string`.

    They have a private descriptor pool, so that generated stubs can be loaded in the same process.
    """
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="messages.proto", syntax="proto3", dependency=[struct_pb2.DESCRIPTOR.name]
    )
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, (number, written) in fields.items():
            is_repeated, _, kind = written.rpartition(" ")
            field = message.field.add(name=field_name, number=number)
            field.label = field_type.LABEL_REPEATED if is_repeated else field_type.LABEL_OPTIONAL
            if kind in messages or kind == "google.protobuf.Struct":
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClassesForFiles([file.name], pool)


def describe_failure(error: Exception) -> tuple[grpc.StatusCode, str]:
    """The gRPC status and message for an error, which is logged as a refusal."""
    if isinstance(error, DecodeError):
        log_grpc_refusal(error, 400)
        return grpc.StatusCode.INVALID_ARGUMENT, "the message is malformed"
    if not isinstance(error, StokerError):
        logger.exception("A gRPC call failed")
    status, message = status_and_message(error)
    log_grpc_refusal(error, status)
    return GRPC_CODES.get(status, grpc.StatusCode.INTERNAL), message


def log_grpc_refusal(error: Exception, status: int) -> None:
    log_refusal(_route.get(), status, cause_of(error, status, getattr(error, "param", None)))


def unary_bytes(handle: Callable[[bytes], Awaitable[bytes]]) -> Any:
    """A unary method over raw bytes, run as a stream so that gRPC frees the request early."""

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
    try:
        async with asyncio.timeout(seconds := _client_timeout.get()):
            payload = await context.read()
    except TimeoutError:
        raise RequestError(f"the request did not arrive within {seconds:g} s") from None
    if not isinstance(payload, bytes):
        raise RequestError("the call holds no request")
    if len(payload) >= _TRIM_BYTES and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # gRPC has just freed two more copies, in small pieces that glibc would keep
    return payload


def unary(handle: Callable[[Any], Awaitable[Any]], request_type: Any) -> Any:
    async def run(payload: bytes) -> Any:
        return (await handle(request_type.FromString(payload))).SerializeToString()

    return unary_bytes(run)


class _TimedWriter:
    """Stands in for a stream's context, and expires `stall` if a write takes too long."""

    def __init__(self, context: Any, stall: asyncio.Timeout, seconds: float) -> None:
        self._context = context
        self._stall = stall
        self._seconds = seconds
        self.writing: asyncio.Future[None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def write(self, message: bytes) -> None:
        self._stall.reschedule(asyncio.get_running_loop().time() + self._seconds)
        self.writing = asyncio.ensure_future(self._context.write(message))
        await asyncio.shield(self.writing)
        if not self._stall.expired():
            self._stall.reschedule(None)


async def _with_write_timeout(handle: Any, seconds: float, requests: Any, context: Any) -> None:
    """Ends a stream's requests if its client stops reading."""
    stall = asyncio.timeout(None)
    writer = _TimedWriter(context, stall, seconds)
    try:
        async with stall:
            await handle(requests, writer)
    except TimeoutError:
        logger.warning("Dropped a gRPC client that has read nothing for %g s", seconds)
        if writer.writing is not None:  # gRPC can neither take it back nor send a status past it
            with suppress(grpc.aio.BaseError):
                await writer.writing
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the client stopped reading")


class _Interceptor(grpc.aio.ServerInterceptor):
    """Checks the API key, counts running calls, refuses new ones in a shutdown, and ends stalls."""

    def __init__(self, config: ServerConfig, health: Health) -> None:
        self._keys = ApiKeys(config.api_keys) if config.api_keys else None
        self._health = health
        self._client_timeout = config.client_timeout

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        """The same task goes on to run the call, so the call sees these context variables."""
        _client_timeout.set(self._client_timeout)
        method, handler = handler_call_details.method, await continuation(handler_call_details)
        if handler is not None:
            _route.set(f"gRPC {method}")
        if method in _OPEN_METHODS or method.startswith(_HEALTH_SERVICE):
            return handler
        if self._keys is not None:
            metadata = dict(handler_call_details.invocation_metadata or ())
            if not self._keys.allow(metadata.get("authorization", "")):
                log_refusal(_route.get(), 401, Cause())
                return _refusal(grpc.StatusCode.UNAUTHENTICATED, BAD_KEY_MESSAGE)
        if handler is None:
            return None
        try:
            self._health.check_open()
        except UnavailableError as error:
            return _refusal(*describe_failure(error))
        if method == _SHARED_STREAM:
            timed = partial(_with_write_timeout, handler.stream_stream, self._client_timeout)
            return grpc.stream_stream_rpc_method_handler(timed)
        if call := asyncio.current_task():
            self._health.num_running += 1
            call.add_done_callback(self._end)
        return handler

    def _end(self, call: object) -> None:
        self._health.num_running -= 1


def _refusal(code: grpc.StatusCode, message: str) -> Any:
    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


@asynccontextmanager
async def serving_grpc(
    services: Sequence[grpc.GenericRpcHandler],
    config: ServerConfig,
    health: Health,
    flag: str = "--grpc-port",
) -> AsyncIterator[str]:
    """Serves while the context is open, and yields the address that it listens on."""
    wanted = netloc(config.host, config.grpc_port or 0)
    server = grpc.aio.server(
        handlers=services,
        interceptors=[_Interceptor(config, health)],
        # By default, a second server would share the port and take half of the calls.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_TENSOR_BYTES)],
    )
    try:
        if (pems := read_pems(config)) is None:
            port = server.add_insecure_port(wanted)
        else:
            credentials = grpc.ssl_server_credentials(
                [(pems.key, pems.chain)], pems.authorities, config.ssl_cert_reqs == 2
            )
            port = server.add_secure_port(wanted, credentials)
    except RuntimeError:
        raise StokerError(
            f"cannot listen on {wanted} for gRPC; choose another with {flag}"
        ) from None
    await server.start()
    address = netloc(config.host, port)
    logger.info("Listening for gRPC at %s", address)
    warn_if_exposed(config, f"gRPC at {address}")
    try:
        yield address
    finally:
        await server.stop(_FLUSH_SECONDS)
