"""Language models, embedders, rerankers and a repository of tensor models, behind the frontends."""

import gc
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker.config.engine import EngineConfig
from stoker.config.lora import LoRAModule
from stoker.config.on_demand import OnDemandConfig
from stoker.config.server import ServerConfig
from stoker.entrypoints.membership import check_membership, joined
from stoker.entrypoints.server import Server
from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.errors import ForbiddenError, StokerError
from stoker.protocol.kv_events.publisher import Publisher, PublisherConfig
from stoker.runtime.adapter_loader import AdapterLoader
from stoker.runtime.generation.shared_cache import SharedCache
from stoker.runtime.lora_modules import plan_lora_modules
from stoker.runtime.model_plan import ModelPlan, errors_naming, plan_model
from stoker.runtime.registry import ModelRegistry
from stoker.server.anthropic.routes import anthropic_routes
from stoker.server.lora_routes import closed_lora_routes, lora_routes
from stoker.server.ollama.routes import ollama_routes
from stoker.server.openai.routes import openai_routes
from stoker.server.pooling.routes import pooling_routes
from stoker.server.worker_routes import generation_routes, model_host_routes, status_route
from stoker.transfer.handover import hand_over
from stoker.transfer.peers import FleetPeers
from stoker.transfer.routes import Bandwidth, SignedHeaders, transfer_routes
from stoker.utils import host

logger = logging.getLogger(__name__)


class NamedModel(NamedTuple):
    engine: EngineConfig  # with `enable_lora`, clients may load adapters
    names: tuple[str, ...]


@dataclass(frozen=True)
class LanguageConfig:
    models: tuple[NamedModel, ...]
    share_kv_events: bool = True  # with routers, over HTTP
    publisher: PublisherConfig | None = None
    adapters: tuple[LoRAModule, ...] = ()
    on_demand: OnDemandConfig | None = None  # None: only `models` are served


@dataclass(frozen=True)
class RepositoryConfig:
    path: Path
    threads: int | None = None
    load_at_start: tuple[str, ...] = ("*",)
    allows_control: bool = False  # clients may load and unload models


def serve(
    language: LanguageConfig | None, repository: RepositoryConfig | None, config: ServerConfig
) -> None:
    """Runs until interrupted. The port opens first, and answers 503 while the models load."""
    check_membership(config)
    started_at = time.monotonic()
    server = Server(config)
    with ExitStack() as stack:
        models = _add_models(server, language) if language else None
        publisher = None
        if language is not None and language.publisher is not None:
            publisher = _open_publisher(language.publisher, stack)
        load_repository = _add_repository(server, repository) if repository else None
        predictor = server.kserve.predictor if server.kserve else None
        server.app.include_router(status_route(models, predictor))
        http = stack.enter_context(server.listen())
        logger.info("Listening at %s, which answers 503 until the models are ready", http.url)

        plans = prepare_models(language) if language else []
        # The repository comes first, since the KV cache is sized from the memory that is left.
        if load_repository is not None:
            http.run(load_repository())
        names = [state.name for state in predictor.states() if state.info] if predictor else []
        if language is not None and models is not None:
            aliases = [model.names for model in language.models]
            models.start(plans, aliases, publisher)
            names[:0] = (model.names[0] for model in language.models)
            names += (adapter.name for adapter in language.adapters)
            if language.on_demand:
                names.append(_describe_on_demand(models))
            plans.clear()  # or they would keep an unloaded adapter in memory
        # What loading left lives for good; a collector that walked it would stall streams. Models
        # on demand come later, so the collector can free them.
        gc.collect()
        gc.freeze()
        stack.enter_context(joined(config, http.url))
        served, elapsed = ", ".join(dict.fromkeys(names)), time.monotonic() - started_at
        logger.info("Serving %s at %s (ready in %.1f s)", served or "no model", http.url, elapsed)
        http.wait()


def _describe_on_demand(models: ModelRegistry) -> str:
    count = sum(not card.is_loaded for card in models.models())
    if not count:
        logger.info("There is no model on disk to load on demand; `stoker pull` downloads one")
    return f"{count} {'model' if count == 1 else 'models'} on demand"


def _add_models(server: Server, config: LanguageConfig) -> ModelRegistry:
    peers = FleetPeers(server.config) if server.config.moves_kv else None
    models = ModelRegistry(
        server.config, server.registry, config.on_demand, config.share_kv_events, peers
    )
    if peers is not None:
        _add_transfer(server, models, peers)
    fetcher = ImageFetcher(server.config.allowed_media_domains)
    server.app.include_router(openai_routes(models, fetcher, models))
    server.app.include_router(anthropic_routes(models, fetcher))
    server.app.include_router(ollama_routes(models, models, models))
    server.app.include_router(pooling_routes(models))
    server.app.include_router(generation_routes(models))
    server.app.include_router(model_host_routes(models))
    if config.on_demand and config.on_demand.allow_pull:
        logger.warning("Every client may download models from the Hub to this machine's disk")
    if any(model.engine.enable_lora for model in config.models):
        logger.warning("Every client may load LoRA adapters, from any folder or from the hub")
        server.app.include_router(lora_routes(AdapterLoader(models)))
    else:
        off = "loading and unloading adapters is off; --allow-runtime-lora-updating turns it on"
        server.app.include_router(closed_lora_routes(partial(ForbiddenError, off)))
    server.health_checks.append(models.check_health)
    server.health.liveness_checks.append(models.check_alive)
    server.lifetimes.append(models.watched)
    server.hooks.drain.append(models.drain)
    server.hooks.abort.append(models.abort)
    server.hooks.stop_work.append(models.close)
    return models


def _add_transfer(server: Server, models: ModelRegistry, peers: FleetPeers) -> None:
    def caches() -> list[SharedCache]:
        return [cache for each in models.language_models() if (cache := each.shared_cache)]

    bandwidth = Bandwidth(server.config.kv_transfer_bandwidth * 1e6)
    server.app.include_router(transfer_routes(peers, caches, bandwidth))
    server.middleware.append(partial(SignedHeaders, peers=peers))
    server.lifetimes.append(peers.running)
    server.hooks.farewell.append(partial(hand_over, peers, models.language_models))


def _open_publisher(config: PublisherConfig, stack: ExitStack) -> Publisher:
    publisher = stack.enter_context(closing(Publisher(config)))
    logger.info("Publishing KV events, which hold prompts, at %s", publisher.config.endpoint)
    return publisher


def prepare_models(config: LanguageConfig) -> list[ModelPlan]:
    """Checks all before it downloads any weights, and all weights before any are loaded."""
    plans = [plan_model(model.engine) for model in config.models]
    num_generators = sum(plan.task == "generate" for plan in plans)
    if config.publisher is not None and num_generators != 1:
        raise StokerError(f"--kv-events-config needs one language model, not {num_generators}")
    if not num_generators and any(each.engine.chat_template is not None for each in config.models):
        raise StokerError("--chat-template needs a language model")
    plans = plan_lora_modules(plans, [model.names for model in config.models], config.adapters)
    for plan in plans:
        with errors_naming(plan.config.model):
            plan.fetch_weights()
    return plans


def _add_repository(
    server: Server, config: RepositoryConfig
) -> Callable[[], Coroutine[Any, Any, None]]:
    """Returns what loads it."""
    from stoker.tensor import Repository, TensorWorker

    worker = TensorWorker()
    threads = config.threads or host.usable_cores()
    repository = Repository(config.path, worker, threads, server.config.max_queued_requests)
    server.add_tensor_worker(worker, repository if config.allows_control else None)
    return lambda: repository.start(config.load_at_start)
