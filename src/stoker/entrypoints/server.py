"""What every Stoker server has: an HTTP port, perhaps a gRPC one, and an orderly end."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, ProcessCollector

from stoker.config.server import ServerConfig
from stoker.protocol.fleet_key import FleetDoor, Role
from stoker.router.scoring.base import Scorer
from stoker.server.app import create_app, finish_app
from stoker.server.exposure import warn_if_exposed
from stoker.server.health import Health
from stoker.server.http_server import Hooks, HttpServer, Lifetime
from stoker.tensor.kserve.service import KServe

Callback = Callable[[], None]


@dataclass
class Server:
    """Parts add their routes and hooks, and then it is run."""

    config: ServerConfig
    role: Role = "worker"
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    health_checks: list[Callback] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)
    hooks: Hooks = field(default_factory=Hooks)
    health: Health = field(default_factory=Health)
    kserve: KServe | None = None
    scorer: Scorer | None = None
    grpc_address: str | None = None  # once it runs
    app: FastAPI = field(init=False)

    def __post_init__(self) -> None:
        ProcessCollector(registry=self.registry)
        key = self.config.fleet_key
        self._door = None if key is None else FleetDoor(key, self.role)
        self.app = create_app(self.check_health, self.registry, self._door)

    def check_health(self) -> None:
        """Readiness."""
        self.health.check_open()
        for check in self.health_checks:
            check()

    def listen(self) -> HttpServer:
        """A context manager."""
        kserve_routes = None
        if self.kserve is not None:
            from stoker.tensor.kserve.http import KServeRoutes  # protobuf is slow to import

            self.kserve.health = self.health
            kserve_routes = partial(KServeRoutes, service=self.kserve)
        app = finish_app(self.app, kserve_routes, self.config, self.health, self.role, self._door)
        http = HttpServer(app, self.config, self._lifetime, self.hooks, self.health)
        warn_if_exposed(self.config, http.url)
        return http

    @asynccontextmanager
    async def _lifetime(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for lifetime in self.lifetimes:
                await stack.enter_async_context(lifetime())
            if self.config.grpc_port is not None:
                self.grpc_address = await stack.enter_async_context(self._grpc())
            yield

    def _grpc(self) -> AbstractAsyncContextManager[str]:
        from stoker.router.scoring.grpc_service import scoring_service
        from stoker.server.grpc_server import serving_grpc
        from stoker.tensor.kserve.grpc_service import kserve_service

        services = [kserve_service(self.kserve)] if self.kserve else []
        services += [scoring_service(self.scorer)] if self.scorer else []
        return serving_grpc(services, self.config, self.health)
