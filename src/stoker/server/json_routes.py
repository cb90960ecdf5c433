"""Routes whose body is JSON of bounded size. A large one is read off the event loop."""

import codecs
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from stoker.protocol.client_json import LIMITS, MAX_BODY_BYTES, parse_client_json
from stoker.protocol.errors import OverloadedError, TooLargeError
from stoker.protocol.json_slices import Limits
from stoker.protocol.worker_protocol import GENERATE_PATH, RELAYED_FACTOR, RELAYED_HEADER
from stoker.server.middleware import uploads
from stoker.server.middleware.auth import may_relay
from stoker.server.validation import Body, validated
from stoker.utils.lanes import LARGE, SMALL, off_loop_if_large

T = TypeVar("T")

_body_bytes: ContextVar[int] = ContextVar("body_bytes", default=0)  # of the request at hand


class JsonRoute(APIRoute):
    """Reads a body of bounded size as JSON, whatever its Content-Type (`curl -d` says "form")."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        kind = self.body_field.field_info.annotation if self.body_field else None

        async def handle_as_json(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            request = _JsonRequest(request.scope, request.receive)
            try:
                if isinstance(kind, type) and issubclass(kind, Body):
                    await request.validate_if_large(kind)
                return await handle(request)
            except ClientDisconnect:
                return Response(status_code=400)

        return handle_as_json


def json_router(
    route_class: type[JsonRoute] = JsonRoute, error: str = '{"message", "type", "param", "code"}'
) -> APIRouter:
    # Declaring 4XX replaces FastAPI's 422, which is never sent.
    failure = {"description": f'`{{"error": {error}}}`'}
    return APIRouter(route_class=route_class, responses={"4XX": failure, "5XX": failure})


async def process_body(work: Callable[[], T]) -> T:
    """Runs work that goes through the request's whole body, on a thread if the body is large."""
    return await off_loop_if_large(_body_bytes.get(), work)


class _JsonRequest(Request):
    async def body(self) -> bytes:
        """Once the body is parsed, only its first byte is kept: FastAPI asks if there was any."""
        if not hasattr(self, "_body"):
            self._check_size(int(self.headers.get("content-length", 0)))
            chunks: list[bytearray] = []
            size = 0
            try:
                async for chunk in self.stream():
                    # A trickle's chunks would each cost more than they hold.
                    if not chunks or len(chunks[-1]) > SMALL:
                        chunks.append(bytearray())
                    chunks[-1] += chunk
                    self._check_size(size := size + len(chunk))
                self._body = b"".join(chunks).removeprefix(codecs.BOM_UTF8)
            except OverloadedError as error:
                raise HTTPException(429, str(error)) from None
            finally:
                chunks.clear()  # an error's traceback can keep this frame for long
            _body_bytes.set(size)
        return self._body

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            await self._read(lambda fields: fields)
        return self._json

    async def validate_if_large(self, kind: type[Body]) -> None:
        """Validates off the event loop, where FastAPI would not. It then takes the result as is."""
        if len(await self.body()) > SMALL:
            await self._read(partial(validated, kind))

    async def _read(self, convert: Callable[[Any], Any]) -> None:
        size, upload = len(await self.body()), self.scope.get(uploads.SCOPE_KEY)
        try:
            async with upload.parsing if upload and size > LARGE else nullcontext():
                self._json = await process_body(lambda: convert(self._parsed()))
        finally:
            self._body = self._body[:1]
            if upload:
                upload.release()

    def _parsed(self) -> Any:
        try:
            return parse_client_json(self._body, limits=Limits(*(n * self._factor for n in LIMITS)))
        except TooLargeError as error:
            raise HTTPException(413, str(error)) from None
        except ValueError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None

    @property
    def _factor(self) -> int:
        is_relayed = self.scope["path"] == GENERATE_PATH or RELAYED_HEADER in self.headers
        return RELAYED_FACTOR if is_relayed and may_relay(self.scope) else 1

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > MAX_BODY_BYTES and num_bytes > (limit := MAX_BODY_BYTES * self._factor):
            raise HTTPException(413, f"the body is larger than the limit of {limit} bytes")
