"""A language model, a repository of tensor models, or both, behind the frontends."""

import gc
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker import host
from stoker.api.loading import load_text_engine
from stoker.api.membership import joined
from stoker.api.server import Server
from stoker.api.worker_parts import add_tensor_worker
from stoker.core.config import EngineConfig, ServerConfig
from stoker.frontends.openai.routes import openai_routes
from stoker.frontends.worker_routes import generation_routes, status_route
from stoker.kvevents.publisher import Publisher, PublisherConfig
from stoker.workers.llm.worker import LLMWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LanguageConfig:
    engine: EngineConfig
    served_model_names: tuple[str, ...] = ()
    share_kv_events: bool = True  # with routers, over HTTP
    publisher: PublisherConfig | None = None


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
    started_at = time.monotonic()
    server = Server(config)
    with ExitStack() as stack:
        llm = _add_language_model(server, language, stack) if language else None
        load_repository = _add_repository(server, repository) if repository else None
        predictor = server.kserve.predictor if server.kserve else None
        server.app.include_router(status_route(llm, predictor))
        http = stack.enter_context(server.listen())
        logger.info("Listening at %s, which answers 503 until the models are ready", http.url)

        # The repository comes first, since the KV cache is sized from the memory that is left.
        if load_repository is not None:
            http.run(load_repository())
        names = [state.name for state in predictor.states() if state.info] if predictor else []
        if language is not None and llm is not None:
            llm.start(load_text_engine(language.engine))
            names.insert(0, llm.models()[0].name)
        # What loading left lives for good; a collector that walked it would stall streams.
        gc.collect()
        gc.freeze()
        stack.enter_context(joined(config, http.url))
        served, elapsed = ", ".join(dict.fromkeys(names)), time.monotonic() - started_at
        logger.info("Serving %s at %s (ready in %.1f s)", served or "no model", http.url, elapsed)
        http.wait()


def _add_language_model(server: Server, config: LanguageConfig, stack: ExitStack) -> LLMWorker:
    publisher = None
    if config.publisher is not None:
        publisher = stack.enter_context(closing(Publisher(config.publisher)))
        logger.info("Publishing KV events, which hold prompts, at %s", publisher.config.endpoint)
    source = config.engine.model
    names = config.served_model_names or (source,)
    worker = LLMWorker(source, names, server.registry, publisher, config.share_kv_events)
    server.app.include_router(openai_routes(worker))
    server.app.include_router(generation_routes(worker))
    server.health_checks.append(worker.check_health)
    server.hooks.drain.append(worker.drain)
    server.hooks.stop_work.append(worker.stop)
    return worker


def _add_repository(
    server: Server, config: RepositoryConfig
) -> Callable[[], Coroutine[Any, Any, None]]:
    """Returns what loads it."""
    from stoker.workers.tensor.repository.loader import Repository
    from stoker.workers.tensor.worker import TensorWorker

    worker = TensorWorker()
    repository = Repository(config.path, worker, config.threads or host.usable_cores())
    add_tensor_worker(server, worker, repository if config.allows_control else None)
    return lambda: repository.start(config.load_at_start)
