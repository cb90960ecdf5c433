"""Tells an engine that is stuck from one that is only slow."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from stoker.config.server import BUSY_STEP_FACTOR
from stoker.runtime.model_thread import ModelThread

logger = logging.getLogger(__name__)

_LOOKS = 4  # in one timeout
_MIN_CPU_SHARE = 0.05  # of a core, which computing exceeds even on a crowded machine


class Watchdog:
    """Stuck means that some model has work, and yet no model's step has ended for too long.

    A long step or a compilation uses the CPU, so it is given more time; but not for ever, since a
    hang can spin too. Time is counted in looks, so a process that was suspended is not blamed.
    """

    def __init__(self, thread: ModelThread, timeout: float) -> None:
        self.interval = timeout / _LOOKS  # seconds
        self._thread = thread
        self._step: int | None = None
        self._cpu_seconds = 0.0
        self._num_looks = self._num_idle_looks = 0  # during this step; the idle ones in a row
        self._problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Why the health checks must fail. It is None again as soon as the step ends."""
        return self._problem if self._thread.awaited_step == self._step else None

    @asynccontextmanager
    async def watching(self, on_stuck: Callable[[str], None]) -> AsyncIterator[None]:
        """`on_stuck` is given the problem at each look that finds one."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(self.interval)
                known = self.problem
                self.look()
                if problem := self.problem:
                    if not known:
                        logger.error("Health checks fail until it moves again: %s", problem)
                    on_stuck(problem)

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    def look(self) -> None:
        """To be called each `interval` on the event loop, whose own CPU time does not count."""
        step, cpu_seconds = self._thread.awaited_step, time.process_time() - time.thread_time()
        is_computing = cpu_seconds - self._cpu_seconds > _MIN_CPU_SHARE * self.interval
        self._cpu_seconds = cpu_seconds
        if step is None or step != self._step:
            self._step, self._problem = step, None
            self._num_looks = self._num_idle_looks = 0
            return
        self._num_looks += 1
        self._num_idle_looks = 0 if is_computing else self._num_idle_looks + 1
        if self._num_idle_looks >= _LOOKS or self._num_looks >= _LOOKS * BUSY_STEP_FACTOR:
            seconds = self._num_looks * self.interval
            self._problem = self._problem or f"the engine is stuck: a step has taken {seconds:g} s"
