"""The model registry: all of a process's language models and pooling models, by name."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import msgspec
from prometheus_client import CollectorRegistry

from stoker.config.lora import LoRAModule
from stoker.config.server import ServerConfig
from stoker.protocol.errors import RequestError, UnavailableError, UnknownModelError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.kv_events.publisher import Publisher
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import GenerationRequest, Prompt
from stoker.protocol.tasks import RequestTask, check_task, default_model
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.runtime.generation.worker import LLMWorker
from stoker.runtime.loader import load_models
from stoker.runtime.lora_modules import locate_module
from stoker.runtime.metric_families import MetricFamilies
from stoker.runtime.model_plan import LLMPlan, ModelPlan
from stoker.runtime.model_thread import ModelThread
from stoker.runtime.pooling.worker import PoolingModel, PoolingWorker
from stoker.runtime.watchdog import Watchdog
from stoker.runtime.worker import ModelWorker, WorkerContext

logger = logging.getLogger(__name__)


class ModelRegistry:
    """A Generator and a Pooler. It exists before its models do, and says that they are loading."""

    def __init__(self, config: ServerConfig, metrics: CollectorRegistry) -> None:
        thread = ModelThread()
        self._context = WorkerContext(thread, MetricFamilies(metrics), config.max_queued_requests)
        self._watchdog = Watchdog(thread, config.stuck_timeout)
        self._workers: Sequence[ModelWorker] = ()
        self._reading = asyncio.Lock()  # one adapter at a time, which bounds threads and memory

    def load(
        self,
        plans: Sequence[ModelPlan],
        names: Sequence[Sequence[str]],
        publisher: Publisher | None = None,
        shares_events: bool = True,
    ) -> None:
        """Loads the models on the caller's thread, and then serves each under its names."""
        workers: list[ModelWorker] = []
        for plan, own_names, model in zip(plans, names, load_models(plans), strict=True):
            max_len, now = model.input_processor.max_model_len, int(time.time())
            weights = plan.describe_weights()
            cards = [
                ModelCard(name, plan.config.model, max_len, now, task=plan.task, weights=weights)
                for name in own_names
            ]
            if isinstance(model, PoolingModel):
                workers.append(PoolingWorker(model, cards, self._context))
                continue
            assert isinstance(plan, LLMPlan)
            workers.append(llm := LLMWorker(model, cards, self._context, publisher, shares_events))
            for adapter in plan.adapters:
                llm.add_adapter(adapter)
        self._workers = [*self._workers, *workers]

    async def load_adapter(self, module: LoRAModule, replaces: bool) -> None:
        """Reads it on another thread. If that fails, any adapter of its name stays as it was."""
        name = module.name
        async with self._reading:
            bases = {each: each.base_names for each in self._language_models()}
            holder = next((each for each in bases if name in each.adapters), None)
            if holder is None and any(card.name == name for card in self.models()):
                raise RequestError(f"{name!r} is the name of a model", "lora_name")
            if holder is not None and not replaces:
                raise RequestError(
                    f"the adapter {name!r} is loaded already; load_inplace replaces it", "lora_name"
                )
            base, files = await asyncio.to_thread(locate_module, module, bases)
            limit = base.adapter_reader.config.max_cpu_loras
            if len(base.adapters.keys() - {name}) >= limit:
                raise RequestError(
                    f"the model holds its limit of {limit} adapters; unload one, or raise "
                    "--max-cpu-loras"
                )
            adapter = await asyncio.to_thread(base.adapter_reader.read, name, files)
            if holder is not None:
                holder.remove_adapter(name)
            base.add_adapter(adapter)

    def unload_adapter(self, name: str) -> None:
        """Its memory is freed when the last request that uses it has ended."""
        holder = self._find(name, None)[0] if name else None
        if not isinstance(holder, LLMWorker) or name not in holder.adapters:
            raise RequestError(f"{name!r} is no adapter that can be unloaded", "lora_name")
        holder.remove_adapter(name)
        logger.info("Unloaded the LoRA adapter %r", name)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        watcher = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watcher.cancel()

    def drain(self) -> None:
        """On the event loop, when the server stops taking requests."""
        for worker in self._workers:
            if isinstance(worker, LLMWorker):
                worker.end_kv_events()

    def close(self) -> None:
        """Fails the requests in flight, and ends the model thread."""
        for worker in self._workers:
            worker.close()
        self._context.thread.close()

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
        cards = self.models()
        pooling = [card for card in cards if card.task in ("embed", "rerank")]
        classifiers = [card for card in cards if card.task in ("classify", "token_classify")]
        language = [await each.status() for each in self._language_models()]
        first, *others = language or [WorkerStatus([])]
        return msgspec.structs.replace(
            first, others=others, pooling=pooling, classifiers=classifiers
        )

    def _find(self, name: str | None, task: RequestTask | None) -> tuple[ModelWorker, ModelCard]:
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

    def _language_models(self) -> list[LLMWorker]:
        return [each for each in self._loaded() if isinstance(each, LLMWorker)]

    def _loaded(self) -> Sequence[ModelWorker]:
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
