"""A whole batch: check both files, load the models, run what has no answer yet."""

import asyncio
import gc
import json
import logging
import signal
import sqlite3
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import uvloop
from prometheus_client import CollectorRegistry, start_http_server
from starlette.types import ASGIApp

from stoker.config.server import ServerConfig
from stoker.entrypoints.batch.index import BatchIndex
from stoker.entrypoints.batch.output import OutputFile
from stoker.entrypoints.batch.runner import BatchRunner
from stoker.entrypoints.batch.staging import check_distinct, local_output, seekable_input, shown
from stoker.entrypoints.serve import LanguageConfig, prepare_models
from stoker.multimodal.fetch import ImageFetcher
from stoker.protocol.errors import StokerError
from stoker.runtime.model_plan import LLMPlan, ModelPlan
from stoker.runtime.registry import ModelRegistry
from stoker.server.app import create_app
from stoker.server.openai.routes import openai_routes
from stoker.server.pooling.routes import pooling_routes
from stoker.server.validation import unsupported_fields

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchConfig:
    input_file: str  # a path, a URL, or "-"; as is the next
    output_file: str
    tmp_dir: Path | None = None
    overwrite: bool = False
    max_inflight: int | None = None
    enable_metrics: bool = False  # at the server's host and port


def run_batch(batch: BatchConfig, language: LanguageConfig, server: ServerConfig) -> None:
    """Raises KeyboardInterrupt if it is signalled, and StokerError if every row fails."""
    check_distinct(batch.input_file, batch.output_file)
    engine = language.models[0].engine
    with ExitStack() as stack:
        stack.enter_context(_index_errors())
        source = stack.enter_context(seekable_input(batch.input_file, batch.tmp_dir))
        index = stack.enter_context(closing(BatchIndex(source, shown(batch.input_file))))
        index.read_input()
        folders = batch.tmp_dir, engine.cache_folder
        path = stack.enter_context(local_output(batch.output_file, *folders))
        output = stack.enter_context(closing(OutputFile(path, index, batch.overwrite)))
        output.read_earlier_rows()
        plans = prepare_models(language)
        output.check_model(model_digest := _digest(plans))
        if index.num_answered:
            logger.info("%d of %d rows are answered already", index.num_answered, index.num_rows)
        num_failed = 0
        if index.num_answered < index.num_rows:
            with _serving(plans, language, server, batch.enable_metrics) as app:
                output.start()
                runner = BatchRunner(app, index, output, model_digest)
                _run(runner, index, batch.max_inflight or 2 * engine.max_num_seqs)
                num_failed = runner.num_failed
        else:
            output.start()
        output.finish()
    target = "the standard output" if batch.output_file == "-" else shown(batch.output_file)
    if num_failed and num_failed == index.num_rows:
        raise StokerError(f"every row failed; each one's `error` in {target} has the cause")
    level = logging.WARNING if num_failed or not index.num_rows else logging.INFO
    logger.log(level, "Wrote %d rows to %s, of which %d failed", index.num_rows, target, num_failed)


def _run(runner: BatchRunner, index: BatchIndex, max_inflight: int) -> None:
    count, started_at = index.num_rows - index.num_answered, time.monotonic()
    logger.info("Running %d rows", count)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:  # it wakes for each token
        is_whole = loop.run(_unless_signalled(runner.run(max_inflight)))
    if not is_whole:
        counts = index.num_answered, index.num_rows
        logger.warning("Stopped after %d of %d rows; the same command goes on", *counts)
        raise KeyboardInterrupt
    logger.info("Ran %d rows in %.1f s", count, time.monotonic() - started_at)


async def _unless_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """Returns whether the work ended by itself."""
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as Ctrl-C is, in a background job
            loop.add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return not task.cancelled()


@contextmanager
def _serving(
    plans: Sequence[ModelPlan], language: LanguageConfig, config: ServerConfig, has_metrics: bool
) -> Iterator[ASGIApp]:
    """The server's routes, over loaded models."""
    metrics = CollectorRegistry()
    with ExitStack() as stack:
        if has_metrics:
            stack.enter_context(_metrics_server(config, metrics))
        models = stack.enter_context(closing(ModelRegistry(config, metrics, shares_events=False)))
        models.start(plans, [model.names for model in language.models])
        app = create_app(models.check_health, metrics, None)
        app.include_router(openai_routes(models, ImageFetcher(config.allowed_media_domains)))
        app.include_router(pooling_routes(models))
        if config.ignore_unknown_parameters:
            stack.enter_context(unsupported_fields("log"))
        gc.freeze()  # or the collector would walk all that loading left, again and again
        stack.callback(gc.unfreeze)
        yield app


@contextmanager
def _metrics_server(config: ServerConfig, metrics: CollectorRegistry) -> Iterator[None]:
    try:
        server, _ = start_http_server(config.port, config.host, metrics)
    except OSError as error:
        place = f"{config.host}:{config.port}"
        raise StokerError(f"cannot serve metrics at {place}: {error.strerror}") from None
    logger.info("Metrics are at http://%s:%d/metrics", config.host, server.server_port)
    with server:
        try:
            yield
        finally:
            server.shutdown()


def _digest(plans: Sequence[ModelPlan]) -> str:
    """Of the checkpoints and adapters, wherever they lie and however they are loaded."""
    parts = []
    for plan in plans:
        config = json.dumps(dict(plan.checkpoint.config.values), sort_keys=True, default=str)
        parts.append(plan.checkpoint.sample_digest() + config)
        if isinstance(plan, LLMPlan):
            parts += (each.digest for each in (plan.own_adapter, *plan.adapters) if each)
    return sha256(" ".join(sorted(parts)).encode()).hexdigest()[:8]


@contextmanager
def _index_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StokerError(
            f"cannot keep the batch's index in a temporary file: {error}; TMPDIR sets its folder"
        ) from None
