"""One language model as a Generator."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry

from stoker.core.errors import RequestError, UnavailableError, UnknownModelError
from stoker.core.generator import Generation, ModelCard
from stoker.core.outputs import Delta
from stoker.core.request import GenerationRequest, Prompt
from stoker.core.worker_protocol import WorkerStatus
from stoker.engine.scheduler import SchedulerLimits
from stoker.kvevents.publisher import Publisher
from stoker.workers.llm.admission import Admission
from stoker.workers.llm.engine_thread import EngineThread, Job
from stoker.workers.llm.text_engine import TextEngine


@dataclass(frozen=True)
class _Loaded:
    admission: Admission
    thread: EngineThread
    cards: list[ModelCard]
    limits: SchedulerLimits


class LLMWorker:
    """Exists before its model does, so that the server can say that it is still loading."""

    def __init__(
        self,
        source: str,
        names: Sequence[str],
        registry: CollectorRegistry,
        publisher: Publisher | None = None,
        shares_events: bool = True,
    ) -> None:
        self._source = source
        self._names = names
        self._registry = registry
        self._publisher = publisher
        self._shares_events = shares_events
        self._loaded: _Loaded | None = None

    def start(self, engine: TextEngine) -> None:
        max_len, now = engine.admission.max_model_len, int(time.time())
        self._loaded = _Loaded(
            engine.admission,
            EngineThread(engine, self._registry, self._names[0], self._publisher),
            [ModelCard(name, self._source, max_len, now) for name in self._names],
            engine.engine.scheduler.limits,
        )

    def drain(self) -> None:
        """On the event loop, when the server stops taking requests."""
        if self._loaded is not None:
            self._loaded.thread.close_events()

    def stop(self) -> None:
        if self._loaded is not None:
            self._loaded.thread.stop()

    def check_health(self) -> None:
        self._ready()

    def models(self) -> list[ModelCard]:
        return self._ready().cards

    def model(self, name: str | None) -> ModelCard:
        for card in self.models():
            if not name or card.name == name:
                return card
        raise UnknownModelError(name, self._names)

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        max_len = self.model(model).max_model_len
        return await asyncio.to_thread(self._ready().admission.encoder.encode, prompt, max_len)

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str:
        self.model(model)
        encoder = self._ready().admission.encoder
        await asyncio.to_thread(encoder.check_token_ids, token_ids, "tokens")
        return await asyncio.to_thread(encoder.tokenizer.decode, token_ids)

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        self.model(request.model)
        loaded = self._ready()
        choices = await asyncio.to_thread(loaded.admission.prepare, request)
        job = Job([choice for choice in choices if not choice.is_finished])
        loaded.thread.submit(job)
        try:
            yield Generation(_deltas(job, [c.last_delta for c in choices if c.last_delta]))
        finally:
            loaded.thread.withdraw(job)

    async def status(self) -> WorkerStatus:
        loaded = self._ready()
        limits, encoder = loaded.limits, loaded.admission.encoder
        return WorkerStatus(
            loaded.cards,
            num_sequences=loaded.thread.num_sequences,
            block_size=limits.block_size,
            cache_tokens=limits.num_blocks * limits.block_size * limits.enable_prefix_caching,
            has_events=self._shares_events,
            tokenizer=encoder.fingerprint,
        )

    async def export_tokenizer(self) -> bytes:
        return await asyncio.to_thread(self._ready().admission.encoder.export)

    def kv_events(self) -> AsyncGenerator[bytes, None]:
        if not self._shares_events:
            raise RequestError("this worker was started with --no-share-kv-events")
        return self._ready().thread.follow_events()

    def kv_event_sources(self) -> dict[str, Any]:
        return self._publisher.describe() if self._publisher else {}

    def _ready(self) -> _Loaded:
        if self._loaded is None:
            raise UnavailableError("the model is still loading")
        if self._loaded.thread.failure is not None:
            raise UnavailableError(self._loaded.thread.failure)
        return self._loaded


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
