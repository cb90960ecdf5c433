"""A fleet behind the HTTP frontends."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.responses import Response

from stoker.api.http_server import Hooks, HttpServer, ServerConfig
from stoker.checkpoint.source import locate
from stoker.core.config import DEFAULT_MAX_INDEX_ENTRIES
from stoker.frontends.app import create_app
from stoker.frontends.responses import json_response
from stoker.frontends.scoring.routes import scoring_routes
from stoker.kvindex.index import KVIndex
from stoker.router.router import Router, RouterConfig
from stoker.text.prompts import PromptEncoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    tokenizers: Mapping[str, str] = field(default_factory=dict)  # model name -> hub name or folder
    chat_template: str | None = None
    tier_weights: Mapping[str, float] = field(default_factory=dict)
    max_entries: int = DEFAULT_MAX_INDEX_ENTRIES
    trust_request_chat_template: bool = False
    grpc_port: int | None = None


def route(router_config: RouterConfig, scoring: ScoringConfig, config: ServerConfig) -> None:
    """Runs until interrupted."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    index = KVIndex(scoring.tier_weights, scoring.max_entries)
    encoders = {
        name: PromptEncoder.load(locate(source).folder, chat_template=scoring.chat_template)
        for name, source in scoring.tokenizers.items()
    }
    router = Router(router_config, index, encoders, registry)
    app = create_app(router, registry, config.api_keys)
    app.include_router(scoring_routes(router, scoring.trust_request_chat_template))

    @app.get("/workers")
    async def workers() -> Response:
        """Each worker's health, load and cache."""
        return json_response({"policy": router_config.policy, "workers": router.describe_workers()})

    @asynccontextmanager
    async def lifetime() -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(router.running())
            if scoring.grpc_port is not None:
                from stoker.frontends.grpc_server import serving_grpc
                from stoker.frontends.scoring.grpc_service import scoring_service

                services = [scoring_service(router)]
                await stack.enter_async_context(
                    serving_grpc(services, config.host, scoring.grpc_port, config.api_keys)
                )
            yield

    def stop_work() -> None:
        with suppress(RuntimeError):  # the loop has closed, with nothing in flight
            server.loop.call_soon_threadsafe(router.stop)

    with HttpServer(app, config.host, config.port, Hooks(stop_work, lifetime=lifetime)) as server:
        logger.info("Listening at %s", server.url)
        if router.listener is not None:
            logger.info("Listening for KV events at %s", router.listener.endpoint)
        gc.collect()
        gc.freeze()
        asyncio.run_coroutine_threadsafe(router.first_checks(), server.loop).result()
        states = [worker["healthy"] for worker in router.describe_workers()]
        logger.info("Serving at %s; %d of %d workers are up", server.url, sum(states), len(states))
        server.wait()
