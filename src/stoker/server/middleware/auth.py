"""Authentication, by a client's API key or by a token that proves the fleet key."""

import hmac
import logging
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.server import ServerConfig
from stoker.protocol.errors import ForbiddenError
from stoker.protocol.fleet_key import HELLO_PATH, FleetDoor, Role
from stoker.protocol.worker_protocol import JOIN_PATH, LIVE_PATH
from stoker.server.errors import error_response
from stoker.server.status_page.routes import sign_in_response
from stoker.utils.addresses import is_loopback

logger = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/metrics", LIVE_PATH, "/v2/health/ready"})
BAD_KEY_MESSAGE = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"

_FLEET_PREFIXES = ("/stoker/", "/kv_event_sources")  # of a worker's routes
# Keys of a request's ASGI scope.
_KEY_NUMBER, _IS_FROM_FLEET = "stoker.key_number", "stoker.is_from_fleet"
_MAY_RELAY = "stoker.may_relay"


class FleetOnlyError(ForbiddenError):
    """The route is for the fleet, and the request is not from it."""


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [key.encode() for key in keys]

    def allow(self, authorization: str) -> bool:
        return self.find(authorization) is not None

    def find(self, authorization: str) -> int | None:
        """The index of the key that an Authorization header holds, compared in constant time."""
        scheme, _, token = authorization.partition(" ")
        given = token.strip().encode("latin-1", "replace")
        matches = (n for n, key in enumerate(self._keys) if hmac.compare_digest(given, key))
        return next(matches, None) if scheme.lower() == "bearer" else None


def key_number(scope: Scope) -> int | None:
    """The index of the request's API key. None on a server without keys, or from the fleet."""
    return scope.get(_KEY_NUMBER)


def is_from_fleet(scope: Scope) -> bool:
    """Whether the sender has this server's fleet key. Never, on a server that has none."""
    return bool(scope.get(_IS_FROM_FLEET))


def may_relay(scope: Scope) -> bool:
    """Whether the sender may be this worker's router. Without a fleet key, anyone may."""
    return bool(scope.get(_MAY_RELAY))


class AuthMiddleware:
    """The fleet may use all of a worker's routes. On a router, it may only join and leave."""

    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], role: Role, door: FleetDoor | None
    ) -> None:
        self._app = app
        self._api_keys = ApiKeys(api_keys) if api_keys else None
        self._fleet_tokens = ApiKeys(door.bearer_tokens if door else ())
        self._is_worker = role == "worker"
        self._is_fleet_worker = self._is_worker and door is not None
        # The route for joining checks its keys itself.
        self._open_paths = OPEN_PATHS | {JOIN_PATH} | ({HELLO_PATH} if door else set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path, headers = scope["path"], Headers(scope=scope)
        authorization = headers.get("authorization", "")
        scope[_IS_FROM_FLEET] = self._fleet_tokens.allow(authorization)
        scope[_MAY_RELAY] = is_from_fleet(scope) if self._is_fleet_worker else self._is_worker
        if path in self._open_paths or (self._is_fleet_worker and is_from_fleet(scope)):
            return None
        if self._is_fleet_worker and path.startswith(_FLEET_PREFIXES):
            problem = "this route is for routers that have this worker's --fleet-key"
            return error_response(FleetOnlyError(problem), path)
        if self._api_keys is None:
            return None
        for given in (authorization, f"Bearer {headers.get('x-api-key', '')}"):
            if (number := self._api_keys.find(given)) is not None:
                scope[_KEY_NUMBER] = number
                return None
        challenge = {"WWW-Authenticate": "Bearer"}
        if path == "/":
            return sign_in_response(challenge)
        return error_response(HTTPException(401, BAD_KEY_MESSAGE, challenge), path)


def warn_if_exposed(config: ServerConfig, port_name: str) -> None:
    """Warns of a port that other machines can use without a key or a certificate."""
    needs_certificate = config.ssl_cert_reqs == 2
    if not (config.api_keys or needs_certificate or is_loopback(config.host)):
        logger.warning(
            "%s is open beyond this machine and has no key, so anyone who can reach it can use "
            "it; set --api-key, or listen on 127.0.0.1",
            port_name,
        )
