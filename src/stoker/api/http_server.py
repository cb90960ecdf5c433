"""Serves an app from a background thread, which leaves the main thread to loading and signals."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from stoker.api.http_protocol import OneWriteProtocol
from stoker.core.errors import StokerError

Lifetime = Callable[[], AbstractAsyncContextManager[object]]

_GRACE_SECONDS = 5  # for requests in flight at shutdown
_LAST_WORDS_SECONDS = 3  # after the grace period, for sending errors to slow clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep idle connections


@dataclass
class Hooks:
    """For shutdown. After the grace period, the last two must make the remaining requests end."""

    drain: list[Callable[[], None]] = field(default_factory=list)  # on the loop, as it begins
    abort: list[Callable[[], None]] = field(default_factory=list)  # on the loop
    stop_work: list[Callable[[], None]] = field(default_factory=list)  # may block


class _SleepingServer(uvicorn.Server):
    """Waits to be stopped. uvicorn's own loop polls ten times a second, even when idle."""

    def __init__(self, config: uvicorn.Config, lifetime: Lifetime, hooks: Hooks) -> None:
        super().__init__(config)
        self._lifetime = lifetime
        self._hooks = hooks
        self.loop: Future[asyncio.AbstractEventLoop] = Future()  # set once it serves
        self.stop_requested: Future[None] = Future()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._lifetime():
            await super().serve(sockets)

    async def main_loop(self) -> None:
        self.loop.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(self.stop_requested)
        for drain in self._hooks.drain:
            drain()


class HttpServer:
    def __init__(
        self, app: ASGIApp, host: str, port: int, lifetime: Lifetime, hooks: Hooks
    ) -> None:
        """`lifetime` is entered on the loop, around all serving."""
        self._hooks = hooks
        self._socket = _listen(host, port)
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._socket.getsockname()[1]}"
        self._server = _SleepingServer(
            uvicorn.Config(
                app,
                http=OneWriteProtocol,
                log_config=None,
                log_level="warning",
                access_log=False,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                timeout_graceful_shutdown=_GRACE_SECONDS + _LAST_WORDS_SECONDS,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ),
            lifetime,
            hooks,
        )
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="stoker-http", daemon=True).start()
        self._loop = self._server.loop.result()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._server.stop_requested.set_result(None)
        try:
            self._ended.wait(_GRACE_SECONDS)
        finally:  # a second signal cuts the grace period short
            for abort in self._hooks.abort:
                with suppress(RuntimeError):  # the loop has closed, with nothing in flight
                    self._loop.call_soon_threadsafe(abort)
            for stop in self._hooks.stop_work:
                stop()
        self._ended.wait()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """On the server's loop, to its end. A signal cancels it."""
        running = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            running.result()
        finally:
            running.cancel()

    def wait(self) -> None:
        """Until a signal interrupts it, or another thread has stopped the server."""
        self._ended.wait()
        if not self._server.stop_requested.done():
            raise StokerError("the HTTP server stopped unexpectedly")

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
