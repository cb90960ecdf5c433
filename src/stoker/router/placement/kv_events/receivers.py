"""Runs receivers on a thread of their own, for a program that has no event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Hashable
from typing import Any


class Receivers:
    """The thread lives from the first `start` to `close`. Safe to call from several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def start(self, key: Hashable, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Replaces the receiver that has the same key."""

        async def begin() -> None:
            self._tasks[key] = asyncio.create_task(run())
            await asyncio.sleep(0)  # once it has begun, cancelling it closes its sockets

        with self._lock:
            self.stop(lambda other: other == key)
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=loop.run_forever, name="stoker-kv", daemon=True)
                thread.start()
                self._running = loop, thread
            asyncio.run_coroutine_threadsafe(begin(), self._running[0]).result()

    def stop(self, is_meant: Callable[[Hashable], bool]) -> None:
        async def end() -> None:
            tasks = [self._tasks.pop(key) for key in list(self._tasks) if is_meant(key)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        with self._lock:
            if self._running is not None:
                asyncio.run_coroutine_threadsafe(end(), self._running[0]).result()

    def close(self) -> None:
        with self._lock:
            self.stop(lambda key: True)
            if self._running is not None:
                loop, thread = self._running
                self._running = None
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.close()
