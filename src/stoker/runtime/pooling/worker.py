"""One embedder or reranker, on a thread of its own."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.config.server import DEFAULT_QUEUE_SIZE
from stoker.protocol.errors import (
    OverloadedError,
    RequestError,
    StokerError,
    UnavailableError,
    first_line,
)
from stoker.protocol.generator import ModelCard, Task
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import ChatPrompt, Prompt
from stoker.runtime.device_lock import DeviceLock
from stoker.runtime.metric_families import MetricFamilies
from stoker.runtime.pooling.backlog import Backlog, Job
from stoker.runtime.pooling.head import Head
from stoker.runtime.pooling.inputs import Input, InputReader
from stoker.runtime.pooling.metrics import PoolingMetrics
from stoker.runtime.pooling.steppers import Stepper
from stoker.runtime.threads import join_briefly
from stoker.utils.lanes import in_lane, prompt_size

logger = logging.getLogger(__name__)


class PoolingModel(NamedTuple):
    task: Task
    reader: InputReader
    stepper: Stepper
    head: Head


class PoolingWorker:
    """All methods but `stop` belong to one event loop."""

    def __init__(
        self,
        model: PoolingModel,
        source: str,
        names: Sequence[str],
        families: MetricFamilies,
        turns: DeviceLock,
        queue_size: int = DEFAULT_QUEUE_SIZE,
    ) -> None:
        now, max_len = int(time.time()), model.reader.max_len
        self.cards = [ModelCard(name, source, max_len, now, task=model.task) for name in names]
        self._model = model
        self._turns = turns
        self._queue_size = queue_size
        self._num_reading = 0  # requests that are being tokenised
        self._jobs: set[Job] = set()
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._failure: str | None = None
        self._metrics = PoolingMetrics(families, names[0], self._num_waiting)
        self._metrics.record_backend(model.stepper.counters())
        self._thread = threading.Thread(target=self._run, name="stoker-pooling", daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if self._failure is not None:
            raise UnavailableError(self._failure)

    def stop(self) -> None:
        self._fail("the server is shutting down")
        self._arrivals.put(None)
        join_briefly(self._thread)

    def fail_requests(self, cause: str) -> None:
        for job in self._jobs.copy():
            with suppress(InvalidStateError):
                job.result.set_exception(UnavailableError(cause))

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, ChatPrompt):
            name = self.cards[0].name
            raise RequestError(f"the model {name!r} reads no messages; give a prompt", "messages")
        reader = self._model.reader
        encode = partial(reader.renderer.encode, prompt, reader.max_len, to_count=True)
        return await in_lane(prompt_size(prompt), encode)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await in_lane(len(token_ids), partial(self._model.reader.renderer.decode, token_ids))

    async def pool(self, request: PoolingRequest) -> Pooled:
        head = self._model.head
        head.check(request)
        self._check_room()
        self._num_reading += 1
        try:
            job = Job(await in_lane(request.size, partial(self._read, request)))
        finally:
            self._num_reading -= 1
        self._jobs.add(job)
        reason = "error"
        try:
            self.check_health()  # after it is listed: a failure is seen here, or finds the job
            self._arrivals.put(job)
            pooled = await asyncio.wrap_future(job.result)
            values = await asyncio.to_thread(lambda: head.finish(np.stack(pooled), request))
            if not np.isfinite(values).all():
                raise StokerError("the model's output is not finite")
            reason = "stop"
        except asyncio.CancelledError:
            reason = "abort"
            raise
        finally:
            self._jobs.remove(job)
            self._metrics.record_end(job, reason)
        return Pooled(request.model or self.cards[0].name, values, sum(job.lengths))

    def _check_room(self) -> None:
        """Requests take turns, so each counts as one, however many inputs it has."""
        if len(self._jobs) + self._num_reading >= self._queue_size:
            self._metrics.rejections.inc()
            name = self.cards[0].name
            raise OverloadedError(f"the queue of {name!r} is full, at {self._queue_size} requests")

    def _read(self, request: PoolingRequest) -> list[Input]:
        self.check_health()  # so that a shutdown does not wait for all that is queued
        return self._model.reader.read(request)

    def _num_waiting(self) -> int:
        return sum(len(job.inputs) - len(job.pooled) for job in self._jobs)

    def _run(self) -> None:
        backlog = Backlog()
        try:
            while self._admit(backlog):
                self._step(backlog)
        except Exception as error:
            logger.exception("The model %s died", self.cards[0].name)
            self._fail(f"the model {self.cards[0].name} died: {first_line(error)}")
        finally:
            self._turns.rest(self)

    def _admit(self, backlog: Backlog) -> bool:
        """Sleeps until there is work. False once told to stop."""
        while not (backlog or self._model.stepper.is_busy) or not self._arrivals.empty():
            if self._arrivals.empty():
                self._turns.rest(self)
            if (job := self._arrivals.get()) is None:
                return False
            backlog.add(job)
        return True

    def _step(self, backlog: Backlog) -> None:
        with self._turns.take(self):
            finished = self._model.stepper.step(backlog)
        self._metrics.record_backend(self._model.stepper.counters())
        for (job, number), pooled in finished:
            job.pooled[number] = pooled
            if len(job.pooled) == len(job.inputs):
                with suppress(InvalidStateError):  # its client has left
                    job.result.set_result([job.pooled[at] for at in range(len(job.inputs))])

    def _fail(self, failure: str) -> None:
        self._failure = failure
        self.fail_requests(failure)
