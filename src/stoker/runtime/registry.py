"""All of a process's language models, embedders and rerankers, by name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import msgspec

from stoker.protocol.errors import UnavailableError, UnknownModelError
from stoker.protocol.generator import Generation, ModelCard, Task
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import GenerationRequest, Prompt
from stoker.protocol.tasks import check_task, default_model
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.runtime.device_lock import DeviceLock
from stoker.runtime.generation.worker import LLMWorker
from stoker.runtime.pooling.worker import PoolingWorker
from stoker.runtime.watchdog import Watchdog

logger = logging.getLogger(__name__)

Worker = LLMWorker | PoolingWorker


class ModelRegistry:
    """A Generator and a Pooler. It exists before its models do, and says that they are loading."""

    def __init__(self, stuck_timeout: float) -> None:
        self.turns = DeviceLock()  # for its workers
        self._watchdog = Watchdog(self.turns, stuck_timeout)
        self._workers: Sequence[Worker] = ()

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watcher.cancel()

    def start(self, workers: Sequence[Worker]) -> None:
        self._workers = workers

    def drain(self) -> None:
        for worker in self._workers:
            if isinstance(worker, LLMWorker):
                worker.drain()

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def check_alive(self) -> None:
        if self._workers:
            self.check_health()

    def check_health(self) -> None:
        for worker in self._loaded():
            worker.check_health()

    def models(self) -> list[ModelCard]:
        self.check_health()
        return [card for worker in self._workers for card in worker.cards]

    def model(self, name: str | None) -> ModelCard:
        return self._find(name, None)[1]

    def language_model(self, name: str | None) -> LLMWorker:
        worker, _ = self._find(name, "generate")
        assert isinstance(worker, LLMWorker)
        return worker

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        return await self._find(model, None)[0].tokenize(prompt)

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str:
        return await self._find(model, None)[0].detokenize(token_ids)

    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Generation]:
        return self.language_model(request.model).generate(request)

    async def pool(self, request: PoolingRequest) -> Pooled:
        worker, _ = self._find(request.model, request.task)
        assert isinstance(worker, PoolingWorker)
        return await worker.pool(request)

    async def status(self) -> WorkerStatus:
        pooling = [card for card in self.models() if card.task != "generate"]
        language = [await each.status() for each in self._workers if isinstance(each, LLMWorker)]
        first, *others = language or [WorkerStatus([])]
        return msgspec.structs.replace(first, others=others, pooling=pooling)

    def _find(self, name: str | None, task: Task | None) -> tuple[Worker, ModelCard]:
        workers = self._loaded()
        name = name or default_model((worker.cards[0] for worker in workers), task)
        for worker in workers:
            for card in worker.cards:
                if card.name == name:
                    worker.check_health()
                    if task is not None:
                        check_task(card, task)
                    return worker, card
        raise UnknownModelError(name, (card.name for each in workers for card in each.cards))

    def _loaded(self) -> Sequence[Worker]:
        if not self._workers:
            raise UnavailableError("the model is still loading")
        if problem := self._watchdog.problem:
            raise UnavailableError(problem)
        return self._workers

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._watchdog.interval)
            known = self._watchdog.problem
            self._watchdog.look()
            if problem := self._watchdog.problem:
                if not known:
                    logger.error("Health checks fail until it moves again: %s", problem)
                for worker in self._workers:
                    worker.fail_requests(problem)
