"""One language model as a Generator."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from stoker.core.errors import UnavailableError, UnknownModelError
from stoker.core.generator import ModelCard
from stoker.core.outputs import Delta
from stoker.core.request import GenerationRequest, Prompt
from stoker.workers.llm.admission import Admission
from stoker.workers.llm.engine_thread import EngineThread, Job
from stoker.workers.llm.text_engine import TextEngine


@dataclass(frozen=True)
class _Loaded:
    admission: Admission
    thread: EngineThread
    cards: list[ModelCard]


class LLMWorker:
    """Exists before its model does, so that the server can say that it is still loading."""

    def __init__(self, source: str, names: Sequence[str], registry: CollectorRegistry) -> None:
        self._source = source
        self._names = names
        self._registry = registry
        self._loaded: _Loaded | None = None

    def start(self, engine: TextEngine) -> None:
        max_len, now = engine.admission.max_model_len, int(time.time())
        self._loaded = _Loaded(
            engine.admission,
            EngineThread(engine, self._registry, self._names[0]),
            [ModelCard(name, self._source, max_len, now) for name in self._names],
        )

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
        raise UnknownModelError(
            f"the model {name!r} does not exist; this server has {', '.join(self._names)}",
            "model",
            "model_not_found",
        )

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        max_len = self.model(model).max_model_len
        return await asyncio.to_thread(self._ready().admission.encoder.encode, prompt, max_len)

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str:
        self.model(model)
        encoder = self._ready().admission.encoder
        await asyncio.to_thread(encoder.check_token_ids, token_ids, "tokens")
        return await asyncio.to_thread(encoder.tokenizer.decode, token_ids)

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        self.model(request.model)
        loaded = self._ready()
        job = Job(await asyncio.to_thread(loaded.admission.prepare, request))
        loaded.thread.submit(job)
        try:
            yield _deltas(job)
        finally:
            loaded.thread.withdraw(job)

    def _ready(self) -> _Loaded:
        if self._loaded is None:
            raise UnavailableError("the model is still loading")
        if self._loaded.thread.failure is not None:
            raise UnavailableError(self._loaded.thread.failure)
        return self._loaded


async def _deltas(job: Job) -> AsyncIterator[Delta]:
    num_unfinished = len(job.choices)
    while num_unfinished:
        outcome = await job.outcomes.get()
        if not isinstance(outcome, Delta):
            raise outcome
        num_unfinished -= outcome.finish_reason is not None
        yield outcome
