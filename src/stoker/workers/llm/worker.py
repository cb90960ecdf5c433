"""One language model, on a thread of its own."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from stoker.core.errors import RequestError, UnavailableError
from stoker.core.generator import Generation, ModelCard
from stoker.core.outputs import Delta
from stoker.core.request import GenerationRequest, Prompt
from stoker.core.worker_protocol import WorkerStatus
from stoker.kvevents.publisher import Publisher
from stoker.workers.llm.engine_thread import EngineThread, Job
from stoker.workers.llm.text_engine import TextEngine
from stoker.workers.metric_families import MetricFamilies
from stoker.workers.turns import Turns


class LLMWorker:
    def __init__(
        self,
        engine: TextEngine,
        source: str,
        names: Sequence[str],
        families: MetricFamilies,
        turns: Turns,
        publisher: Publisher | None = None,
        shares_events: bool = True,
    ) -> None:
        max_len, now = engine.admission.max_model_len, int(time.time())
        self.cards = [ModelCard(name, source, max_len, now) for name in names]
        self._admission = engine.admission
        self._limits = engine.engine.scheduler.limits
        self._publisher = publisher
        self._shares_events = shares_events
        self._thread = EngineThread(engine, families, names[0], publisher, turns)

    def drain(self) -> None:
        """On the event loop, when the server stops taking requests."""
        self._thread.close_events()

    def stop(self) -> None:
        self._thread.stop()

    def check_health(self) -> None:
        if self._thread.failure is not None:
            raise UnavailableError(self._thread.failure)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        max_len = self._admission.max_model_len
        return await asyncio.to_thread(self._admission.encoder.encode, prompt, max_len)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        encoder = self._admission.encoder
        await asyncio.to_thread(encoder.check_token_ids, token_ids, "tokens")
        return await asyncio.to_thread(encoder.tokenizer.decode, token_ids)

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        choices = await asyncio.to_thread(self._admission.prepare, request)
        job = Job([choice for choice in choices if not choice.is_finished])
        self._thread.submit(job)
        try:
            yield Generation(_deltas(job, [c.last_delta for c in choices if c.last_delta]))
        finally:
            self._thread.withdraw(job)

    async def status(self) -> WorkerStatus:
        limits, encoder = self._limits, self._admission.encoder
        return WorkerStatus(
            self.cards,
            num_sequences=self._thread.num_sequences,
            block_size=limits.block_size,
            cache_tokens=limits.num_blocks * limits.block_size * limits.enable_prefix_caching,
            has_events=self._shares_events,
            tokenizer=encoder.fingerprint,
        )

    async def export_tokenizer(self) -> bytes:
        return await asyncio.to_thread(self._admission.encoder.export)

    def kv_events(self) -> AsyncGenerator[bytes, None]:
        if not self._shares_events:
            raise RequestError("this worker was started with --no-share-kv-events")
        return self._thread.follow_events()

    def kv_event_sources(self) -> dict[str, Any]:
        return self._publisher.describe() if self._publisher else {}


async def _deltas(job: Job, owed: list[Delta]) -> AsyncIterator[Delta]:
    for delta in owed:
        yield delta
    num_unfinished = len(job.choices)
    while num_unfinished:
        outcome = await job.outcomes.get()
        if not isinstance(outcome, Delta):
            raise outcome
        num_unfinished -= outcome.finish_reason is not None
        yield outcome
