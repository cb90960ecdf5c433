"""A served embedder, reranker or classifier. Each input is a sequence in the engine."""

import asyncio
import secrets
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from stoker.engine.engine import Engine
from stoker.engine.sequence import PoolingState, Sequence, SequenceGroup
from stoker.engine.tokens import SharedPrompt
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError, UnavailableError
from stoker.protocol.generator import ModelCard
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import ChatPrompt, Prompt
from stoker.runtime.metric_families import RunningTotals
from stoker.runtime.pooling.head import PoolerHead
from stoker.runtime.pooling.inputs import PoolingInput, PoolingInputProcessor
from stoker.runtime.worker import ModelWorker, WorkerContext
from stoker.utils.lanes import in_lane


class PoolingModel(NamedTuple):
    engine: Engine
    input_processor: PoolingInputProcessor
    head: PoolerHead


def pooling_sequences(inputs: list[PoolingInput], head: PoolerHead) -> dict[Sequence, int]:
    """A sequence for each input, with the input's index. The longest come first."""
    group, sequences = SequenceGroup(len(inputs)), {}
    # These routes take no salt, so no request may learn from its timing what another asked.
    salt = secrets.token_hex(16)
    for index in sorted(range(len(inputs)), key=lambda at: len(inputs[at].token_ids))[::-1]:
        each = inputs[index]
        pooling = PoolingState(head.wanted(each), each.segment_ids)
        prompt = SharedPrompt(each.token_ids.data, salt)  # a list takes ten times the memory
        sequences[Sequence(prompt, group=group, pooling=pooling)] = index
    return sequences


@dataclass(eq=False)
class _Job:
    """One request. All but `result` is the model thread's, once it has been added."""

    inputs: list[PoolingInput]
    unfinished: dict[Sequence, int]  # with the index of each one's input; longest first
    pooled: dict[int, Floats] = field(default_factory=dict)
    result: Future[list[Floats]] = field(default_factory=Future)


class PoolingWorker(ModelWorker):
    """In its metrics each input counts as a request, as in vLLM."""

    def __init__(self, model: PoolingModel, cards: list[ModelCard], context: WorkerContext) -> None:
        super().__init__(model.engine, model.input_processor.renderer, cards, context)
        self._model = model
        self._num_requests = 0
        self._jobs: set[_Job] = set()  # the event loop's
        self._job_of: dict[Sequence, _Job] = {}  # the model thread's
        series = self._series
        series.gauge("num_requests_waiting", self._num_waiting)
        self._tokens = series.counter("prompt_tokens")
        self._latency = series.histogram("e2e_request_latency_seconds")
        self._ended = series.endings("stop", "abort", "error")
        self._backend_totals = RunningTotals(series)
        self._backend_totals.update(model.engine.stats().backend._asdict())

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, ChatPrompt):
            problem = f"the model {self._name!r} reads no messages; give a prompt"
            raise RequestError(problem, "messages")
        return await super().tokenize(prompt)

    async def pool(self, request: PoolingRequest) -> Pooled:
        self._model.head.check(request)
        # Requests take turns, so each counts as one, however many inputs it has.
        if self._num_requests >= self._queue_size:
            raise self._overloaded()
        self._num_requests += 1
        try:
            job = await in_lane(request.size, partial(self._prepare, request))
            return await self._run(job, request)
        finally:
            self._num_requests -= 1

    def step(self) -> None:
        outputs = self._engine.step()
        self._backend_totals.update(self._engine.stats().backend._asdict())
        for output in outputs:
            assert output.hidden_states is not None
            job = self._job_of.pop(output.sequence)
            index = job.unfinished.pop(output.sequence)
            job.pooled[index] = self._model.head.pool(job.inputs[index], output.hidden_states)
            if not job.unfinished:
                with suppress(InvalidStateError):  # its client has left
                    job.result.set_result([job.pooled[at] for at in range(len(job.inputs))])

    def fail_requests(self, cause: str) -> None:
        for job in self._jobs.copy():
            with suppress(InvalidStateError):
                job.result.set_exception(UnavailableError(cause))

    def _prepare(self, request: PoolingRequest) -> _Job:
        self.check_health()  # so that a shutdown does not wait for all that is queued
        _, processor, head = self._model
        if head.embeds and request.task == "score":
            inputs = processor.read_apart(request)
        else:
            inputs = processor.read(request, head.max_tokens)
        return _Job(inputs, pooling_sequences(inputs, head))

    async def _run(self, job: _Job, request: PoolingRequest) -> Pooled:
        arrived_at, reason = time.monotonic(), "error"
        self._jobs.add(job)
        try:
            self.check_health()  # after it is listed: a failure is seen here, or finds the job
            self._between_steps(partial(self._add, job))
            pooled = await asyncio.wrap_future(job.result)
            finish, name = self._model.head.finish, request.model or self._name
            result = await asyncio.to_thread(finish, pooled, job.inputs, request, name)
            reason = "stop"
        except asyncio.CancelledError:
            reason = "abort"
            raise
        finally:
            self._jobs.remove(job)
            self._ended[reason].inc(len(job.inputs))
            if reason != "stop":
                self._between_steps(partial(self._abort, job))
        self._tokens.inc(result.num_tokens)
        self._latency.observe(time.monotonic() - arrived_at)
        return result

    def _num_waiting(self) -> int:
        return sum(len(job.unfinished) for job in self._jobs)

    # The rest run on the model thread.

    def _add(self, job: _Job) -> None:
        self._job_of |= dict.fromkeys(job.unfinished, job)
        self._engine.add_request(job.unfinished)

    def _abort(self, job: _Job) -> None:
        self._engine.abort([each for each in job.unfinished if self._job_of.pop(each, None)])
