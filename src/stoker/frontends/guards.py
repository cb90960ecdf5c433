"""What a request must pass before a route sees it: the API key."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.core.worker_protocol import JOIN_PATH, LIVE_PATH
from stoker.frontends.errors import error_response
from stoker.frontends.status_page.routes import sign_in_response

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
