"""Runs the engine on a thread of its own, so that a long step never holds up the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from stoker.engine.pacing import Pacer
from stoker.protocol.errors import UnavailableError, first_line
from stoker.protocol.kv_events.publisher import Publisher
from stoker.protocol.outputs import Delta
from stoker.runtime.device_lock import DeviceLock
from stoker.runtime.generation.event_hub import EventHub
from stoker.runtime.generation.llm_engine import LLMEngine, Outcome
from stoker.runtime.generation.metrics import EngineMetrics
from stoker.runtime.generation.output_processor import OutputProcessor
from stoker.runtime.metric_families import MetricFamilies
from stoker.runtime.threads import join_briefly

logger = logging.getLogger(__name__)

# Outcomes that a reader may fall behind by, before its request is paused.
_MAX_UNREAD = 256
_MAX_UNREAD_PER_CHOICE = 8


@dataclass(eq=False)
class Job:
    """A request's choices, and where their outcomes go."""

    choices: list[OutputProcessor]
    outcomes: asyncio.Queue[Outcome] = field(default_factory=asyncio.Queue)
    is_paused: bool = False  # the event loop's
    set_aside: list[OutputProcessor] = field(
        default_factory=list
    )  # the engine's: unfinished, while paused


class EngineThread:
    """All methods but `stop` belong to one event loop, whose thread owns `_jobs`."""

    def __init__(
        self,
        engine: LLMEngine,
        families: MetricFamilies,
        model_name: str,
        publisher: Publisher | None,
        turns: DeviceLock,
    ) -> None:
        self._turns = turns
        self._engine = engine
        engine.engine.pacer = Pacer()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: dict[OutputProcessor, Job] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        # Each has one writer. Their difference is what arrived during the current step.
        self._num_submitted = self._num_added = 0
        self._metrics = EngineMetrics(
            families,
            model_name,
            engine.engine,
            num_arriving=lambda: self._num_submitted - self._num_added,
        )
        self._events = EventHub(
            engine.engine.scheduler, publisher, self._commands.put, self._call_on_loop
        )
        self.failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="stoker-engine", daemon=True)
        self._thread.start()

    @property
    def num_sequences(self) -> int:
        return len(self._engine.engine.scheduler.running) + self.num_waiting

    @property
    def num_waiting(self) -> int:
        return self.num_held_back + self._num_submitted - self._num_added

    @property
    def num_held_back(self) -> int:
        """Of those that wait, the ones that the scheduler has been told of."""
        return len(self._engine.engine.scheduler.waiting)

    @property
    def cache_usage(self) -> float:
        return self._engine.engine.scheduler.cache.usage

    def follow_events(self) -> AsyncGenerator[bytes, None]:
        self._attach()
        self._events.check_room()
        return self._events.follow()

    def close_events(self) -> None:
        self._events.close()

    def submit(self, job: Job) -> None:
        self._attach()
        self._jobs.update(dict.fromkeys(job.choices, job))
        self._num_submitted += len(job.choices)
        self._commands.put(partial(self._add, job.choices))

    async def receive(self, job: Job) -> Outcome:
        if job.is_paused and job.outcomes.empty():
            job.is_paused = False
            self._commands.put(partial(self._resume, job))
        return await job.outcomes.get()

    def fail_jobs(self, failure: str) -> None:
        for job in set(self._jobs.values()):
            job.outcomes.put_nowait(UnavailableError(failure))

    def withdraw(self, job: Job) -> None:
        """Ends every submitted job, finished or not."""
        for choice in job.choices:
            del self._jobs[choice]
        self._commands.put(partial(self._cancel, job))

    def stop(self) -> None:
        self._fail("the server is shutting down")
        self._commands.put(None)
        join_briefly(self._thread)

    def _attach(self) -> None:
        self._loop = asyncio.get_running_loop()
        # After `_loop` is set: a failure is either seen here or reported to the loop.
        if self.failure is not None:
            raise UnavailableError(self.failure)

    def _run(self) -> None:
        try:
            while self._obey_commands():
                self._step()
        except Exception as error:
            logger.exception("The engine died")
            self._fail(f"the engine died: {first_line(error)}")
        finally:
            self._turns.rest(self)

    def _fail(self, failure: str) -> None:
        self.failure = failure
        self._call_on_loop(self._events.close)
        self._call_on_loop(partial(self.fail_jobs, failure))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # at shutdown, the loop closes first
                self._loop.call_soon_threadsafe(callback)

    def _obey_commands(self) -> bool:
        """Sleeps until there is work. False once told to stop."""
        while not self._engine.engine.is_busy or not self._commands.empty():
            if self._commands.empty():
                self._turns.rest(self)
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _add(self, choices: list[OutputProcessor]) -> None:
        self._engine.add(choices)
        self._num_added += len(choices)

    def _cancel(self, job: Job) -> None:
        self._metrics.record_end("abort", len(self._engine.cancel(job.choices) + job.set_aside))

    def _pause(self, job: Job) -> None:
        """As in a preemption, its blocks stay cached until others need them."""
        job.set_aside = self._engine.cancel(job.choices)

    def _resume(self, job: Job) -> None:
        self._engine.add(job.set_aside)
        job.set_aside = []

    def _step(self) -> None:
        with self._turns.take(self):
            outcomes = self._engine.step()
        self._events.flush()
        deltas = [(choice, delta) for choice, delta in outcomes if isinstance(delta, Delta)]
        self._metrics.record_step(deltas)
        if len(deltas) < len(outcomes):
            self._metrics.record_end("error", len(outcomes) - len(deltas))
        if outcomes:
            self._call_on_loop(partial(self._deliver, outcomes))

    def _deliver(self, outcomes: list[tuple[OutputProcessor, Outcome]]) -> None:
        for choice, outcome in outcomes:
            if job := self._jobs.get(choice):
                job.outcomes.put_nowait(outcome)
                limit = _MAX_UNREAD + _MAX_UNREAD_PER_CHOICE * len(job.choices)
                if job.outcomes.qsize() > limit and not job.is_paused:
                    job.is_paused = True
                    self._commands.put(partial(self._pause, job))
