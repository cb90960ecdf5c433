"""Putting tensor models into a Server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from stoker.entrypoints.server import Server
from stoker.protocol.predictor import ModelControl, Predictor
from stoker.server.worker_routes import tensor_routes
from stoker.tensor.kserve.service import KServe

if TYPE_CHECKING:
    from stoker.tensor.worker import TensorWorker


def add_predictor(
    server: Server, predictor: Predictor, control: ModelControl | None = None
) -> None:
    server.kserve = KServe(predictor, control)
    server.health_checks.append(predictor.check_health)
    server.app.include_router(tensor_routes(predictor))


def add_tensor_worker(
    server: Server, worker: "TensorWorker", control: ModelControl | None = None
) -> None:
    from stoker.tensor.metrics import TensorMetrics

    @asynccontextmanager
    async def lifetime() -> AsyncIterator[None]:
        try:
            yield
        finally:
            await worker.close()

    add_predictor(server, worker, control)
    worker.stuck_timeout = server.config.stuck_timeout
    server.health.liveness_checks.append(worker.check_alive)
    server.registry.register(TensorMetrics(worker))
    server.lifetimes.append(lifetime)
    server.hooks.abort.append(worker.abort)
