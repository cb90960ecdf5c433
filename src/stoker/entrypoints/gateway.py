"""A router's fleet behind the endpoint picker's protocol, on a gRPC port of its own."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from stoker.entrypoints.server import Server
from stoker.protocol.errors import StokerError
from stoker.router.fleet.fleet import Fleet
from stoker.router.gateway.health import health_service
from stoker.router.gateway.picker import FleetPicker
from stoker.router.gateway.service import picker_service
from stoker.router.metrics import RouterMetrics
from stoker.router.router import Router
from stoker.server.grpc_server import serving_grpc

logger = logging.getLogger(__name__)


def add_picker(
    server: Server,
    router: Router,
    fleet: Fleet,
    port: int,
    metrics: RouterMetrics,
    num_fallbacks: int,
    max_requests: int,
) -> None:
    picker = FleetPicker(fleet, router.balancer, metrics, num_fallbacks, max_requests)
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
        async with AsyncExitStack() as stack:
            try:
                address = await stack.enter_async_context(
                    serving_grpc(services, config, server.health)
                )
            except StokerError as error:
                raise StokerError(str(error).replace("--grpc-port", "--ext-proc-port")) from None
            logger.info("Picking endpoints at %s", address)
            yield

    server.lifetimes.append(serving)
