"""A fleet behind the HTTP frontends."""

import gc
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from prometheus_client import CollectorRegistry, Gauge
from starlette.responses import Response

from stoker.checkpoint.loader import locate_tokenizer
from stoker.config.engine import DEFAULT_MAX_INDEX_ENTRIES, PolicyName
from stoker.config.server import ServerConfig
from stoker.entrypoints.server import Server
from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.errors import StokerError, UnsupportedError
from stoker.router.dispatch import Dispatcher
from stoker.router.fleet.discovery.source import Watcher
from stoker.router.fleet.fleet import Fleet, FleetConfig
from stoker.router.fleet.routes import admin_routes
from stoker.router.gateway.picker import Picker
from stoker.router.metrics import RouterMetrics, describe_workers
from stoker.router.model_host import FleetModelHost
from stoker.router.placement.balancer import Balancer
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.router import Router
from stoker.router.scoring.routes import scoring_routes
from stoker.router.tensor_router import TensorRouter
from stoker.server.anthropic.routes import anthropic_routes
from stoker.server.http_responses import json_response
from stoker.server.lora_routes import closed_lora_routes
from stoker.server.ollama.routes import ollama_routes
from stoker.server.openai.routes import openai_routes
from stoker.server.pooling.routes import pooling_routes
from stoker.tensor import KServe
from stoker.text.renderer import AS_IN_TRANSFORMERS, Renderer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    tokenizers: Mapping[str, str] = field(default_factory=dict)  # model name -> hub name or folder
    chat_template: str | None = None
    tier_weights: Mapping[str, float] = field(default_factory=dict)
    max_entries: int = DEFAULT_MAX_INDEX_ENTRIES
    trust_request_chat_template: bool = False


def route(
    fleet_config: FleetConfig,
    policy: PolicyName,
    scoring: ScoringConfig,
    config: ServerConfig,
    max_requests: int,
    ext_proc_port: int | None,
    ext_proc_fallbacks: int,
    max_local_prefill_tokens: int,
) -> None:
    """Runs until interrupted."""
    index = KVIndex(scoring.tier_weights, scoring.max_entries)
    renderers = {
        name: Renderer.load(
            locate_tokenizer(source),
            chat_template=scoring.chat_template,
            options=AS_IN_TRANSFORMERS,
        )
        for name, source in scoring.tokenizers.items()
    }
    fleet = Fleet(fleet_config, index, renderers)
    server = Server(config, "router")
    metrics = RouterMetrics(server.registry, fleet)
    _add_discovery_metric(server.registry, fleet.discovery)
    router = Router(fleet, Balancer(index, policy, max_local_prefill_tokens), metrics, max_requests)
    server.kserve = KServe(TensorRouter(fleet, metrics, max_requests))
    server.health_checks.append(router.check_health)
    if fleet.discovery:  # a replica that has found no worker must not be given traffic
        server.health_checks.append(fleet.check_any_up)
    server.lifetimes.append(fleet.running)
    server.hooks.abort.append(fleet.abort)
    fetcher = ImageFetcher(config.allowed_media_domains)
    host = FleetModelHost(fleet, metrics, max_requests)
    server.app.include_router(openai_routes(router, fetcher, host))
    server.app.include_router(anthropic_routes(router, fetcher))
    server.app.include_router(ollama_routes(router, router.pooling, host))
    server.app.include_router(pooling_routes(router.pooling))
    server.app.include_router(scoring_routes(router, scoring.trust_request_chat_template))
    server.app.include_router(admin_routes(config, fleet.join, fleet.leave))
    # A path is one worker's, and a worker that joined later would lack what was passed on.
    advice = "a router holds no adapters; send this to each worker, and the router follows"
    server.app.include_router(closed_lora_routes(partial(UnsupportedError, advice)))
    if config.grpc_port is not None:
        from stoker.router.scoring.grpc_service import scoring_service

        server.grpc_services.append(scoring_service(router))
    if ext_proc_port is not None:
        picker = Picker(
            fleet, router.balancer, Dispatcher(metrics, max_requests), ext_proc_fallbacks
        )
        _add_picker(server, picker, ext_proc_port)

    @server.app.get("/workers")
    async def workers() -> Response:
        """Each worker's health, load and cache, and the state of discovery."""
        discovery = [
            {"source": each.source.name, "workers": len(each.listing), "problem": each.problem}
            for each in fleet.discovery
        ]
        return json_response(
            {"policy": policy, "workers": describe_workers(fleet), "discovery": discovery}
        )

    with server.listen() as http:
        logger.info("Listening at %s", http.url)
        if fleet.listener is not None:
            logger.info("Listening for KV events at %s", fleet.listener.endpoint)
        gc.collect()
        gc.freeze()
        http.run(fleet.first_checks())
        states = [worker.is_up for worker in list(fleet)]
        logger.info("Serving at %s; %d of %d workers are up", http.url, sum(states), len(states))
        http.wait()


def _add_picker(server: Server, picker: Picker, port: int) -> None:
    """Serves the endpoint picker on a gRPC port of its own. gRPC is imported only if it is used."""
    from stoker.router.gateway.service import health_service, picker_service
    from stoker.server.grpc_server import serving_grpc

    config = replace(server.config, grpc_port=port)

    def is_ready() -> bool:
        try:
            server.check_health()
        except StokerError:
            return False
        return True

    @asynccontextmanager
    async def serving() -> AsyncIterator[None]:
        services = picker_service(picker), health_service(is_ready)
        async with serving_grpc(services, config, server.health, "--ext-proc-port") as address:
            logger.info("Picking endpoints at %s", address)
            yield

    server.lifetimes.append(serving)


def _add_discovery_metric(registry: CollectorRegistry, watchers: Sequence[Watcher]) -> None:
    def is_up(watcher: Watcher) -> bool:
        return watcher.problem is None

    name, text = "stoker_router_discovery_up", "1 while the source of workers answers."
    gauge = Gauge(name, text, ["source"], registry=registry)
    for watcher in watchers:
        gauge.labels(watcher.source.name).set_function(partial(is_up, watcher))
