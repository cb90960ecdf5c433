"""Routes whose body is JSON of bounded size."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response

from stoker.core.client_json import parse_client_json

MAX_BODY_BYTES = 16 * 2**20


class JsonRoute(APIRoute):
    """Reads a body of bounded size as JSON, whatever its Content-Type (`curl -d` says "form")."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_as_json


def json_router(route_class: type[JsonRoute] = JsonRoute) -> APIRouter:
    # Declaring 4XX replaces FastAPI's 422, which is never sent.
    failure = {"description": '`{"error": {"message", "type", "param", "code"}}`'}
    return APIRouter(route_class=route_class, responses={"4XX": failure, "5XX": failure})


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            _check_size(int(self.headers.get("content-length", 0)))
            received = bytearray()
            async for chunk in self.stream():
                received += chunk
                _check_size(len(received))
            self._body = bytes(received).removeprefix(codecs.BOM_UTF8)
        return self._body

    async def json(self) -> Any:
        try:
            return parse_client_json(await self.body())
        except ValueError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
