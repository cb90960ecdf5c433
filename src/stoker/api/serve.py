"""One model behind the HTTP frontends."""

import gc
import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector

from stoker.api.http_server import Hooks, HttpServer, ServerConfig
from stoker.api.loading import load_text_engine
from stoker.core.config import EngineConfig
from stoker.frontends.app import create_app
from stoker.frontends.worker_routes import worker_routes
from stoker.kvevents.publisher import Publisher, PublisherConfig
from stoker.workers.llm.worker import LLMWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerConfig:
    served_model_names: tuple[str, ...] = ()
    share_kv_events: bool = True  # with routers, over HTTP
    publisher: PublisherConfig | None = None


def serve(engine_config: EngineConfig, worker_config: WorkerConfig, config: ServerConfig) -> None:
    """Runs until interrupted. The port opens first, and answers 503 while the model loads."""
    started_at = time.monotonic()
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    names = worker_config.served_model_names or (engine_config.model,)
    with ExitStack() as stack:
        publisher = None
        if worker_config.publisher is not None:
            publisher = stack.enter_context(closing(Publisher(worker_config.publisher)))
            logger.info(
                "Publishing KV events, which hold prompts, at %s", publisher.config.endpoint
            )
        worker = LLMWorker(
            engine_config.model, names, registry, publisher, worker_config.share_kv_events
        )
        app = create_app(worker, registry, config.api_keys)
        app.include_router(worker_routes(worker))
        hooks = Hooks(worker.stop, worker.drain)
        server = stack.enter_context(HttpServer(app, config.host, config.port, hooks))
        logger.info("Listening at %s, which answers 503 until the model is ready", server.url)
        engine = load_text_engine(engine_config)
        # What loading left lives for good; a collector that walked it would stall streams.
        gc.collect()
        gc.freeze()
        worker.start(engine)
        elapsed = time.monotonic() - started_at
        logger.info("Serving %s at %s (ready in %.1f s)", names[0], server.url, elapsed)
        server.wait()
