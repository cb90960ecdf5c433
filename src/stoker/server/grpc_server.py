"""A gRPC server on the running event loop, with the API key and the errors of the HTTP one."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2
from google.protobuf.message import DecodeError

from stoker.config.server import ServerConfig
from stoker.protocol.errors import RequestError, StokerError, TooLargeError
from stoker.server.errors import status_and_message
from stoker.server.grpc_call import MAX_HEADER_BYTES, GrpcCall
from stoker.server.grpc_connection import GrpcConnection
from stoker.server.middleware.auth import BAD_KEY_MESSAGE, ApiKeys, warn_if_exposed
from stoker.server.middleware.health import Health
from stoker.server.middleware.request_log import Cause, cause_of, log_refusal
from stoker.server.tls import server_context
from stoker.utils.addresses import netloc
from stoker.utils.logs import REQUEST_ID_HEADER, adopt_request_id

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 1  # after the grace period, when the requests that remain have been failed
_POLL_SECONDS = 0.02
_REQUEST_ID = REQUEST_ID_HEADER.encode()
_TIMEOUT_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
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
    """A unary method over raw bytes."""
    return grpc.unary_unary_rpc_method_handler(lambda payload, context: handle(payload))


def unary(handle: Callable[[Any], Awaitable[Any]], request_type: Any) -> Any:
    async def run(payload: bytes) -> Any:
        return (await handle(request_type.FromString(payload))).SerializeToString()

    return unary_bytes(run)


class _Dispatcher:
    """Checks the API key, refuses new calls in a shutdown, and runs and counts the others.

    Methods are described by grpcio's handlers, with no serializers. Each takes the request or an
    iterator of them, and a `GrpcCall`. It returns the response, or writes a stream of them.
    """

    def __init__(
        self, services: Sequence[grpc.GenericRpcHandler], config: ServerConfig, health: Health
    ) -> None:
        self._services = services
        self._keys = ApiKeys(config.api_keys) if config.api_keys else None
        self._health = health
        self._client_timeout = config.client_timeout
        self._loop = asyncio.get_running_loop()
        self._method = lru_cache(64)(self._find_method)

    def begin(self, call: GrpcCall) -> None:
        call.task = self._loop.create_task(self._serve(call), context=Context())

    def _find_method(self, path: bytes) -> tuple[Any, str, bool, bool]:
        """Its handler, its name for the log, whether it needs no key, and whether it is counted."""
        name = path.decode("latin-1")
        details: Any = SimpleNamespace(method=name, invocation_metadata=())
        handler = next(filter(None, (each.service(details) for each in self._services)), None)
        is_open = name in _OPEN_METHODS or name.startswith(_HEALTH_SERVICE)
        route = f"gRPC {name if handler else '*'}"
        return handler, route, is_open, not is_open and name != _SHARED_STREAM

    async def _serve(self, call: GrpcCall) -> None:
        headers, health, deadline = call.headers, self._health, None
        handler, route, is_open, is_counted = self._method(headers.get(b":path", b""))
        _route.set(route)
        if call.header_bytes > MAX_HEADER_BYTES:
            large = TooLargeError(
                f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes"
            )
            return call.finish(*describe_failure(large))
        if not (
            is_open or self._keys is None or self._keys.allow(_text(headers, b"authorization"))
        ):
            log_refusal(route, 401, Cause())
            return call.finish(grpc.StatusCode.UNAUTHENTICATED, BAD_KEY_MESSAGE)
        if handler is None:
            return call.finish(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")
        if not handler.response_streaming:
            own = adopt_request_id(_text(headers, _REQUEST_ID))
            call.trailers.append((_REQUEST_ID, own.encode()))
        health.num_running += is_counted
        try:
            if not is_open:
                health.check_open()
            if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                raise RequestError("the content-type must be application/grpc")
            if timeout := headers.get(b"grpc-timeout"):
                late = grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"
                deadline = self._loop.call_later(_seconds(timeout), call.cancel, *late)
            if handler.request_streaming:
                response = await (handler.stream_unary or handler.stream_stream)(
                    call.messages(), call
                )
            else:
                run = handler.unary_unary or handler.unary_stream
                response = await run(await self._only_request(call), call)
            if not handler.response_streaming:
                await call.write(response)
            call.finish()
        except grpc.aio.AbortError:
            pass
        except Exception as error:
            call.finish(*describe_failure(error))
        finally:
            health.num_running -= is_counted
            call.finish(grpc.StatusCode.UNAVAILABLE, "the call was given up")
            if deadline is not None:
                deadline.cancel()
        return None

    async def _only_request(self, call: GrpcCall) -> bytes:
        if not call.has_message:  # most have by now, and need no timer
            try:
                async with asyncio.timeout(seconds := self._client_timeout):
                    await call.arrival()
            except TimeoutError:
                raise RequestError(f"the request did not arrive within {seconds:g} s") from None
        if not isinstance(payload := await call.read(), bytes):
            raise RequestError("the call holds no request")
        return payload


def _text(headers: Mapping[bytes, bytes], name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1")


def _seconds(timeout: bytes) -> float:
    count, unit = timeout[:-1], timeout[-1:]
    if not count.isdigit() or len(count) > 8 or unit not in _TIMEOUT_UNITS:
        raise RequestError("grpc-timeout must be up to 8 digits and a unit")
    return int(count) * _TIMEOUT_UNITS[unit]


@asynccontextmanager
async def serving_grpc(
    services: Sequence[grpc.GenericRpcHandler],
    config: ServerConfig,
    health: Health,
    flag: str = "--grpc-port",
) -> AsyncIterator[str]:
    """Serves while the context is open, and yields the address that it listens on."""
    if tls := server_context(config):
        tls.set_alpn_protocols(["h2"])
    wanted = config.host, config.grpc_port or 0
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server(wanted, family=family, dualstack_ipv6=config.host == "::")
    except OSError:
        raise StokerError(
            f"cannot listen on {netloc(*wanted)} for gRPC; choose another with {flag}"
        ) from None
    # Connections inherit it. The system then closes one whose client has vanished.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    address = netloc(config.host, listener.getsockname()[1])
    connections: set[GrpcConnection] = set()
    begin = _Dispatcher(services, config, health).begin
    loop = asyncio.get_running_loop()
    connect = partial(GrpcConnection, begin, connections, config.client_timeout)
    server = await loop.create_server(connect, sock=listener, ssl=tls, backlog=2048)
    logger.info("Listening for gRPC at %s", address)
    warn_if_exposed(config, f"gRPC at {address}")
    try:
        yield address
    finally:
        server.close()
        for connection in list(connections):
            connection.say_goodbye()
        deadline = loop.time() + _FLUSH_SECONDS
        while any(each.is_busy for each in connections) and loop.time() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        calls = [call for each in connections for call in each.calls.values()]
        for call in calls:
            call.cancel(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")
        for connection in list(connections):
            connection.close()
        await asyncio.gather(*(call.task for call in calls if call.task), return_exceptions=True)
