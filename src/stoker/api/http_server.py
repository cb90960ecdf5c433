"""Serves an app from a background thread, which leaves the main thread to loading and signals."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from stoker.core.errors import StokerError

_GRACE_SECONDS = 5  # for requests in flight at shutdown
_LAST_WORDS_SECONDS = 3  # after the grace period, for sending errors to slow clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep idle connections


@dataclass(frozen=True)
class Hooks:
    # On the main thread, after the grace period. It must make the remaining requests end.
    stop_work: Callable[[], None]
    drain: Callable[[], None] = lambda: None  # on the loop, as the grace period begins
    lifetime: Callable[[], AbstractAsyncContextManager[object]] = nullcontext  # around all of it


class _SleepingServer(uvicorn.Server):
    """Waits to be stopped. uvicorn's own loop polls ten times a second, even when idle."""

    def __init__(self, config: uvicorn.Config, hooks: Hooks) -> None:
        super().__init__(config)
        self._hooks = hooks
        self.loop: Future[asyncio.AbstractEventLoop] = Future()  # set once it serves
        self.stop_requested: Future[None] = Future()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._hooks.lifetime():
            await super().serve(sockets)

    async def main_loop(self) -> None:
        self.loop.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(self.stop_requested)
        self._hooks.drain()


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    api_keys: tuple[str, ...] = ()


class HttpServer:
    def __init__(self, app: ASGIApp, host: str, port: int, hooks: Hooks) -> None:
        self._stop_work = hooks.stop_work
        self._socket = _listen(host, port)
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._socket.getsockname()[1]}"
        self._server = _SleepingServer(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_GRACE_SECONDS + _LAST_WORDS_SECONDS,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ),
            hooks,
        )
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="stoker-http", daemon=True).start()
        self.loop = self._server.loop.result()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._server.stop_requested.set_result(None)
        try:
            self._ended.wait(_GRACE_SECONDS)
        finally:  # a second signal cuts the grace period short
            self._stop_work()
        self._ended.wait()

    def wait(self) -> None:
        """Until a signal interrupts it."""
        self._ended.wait()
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
