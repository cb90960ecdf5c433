"""One language model, on a thread of its own."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from stoker.config.server import DEFAULT_QUEUE_SIZE
from stoker.protocol.block_hash import HASH_SCHEME
from stoker.protocol.errors import OverloadedError, RequestError, UnavailableError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.kv_events.publisher import Publisher
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest, Prompt
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.runtime.device_lock import DeviceLock
from stoker.runtime.generation.engine_thread import EngineThread, Job
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.metric_families import MetricFamilies, ModelSeries
from stoker.utils.lanes import in_lane, prompt_size


class LLMWorker:
    def __init__(
        self,
        engine: LLMEngine,
        source: str,
        names: Sequence[str],
        families: MetricFamilies,
        turns: DeviceLock,
        publisher: Publisher | None = None,
        shares_events: bool = True,
        queue_size: int = DEFAULT_QUEUE_SIZE,
    ) -> None:
        max_len, now = engine.admission.max_model_len, int(time.time())
        self.cards = [ModelCard(name, source, max_len, now) for name in names]
        self._admission = engine.admission
        self._limits = engine.engine.scheduler.limits
        self._publisher = publisher
        self._shares_events = shares_events
        self._queue_size = queue_size
        self._num_requests = 0  # unfinished
        self._num_preparing = 0  # sequences of the requests that are being tokenised
        self._rejections = ModelSeries(families, names[0]).counter("rejected_requests")
        self._thread = EngineThread(engine, families, names[0], publisher, turns)

    def drain(self) -> None:
        """On the event loop, when the server stops taking requests."""
        self._thread.close_events()

    def stop(self) -> None:
        self._thread.stop()

    def fail_requests(self, cause: str) -> None:
        """On the event loop."""
        self._thread.fail_jobs(cause)

    def check_health(self) -> None:
        if self._thread.failure is not None:
            raise UnavailableError(self._thread.failure)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        max_len = self._admission.max_model_len
        encode = partial(self._admission.renderer.encode, prompt, max_len, to_count=True)
        return await in_lane(prompt_size(prompt), encode)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await in_lane(len(token_ids), partial(self._admission.renderer.decode, token_ids))

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        self._check_room(request)
        self._num_requests += 1
        try:
            async with self._admitted(request) as generation:
                yield generation
        finally:
            self._num_requests -= 1

    @asynccontextmanager
    async def _admitted(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        self._num_preparing += request.num_choices
        try:
            size = prompt_size(*request.prompts)
            prepare = partial(self._admission.prepare, request)
            has_grammar = bool(request.params.structured_outputs or request.tool_use)
            choices = await in_lane(size, prepare, has_grammar=has_grammar)
        finally:
            self._num_preparing -= request.num_choices
        job = Job([choice for choice in choices if not choice.is_finished])
        self._thread.submit(job)
        try:
            yield Generation(self._deltas(job, [c.last_delta for c in choices if c.last_delta]))
        finally:
            self._thread.withdraw(job)

    async def status(self) -> WorkerStatus:
        limits, renderer = self._limits, self._admission.renderer
        return WorkerStatus(
            self.cards,
            num_sequences=self._thread.num_sequences,
            num_waiting=self._thread.num_waiting,
            cache_usage=self._thread.cache_usage,
            block_size=limits.block_size,
            cache_tokens=limits.num_blocks.full * limits.block_size * limits.enable_prefix_caching,
            hash_scheme=HASH_SCHEME if self._shares_events else "",
            tokenizer=renderer.fingerprint,
        )

    async def export_tokenizer(self) -> bytes:
        return await asyncio.to_thread(self._admission.renderer.export)

    def kv_events(self) -> AsyncGenerator[bytes, None]:
        if not self._shares_events:
            raise RequestError("this worker was started with --no-share-kv-events")
        return self._thread.follow_events()

    def kv_event_sources(self) -> dict[str, Any]:
        return self._publisher.describe() if self._publisher else {}

    def _check_room(self, request: GenerationRequest) -> None:
        """A request of any size fits while there is room at all, so that each can be served.

        Of a burst that the scheduler has not seen yet, as many as can run do not count as waiting.
        """
        if request.num_choices == 1 and self._num_requests < self._queue_size:
            return  # a few requests with many choices do not shut everyone out
        thread = self._thread
        num_surplus = thread.num_sequences + self._num_preparing - self._limits.max_num_seqs
        if max(thread.num_held_back, num_surplus) >= self._queue_size:
            self._rejections.inc()
            name = self.cards[0].name
            raise OverloadedError(f"the queue of {name!r} is full, at {self._queue_size} requests")

    async def _deltas(self, job: Job, owed: list[Delta]) -> AsyncIterator[Delta]:
        for delta in owed:
            yield delta
        num_unfinished = len(job.choices)
        while num_unfinished:
            outcome = await self._thread.receive(job)
            if not isinstance(outcome, Delta):
                raise outcome
            num_unfinished -= outcome.finish_reason is not None
            yield outcome
