"""The HTTP application: the routes that every server has, and the order of the middleware."""

from collections.abc import Callable, Iterable

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.server import ServerConfig
from stoker.protocol.fleet_key import HELLO_PATH, FleetDoor, Role
from stoker.server.errors import add_error_handlers
from stoker.server.http_responses import json_response
from stoker.server.middleware.auth import AuthMiddleware
from stoker.server.middleware.health import Health, HealthMiddleware
from stoker.server.middleware.origins import restrict_origins
from stoker.server.middleware.request_log import RequestLogMiddleware
from stoker.server.middleware.uploads import UploadBudget
from stoker.server.status_page.routes import status_page_routes
from stoker.server.validation import unsupported_fields
from stoker.version import VERSION


def create_app(
    check_health: Callable[[], None], registry: CollectorRegistry, door: FleetDoor | None
) -> FastAPI:
    """An app with the status page, health, metrics and version. `door` is set with a fleet key."""
    # FastAPI's pages for the description would load their scripts from outside.
    app = FastAPI(title="Stoker", version=VERSION, docs_url=None, redoc_url=None)
    add_error_handlers(app)
    app.include_router(status_page_routes())

    @app.get("/health", responses={503: {"description": "Nothing can be served now"}})
    async def health() -> Response:
        """Answers 200 while the server can take requests, and 503 while it cannot."""
        check_health()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        """Returns the server's metrics, in Prometheus' text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> dict[str, str]:
        """Returns the version of Stoker."""
        return {"version": VERSION}

    if door is not None:

        @app.get(HELLO_PATH, include_in_schema=False)
        async def hello(nonce: str) -> Response:
            """Proves that this server has the fleet key, by answering the caller's nonce."""
            return json_response(door.hello(nonce))

    return app


def add_middleware(
    routes: FastAPI,
    kserve_routes: Callable[[ASGIApp], ASGIApp] | None,
    config: ServerConfig,
    health: Health,
    role: Role,
    door: FleetDoor | None,
    after_auth: Iterable[Callable[[ASGIApp], ASGIApp]] = (),
) -> ASGIApp:
    """A request passes the log, origins, auth, health, uploads and KServe's routes, in order."""
    app: ASGIApp = routes
    if config.ignore_unknown_parameters:
        app = _ignoring_unknown_parameters(app)
    if kserve_routes is not None:
        app = kserve_routes(app)
    app = HealthMiddleware(UploadBudget(app), health)
    for middleware in after_auth:
        app = middleware(app)
    app = AuthMiddleware(app, config.api_keys, role, door)
    return RequestLogMiddleware(restrict_origins(app, config), routes.routes)


def _ignoring_unknown_parameters(app: ASGIApp) -> ASGIApp:
    async def lenient(scope: Scope, receive: Receive, send: Send) -> None:
        with unsupported_fields("log"):
            await app(scope, receive, send)

    return lenient
