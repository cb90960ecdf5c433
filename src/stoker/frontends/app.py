"""The HTTP application."""

from collections.abc import Sequence

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.responses import Response

from stoker.core.generator import Generator
from stoker.core.version import VERSION
from stoker.frontends.errors import handle_errors
from stoker.frontends.guards import RequireApiKey
from stoker.frontends.openai.routes import openai_routes


def create_app(
    generator: Generator, registry: CollectorRegistry, api_keys: Sequence[str] = ()
) -> FastAPI:
    app = FastAPI(title="Stoker", version=VERSION, redoc_url=None)
    handle_errors(app)
    if api_keys:
        app.add_middleware(RequireApiKey, keys=api_keys)
    app.include_router(openai_routes(generator))

    @app.get("/health", responses={503: {"description": "Nothing can be served now"}})
    async def health() -> Response:
        """200 once the model is warm, while the engine lives; on a router, while a worker is up."""
        generator.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": VERSION}

    return app
