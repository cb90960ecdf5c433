"""The routes through which workers join and leave a router."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from stoker.config.server import ServerConfig
from stoker.protocol.errors import ForbiddenError, RequestError
from stoker.protocol.worker_protocol import JOIN_PATH
from stoker.server.json_routes import JsonRoute, json_router
from stoker.server.middleware.auth import ApiKeys, is_from_fleet

_ANY_HOSTS = ("0.0.0.0", "[::]")


class Member(BaseModel):
    url: str  # a host of 0.0.0.0 or [::] stands for the caller's address
    api_key: str | None = None


def admin_routes(
    config: ServerConfig,
    join: Callable[[str, str | None], Awaitable[None]],
    leave: Callable[[str], None],
) -> APIRouter:
    """A worker sees every request that it is sent, so the clients' keys do not open these."""

    def require_admin_key(request: Request) -> None:
        if is_from_fleet(request.scope):
            return
        if config.admin_key is None:
            if config.fleet_key is not None:
                raise HTTPException(401, "the fleet key is missing or wrong")
            raise ForbiddenError("joining is off; start the router with --admin-key or --fleet-key")
        if not ApiKeys([config.admin_key]).allow(request.headers.get("authorization", "")):
            raise HTTPException(401, "the admin key is missing or wrong")

    class AdminRoute(JsonRoute):
        """Checks the key first. FastAPI runs a dependency only after it has parsed the body."""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def handle_for_admin(request: Request) -> Response:
                require_admin_key(request)
                return await handle(request)

            return handle_for_admin

    router = json_router(AdminRoute)

    @router.post(JOIN_PATH)
    async def join_router(member: Member, request: Request) -> Response:
        """Adds a worker, and answers once it is given requests."""
        if member.api_key is not None and not member.api_key.isprintable():
            raise RequestError("api_key holds a character that HTTP cannot carry", "api_key")
        await join(_reachable(member.url, request), member.api_key)
        return Response()

    @router.delete(JOIN_PATH)
    async def leave_router(member: Member, request: Request) -> Response:
        """Removes a worker that has joined. Its requests in flight go on."""
        leave(_reachable(member.url, request))
        return Response()

    return router


def _reachable(url: str, request: Request) -> str:
    caller = request.client.host if request.client else "127.0.0.1"
    for host in _ANY_HOSTS:
        url = url.replace(f"://{host}:", f"://[{caller}]:" if ":" in caller else f"://{caller}:")
    return url
