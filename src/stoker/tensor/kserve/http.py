"""The routes under /v2, but for liveness, which every server has (`HealthMiddleware`).

They are plain ASGI in front of the framework, whose routing and validation would take longer than
a small model does.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.datatypes import Buffer
from stoker.protocol.errors import ModelNotReadyError, RequestError, StokerError, TooLargeError
from stoker.protocol.predictor import MAX_TENSOR_BYTES, InferRequest
from stoker.server.errors import describe_for_kserve, is_kserve_path
from stoker.server.http_shortcut import Reply, Shortcut, offer
from stoker.server.middleware.request_log import cause_of, log_refusal
from stoker.tensor.kserve import generate, http_messages
from stoker.tensor.kserve.http_bodies import (
    Headers,
    encode_body,
    header_number,
    read_body,
    send_body,
)
from stoker.tensor.kserve.protos import config_pb, to_json
from stoker.tensor.kserve.request_checks import MAX_PARSED_BYTES
from stoker.tensor.kserve.service import MODEL_PATH, KServe
from stoker.utils.lanes import in_lane, off_loop_if_large

logger = logging.getLogger(__name__)

_HEADER_LENGTH = b"inference-header-content-length"
_JSON_TYPE = b"content-type", b"application/json"
_BINARY_TYPE = b"content-type", b"application/octet-stream"
_MAX_OPTIONS_BYTES = 2**20
_SLOW_BYTES = 2**18  # of JSON or of strings, past which they are converted off the event loop
_encode = msgspec.json.Encoder().encode


class _Request(msgspec.Struct):
    name: str
    version: str
    headers: Headers
    receive: Receive


class _Reply(msgspec.Struct):
    parts: list[Buffer]  # JSON, and then any binary tensors
    status: int = 200


_Handler = Callable[[_Request], Awaitable[_Reply | Response]]


class _Options(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, Any] | None = None


def _json(body: object, status: int = 200) -> _Reply:
    return _Reply([_encode(body)], status)


def _refusal(error: Exception) -> _Reply:
    if not isinstance(error, StokerError):
        logger.exception("A KServe request failed")
    status, body = describe_for_kserve(error)
    return _json(body, status)


def _encoded(reply: _Reply, accepted_encodings: bytes) -> Reply:
    parts, status = reply.parts, reply.status
    if len(parts) > 1:
        headers = [_BINARY_TYPE, (_HEADER_LENGTH, b"%d" % len(parts[0]))]
    else:
        headers = [_JSON_TYPE, (b"retry-after", b"1")] if status in (429, 503) else [_JSON_TYPE]
    return (
        status,
        headers,
        encode_body(headers, parts, accepted_encodings if status == 200 else b""),
    )


class KServeRoutes:
    def __init__(self, app: ASGIApp, service: KServe) -> None:
        self._app = app
        self._service = service
        self._predictor = service.predictor
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", f"{MODEL_PATH}/infer", self._infer),
            ("POST", f"{MODEL_PATH}/generate", self._generate),
            ("POST", f"{MODEL_PATH}/generate_stream", self._generate_stream),
            ("GET", "/v2", self._server_metadata),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "/v2/models/stats", self._statistics),
            ("GET", f"{MODEL_PATH}/ready", self._ready),
            ("GET", f"{MODEL_PATH}/config", self._config),
            ("GET", f"{MODEL_PATH}/stats", self._statistics),
            ("GET", MODEL_PATH, self._model_metadata),
            ("POST", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/(?P<name>.+)/load", self._load),
            ("POST", "/v2/repository/models/(?P<name>.+)/unload", self._unload),
        ]
        self._routes = [(method, re.compile(path), handle) for method, path, handle in routes]
        self._route = lru_cache(256)(self._find_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_kserve_path(scope["path"]):
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        try:
            reply = await self._dispatch(scope, headers, receive)
            if isinstance(reply, Response):
                return await reply(scope, receive, send)
        except Exception as error:
            reply = _refusal(error)
        return await send_body(send, *_encoded(reply, headers.get(b"accept-encoding", b"")))

    async def _dispatch(
        self, scope: Scope, headers: Headers, receive: Receive
    ) -> _Reply | Response:
        path = scope["path"]
        if (route := self._route(path)) is None:
            return _json({"error": f"there is no route {path[:200]}"}, 404)
        method, handle, name, version = route
        if method != scope["method"]:
            return _json({"error": f"{path[:200]} takes {method}"}, 405)
        reply = await handle(_Request(name, version, headers, receive))
        if handle == self._infer:
            answer = partial(self._infer_again, name, version, headers.get(b"accept-encoding", b""))
            offer(scope, Shortcut(answer, self._service.health))
        return reply

    def _find_route(self, path: str) -> tuple[str, _Handler, str, str] | None:
        """The method, the handler, and the model's name and version."""
        for method, pattern, handle in self._routes:
            if match := pattern.fullmatch(path):
                named = match.groupdict("")
                return method, handle, named.get("name", ""), named.get("version", "")
        return None

    async def _infer(self, request: _Request) -> _Reply:
        """Runs a tensor model on inputs in JSON or binary (KServe v2)."""
        name, version, headers = request.name, request.version, request.headers
        info = self._predictor.info(name, version)
        json_size = header_number(headers, _HEADER_LENGTH)
        if (json_size or 0) > MAX_PARSED_BYTES:
            raise TooLargeError(f"the JSON is larger than the limit of {MAX_PARSED_BYTES} bytes")
        limit = MAX_PARSED_BYTES if json_size is None else MAX_TENSOR_BYTES
        body = await read_body(headers, request.receive, limit, json_size or 0)
        read = partial(http_messages.read_whole, info, version, body, json_size)
        if len(body) > _SLOW_BYTES:
            return await self._answer(
                await in_lane(len(body) if json_size is None else json_size, read)
            )
        return await self._answer(read())

    async def _infer_again(
        self, name: str, version: str, accepted: bytes, headers: Headers, body: bytes
    ) -> Reply:
        """`_infer` for a small request that takes the shortcut."""
        try:
            info = self._predictor.info(name, version)
            json_size = header_number(headers, _HEADER_LENGTH)
            reply = await self._answer(http_messages.read_whole(info, version, body, json_size))
        except Exception as error:
            reply = _refusal(error)
            route = f"POST /v2/models/*{'/versions/*' if version else ''}/infer"
            log_refusal(route, reply.status, cause_of(error, reply.status, None))
        return _encoded(reply, accepted)

    async def _answer(self, parsed: http_messages.Parsed) -> _Reply:
        response = await self._predictor.infer(parsed.request)
        write = http_messages.write_response
        for name, tensor in response.outputs.items():
            if tensor.nbytes > _SLOW_BYTES and (
                tensor.dtype.hasobject or not parsed.wants_binary(name)
            ):
                return _Reply(await asyncio.to_thread(write, parsed, response))
        return _Reply(write(parsed, response))

    async def _generate(self, request: _Request) -> Response:
        """Runs a tensor model on a flat JSON object of inputs and parameters (Triton's)."""
        return generate.generate(self._predictor, await self._read_flat(request), False)

    async def _generate_stream(self, request: _Request) -> Response:
        """Like `generate`, with a server-sent event for each of the model's responses."""
        return generate.generate(self._predictor, await self._read_flat(request), True)

    async def _read_flat(self, request: _Request) -> InferRequest:
        info = self._predictor.info(request.name, request.version)
        body = await read_body(request.headers, request.receive, MAX_BODY_BYTES)
        read = partial(generate.read_request, info, request.version, body)
        return await off_loop_if_large(len(body), read)

    async def _server_metadata(self, request: _Request) -> _Reply:
        """Returns the server's name, version and KServe extensions."""
        return _json(self._service.server_metadata())

    async def _ready(self, request: _Request) -> _Reply:
        """Answers 200 if the server, or the model in the path, is ready, and 400 if not."""
        return _Reply(
            [], 200 if self._service.is_ready(request.name or None, request.version) else 400
        )

    async def _model_metadata(self, request: _Request) -> _Reply:
        """Describes a tensor model's versions, inputs and outputs."""
        return _json(self._service.model_metadata(request.name, request.version))

    async def _config(self, request: _Request) -> _Reply:
        """Returns a tensor model's Triton configuration, as JSON."""
        config = self._predictor.info(request.name, request.version).config
        return _json(to_json(config_pb.ModelConfig.FromString(config)))

    async def _statistics(self, request: _Request) -> _Reply:
        """Returns the request counts and times of all tensor models, or of the one in the path."""
        try:
            return _json(
                {"model_stats": await self._predictor.statistics(request.name, request.version)}
            )
        except ModelNotReadyError as error:
            raise RequestError(str(error)) from None  # Triton's status

    async def _index(self, request: _Request) -> _Reply:
        """Lists the tensor models and their states."""
        return _json(self._service.index((await _options(request)).ready))

    async def _load(self, request: _Request) -> _Reply:
        """Loads or reloads a repository's model, with `--model-control-mode explicit`."""
        await self._service.load(request.name, (await _options(request)).parameters or ())
        return _Reply([])

    async def _unload(self, request: _Request) -> _Reply:
        """Unloads a repository's model, with `--model-control-mode explicit`."""
        parameters = (await _options(request)).parameters or {}
        await self._service.unload(request.name, parameters.get("unload_dependents"))
        return _Reply([])


async def _options(request: _Request) -> _Options:
    body = await read_body(request.headers, request.receive, _MAX_OPTIONS_BYTES)
    try:
        return msgspec.json.decode(body or b"{}", type=_Options)
    except msgspec.ValidationError as error:
        raise RequestError(f"the body is not valid: {error}") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
