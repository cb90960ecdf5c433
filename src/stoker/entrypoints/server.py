"""What every Stoker server has: an HTTP port, perhaps a gRPC one, and an orderly end."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.types import ASGIApp

from stoker import tensor
from stoker.config.server import ServerConfig
from stoker.protocol.fleet_key import FleetDoor, Role
from stoker.protocol.predictor import ModelControl, Predictor
from stoker.server.app import add_middleware, create_app
from stoker.server.http_server import Hooks, HttpServer, Lifetime
from stoker.server.middleware.auth import warn_if_exposed
from stoker.server.middleware.health import Health


@dataclass
class Server:
    """An entry point adds its routes, health checks and shutdown hooks, and then calls `listen`."""

    config: ServerConfig
    role: Role = "worker"
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    health_checks: list[Callable[[], None]] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)
    hooks: Hooks = field(default_factory=Hooks)
    health: Health = field(default_factory=Health)
    kserve: tensor.KServe | None = None
    middleware: list[Callable[[ASGIApp], ASGIApp]] = field(default_factory=list)  # after auth
    grpc_services: list[Any] = field(default_factory=list)  # beside KServe's
    grpc_address: str | None = None  # once it runs
    app: FastAPI = field(init=False)

    def __post_init__(self) -> None:
        ProcessCollector(registry=self.registry)
        key = self.config.fleet_key
        self._door = None if key is None else FleetDoor(key, self.role)
        self.app = create_app(self.check_health, self.registry, self._door)

    def check_health(self) -> None:
        """Readiness: raises UnavailableError while the server should get no requests."""
        self.health.check_open()
        for check in self.health_checks:
            check()

    def add_predictor(self, predictor: Predictor, control: ModelControl | None = None) -> None:
        """Serves a worker's tensor models, to clients over KServe and to routers."""
        self.kserve = tensor.KServe(predictor, control)
        self.health_checks.append(predictor.check_health)
        self.app.include_router(tensor.tensor_routes(predictor))

    def add_tensor_worker(
        self, worker: "tensor.TensorWorker", control: ModelControl | None = None
    ) -> None:
        """Serves tensor models that run in this process, and closes them at the end."""
        self.add_predictor(worker, control)
        worker.stuck_timeout = self.config.stuck_timeout
        self.health.liveness_checks.append(worker.check_alive)
        self.registry.register(worker)
        self.lifetimes.append(lambda: aclosing(worker))
        self.hooks.abort.append(worker.abort)

    def listen(self) -> HttpServer:
        """Binds the port, and returns a context manager that serves."""
        kserve_routes = None
        if self.kserve is not None:
            self.kserve.health = self.health
            kserve_routes = partial(tensor.KServeRoutes, service=self.kserve)
        app = add_middleware(
            self.app,
            kserve_routes,
            self.config,
            self.health,
            self.role,
            self._door,
            self.middleware,
        )
        http = HttpServer(app, self.config, self._lifetime, self.hooks, self.health)
        warn_if_exposed(self.config, http.url)
        return http

    @asynccontextmanager
    async def _lifetime(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for lifetime in self.lifetimes:
                await stack.enter_async_context(lifetime())
            if self.config.grpc_port is not None:
                from stoker.server.grpc_server import serving_grpc

                services = [tensor.kserve_service(self.kserve)] if self.kserve else []
                serving = serving_grpc(services + self.grpc_services, self.config, self.health)
                self.grpc_address = await stack.enter_async_context(serving)
            yield
