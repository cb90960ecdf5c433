"""What a request must pass before a route sees it: the API key, and the limits on its body."""

import codecs
import hmac
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.core.client_json import parse_client_json
from stoker.core.worker_protocol import JOIN_PATH, LIVE_PATH
from stoker.frontends.errors import error_response
from stoker.frontends.status_page.routes import sign_in_response

MAX_BODY_BYTES = 16 * 2**20
OPEN_PATHS = frozenset({"/health", "/metrics", LIVE_PATH, "/v2/health/ready"})
KEY_PROBLEM = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"

_KEY_NUMBER = "stoker.key_number"  # in a request's scope


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [key.encode() for key in keys]

    def allow(self, authorization: str) -> bool:
        return self.find(authorization) is not None

    def find(self, authorization: str) -> int | None:
        """Which of the keys the header holds."""
        scheme, _, token = authorization.partition(" ")
        given = token.strip().encode("latin-1", "replace")
        matches = (n for n, key in enumerate(self._keys) if hmac.compare_digest(given, key))
        return next(matches, None) if scheme.lower() == "bearer" else None


def key_number(scope: Scope) -> int | None:
    """Which API key the request came with. None on a server that has no keys."""
    return scope.get(_KEY_NUMBER)


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = ApiKeys(keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._allows(scope):
            headers = {"WWW-Authenticate": "Bearer"}
            if scope["path"] == "/":
                app = sign_in_response(headers)
            else:
                app = error_response(HTTPException(401, KEY_PROBLEM, headers), scope["path"])
        await app(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        if scope["path"] in OPEN_PATHS or scope["path"] == JOIN_PATH:  # which has its own key
            return True
        headers = Headers(scope=scope)
        for given in (headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"):
            if (number := self._keys.find(given)) is not None:
                scope[_KEY_NUMBER] = number
                return True
        return False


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
