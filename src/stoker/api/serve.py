"""One model behind the HTTP frontends."""

import gc
import logging
import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector

from stoker.api.http_server import HttpServer
from stoker.api.loading import load_text_engine
from stoker.core.config import EngineConfig
from stoker.frontends.app import create_app
from stoker.workers.llm.worker import LLMWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    served_model_names: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = ()


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    """Runs until interrupted. The port opens first, and answers 503 while the model loads."""
    started_at = time.monotonic()
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    names = config.served_model_names or (engine_config.model,)
    worker = LLMWorker(engine_config.model, names, registry)
    app = create_app(worker, registry, config.api_keys)
    with HttpServer(app, config.host, config.port, worker.stop) as server:
        logger.info("Listening at %s, which answers 503 until the model is ready", server.url)
        engine = load_text_engine(engine_config)
        # What loading left lives for good; a collector that walked it would stall streams.
        gc.collect()
        gc.freeze()
        worker.start(engine)
        elapsed = time.monotonic() - started_at
        logger.info("Serving %s at %s (ready in %.1f s)", names[0], server.url, elapsed)
        server.wait()
