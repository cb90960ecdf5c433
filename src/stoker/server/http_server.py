"""Serves an app from a background thread, which leaves the main thread to loading and signals."""

import asyncio
import errno
import logging
import math
import resource
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_transfer import BLOCKS_PATH
from stoker.server.http_protocol import HttpProtocol
from stoker.server.http_shortcut import ShortcutProtocol
from stoker.server.middleware.health import Health
from stoker.server.tls import server_context
from stoker.utils.addresses import netloc
from stoker.utils.signals import WAKE_SECONDS

Lifetime = Callable[[], AbstractAsyncContextManager[object]]

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 2  # after the grace period, for sending errors to the clients that remain
_CLOSE_SECONDS = 1  # an idle TLS client may never answer a goodbye
_POLL_SECONDS = 0.02
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep idle connections


@dataclass
class Hooks:
    """What a shutdown calls. After the grace period, `abort` and `stop_work` end all requests."""

    drain: list[Callable[[], None]] = field(default_factory=list)  # on the loop, as it begins
    # Started then too, and given the grace period.
    farewell: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)
    abort: list[Callable[[], None]] = field(default_factory=list)  # on the loop
    stop_work: list[Callable[[], None]] = field(default_factory=list)  # may block


class _SleepingServer(uvicorn.Server):
    """Waits to be stopped. uvicorn's own loop polls ten times a second, even when idle."""

    def __init__(self, config: uvicorn.Config, lifetime: Lifetime, health: Health) -> None:
        super().__init__(config)
        self._lifetime = lifetime
        self._health = health
        self.loop: Future[asyncio.AbstractEventLoop] = Future()  # set once it serves
        self.stop_requested: Future[None] = Future()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._lifetime():
            await super().serve(sockets)

    async def main_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self.loop.set_result(loop)
        await asyncio.wrap_future(self.stop_requested)
        await self.until_idle(_FLUSH_SECONDS)
        loop.call_later(_CLOSE_SECONDS, self._drop_connections)

    async def until_idle(self, seconds: float) -> bool:
        """Waits until no request runs and all output is read. False if the time ran out first."""
        deadline = time.monotonic() + seconds
        while self._health.num_running or any(map(_awaits_a_client, self._connections())):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    def _drop_connections(self) -> None:
        for connection in self._connections():
            connection.transport.abort()

    def _connections(self) -> list[HttpProtocol]:
        return [each for each in self.server_state.connections if isinstance(each, HttpProtocol)]


class HttpServer:
    def __init__(
        self, app: ASGIApp, config: ServerConfig, lifetime: Lifetime, hooks: Hooks, health: Health
    ) -> None:
        """Binds the port. `lifetime` is entered on the event loop, around all serving."""
        self._hooks = hooks
        self._health = health
        self._grace_seconds = config.shutdown_timeout
        self._deadline = math.inf  # of the grace period, by time.monotonic
        self._farewells: list[Future[None]] = []
        protocol: Any = partial(ShortcutProtocol, client_timeout=config.client_timeout)
        settings = uvicorn.Config(
            app,
            http=protocol,
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=_CLOSE_SECONDS + 1,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        settings.load()
        settings.ssl = server_context(config)
        if config.ssl_ca_certs is not None and not config.ssl_cert_reqs:
            logger.warning("Clients' certificates are not checked without --ssl-cert-reqs 2")
        _allow_many_connections()
        self._socket = _listen(config.host, config.port)
        scheme = "http" if settings.ssl is None else "https"
        self.url = f"{scheme}://{netloc(config.host, self._socket.getsockname()[1])}"
        self._server = _SleepingServer(settings, lifetime, health)
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="stoker-http", daemon=True).start()
        self._loop = self._server.loop.result()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """The port stays open through the grace period, for probes and to refuse new work."""
        try:
            self._begin_draining()
            if not self._ended.is_set():
                self.run(self._drain())
        finally:  # a second signal cuts the grace period short
            try:
                for abort in self._hooks.abort:
                    self._call_on_loop(abort)
                for stop in self._hooks.stop_work:
                    stop()
            finally:
                self._server.stop_requested.set_result(None)
                self._ended.wait()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` on the server's event loop, and waits for it. A signal cancels it."""
        running = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not futures.wait([running], WAKE_SECONDS).done:
                pass
            running.result()
        finally:
            running.cancel()

    def wait(self) -> None:
        """Blocks until a signal interrupts it, or another thread has stopped the server."""
        try:
            while not self._ended.wait(WAKE_SECONDS):
                pass
        except KeyboardInterrupt:
            self._begin_draining()  # at once: leaving a router comes next, and can take a while
            raise
        if not self._server.stop_requested.done():
            raise StokerError("the HTTP server stopped unexpectedly")

    def _begin_draining(self) -> None:
        if not self._health.is_draining:
            self._deadline = time.monotonic() + self._grace_seconds
            self._health.is_draining = True
            for drain in self._hooks.drain:
                self._call_on_loop(drain)
            if not self._ended.is_set():
                start = partial(asyncio.run_coroutine_threadsafe, loop=self._loop)
                self._farewells = [start(farewell()) for farewell in self._hooks.farewell]

    async def _drain(self) -> None:
        if count := self._health.num_running:
            logger.info("Shutting down; running requests (%d) get %g s", count, self._grace_seconds)
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                await asyncio.gather(*map(asyncio.wrap_future, self._farewells))
        except TimeoutError:
            pass
        except Exception:  # the running requests still get their time
            logger.exception("A part of the shutdown failed")
        if not await self._server.until_idle(self._deadline - time.monotonic()):
            logger.warning("--shutdown-timeout has passed; ending the requests that remain")

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, with nothing in flight
            self._loop.call_soon_threadsafe(callback)

    def _run(self) -> None:
        try:
            self._server.run([self._socket])
        except BaseException as error:
            if self._server.loop.done():
                raise
            self._server.loop.set_exception(error)
        finally:
            self._socket.close()
            self._ended.set()


def _awaits_a_client(connection: HttpProtocol) -> bool:
    """KV blocks that are not read are only a miss, and their worker may be cut off for good."""
    return connection.has_unread and not (
        connection.cycle and connection.cycle.scope["path"] == BLOCKS_PATH
    )


def _allow_many_connections() -> None:
    """The usual soft limit of 1024 descriptors would be reached before any queue is full."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StokerError(
                f"port {port} on {host} is already in use; choose another with --port"
            ) from None
        raise StokerError(f"cannot listen on {host}:{port}: {error.strerror}") from None
