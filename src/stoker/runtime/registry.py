"""The model registry: all of a process's language models and pooling models, by name."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

import msgspec
from prometheus_client import CollectorRegistry

from stoker.checkpoint.store import find_stored
from stoker.config.on_demand import OnDemandConfig
from stoker.config.server import ServerConfig
from stoker.protocol.errors import (
    ForbiddenError,
    UnavailableError,
    UnknownModelError,
)
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.kv_events.publisher import Publisher
from stoker.protocol.model_host import PULL_IS_OFF, LoadedModel, ModelDescription
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import GenerationRequest, Prompt
from stoker.protocol.stored import PullProgress, StoredModel
from stoker.protocol.tasks import RequestTask, check_task, default_model
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.runtime.generation.shared_cache import Peers
from stoker.runtime.generation.worker import LLMWorker
from stoker.runtime.loader import load_models, start_worker
from stoker.runtime.metric_families import MetricFamilies
from stoker.runtime.model_plan import ModelPlan
from stoker.runtime.model_thread import ModelThread
from stoker.runtime.on_demand.catalog import Entry
from stoker.runtime.on_demand.inspection import stored_of_plan
from stoker.runtime.on_demand.models import OnDemandModels
from stoker.runtime.pooling.worker import PoolingWorker
from stoker.runtime.watchdog import Watchdog
from stoker.runtime.worker import ModelWorker, WorkerContext
from stoker.text.description import describe


class _InUse(NamedTuple):
    worker: ModelWorker
    name: str  # as the worker knows the model
    load_seconds: float = 0


class ModelRegistry:
    """A Generator, a Pooler and a ModelHost. Until `start` returns, it says that it is loading.

    The models that were named at the start stay loaded, and their health is the server's. With
    `on_demand`, it also serves what is on disk, and the faults of those models are their own.
    """

    def __init__(
        self,
        config: ServerConfig,
        metrics: CollectorRegistry,
        on_demand: OnDemandConfig | None = None,
        shares_events: bool = True,
        peers: Peers | None = None,
    ) -> None:
        thread = ModelThread()
        self._context = WorkerContext(
            thread, MetricFamilies(metrics), config.max_queued_requests, config.paces_steps, peers
        )
        self._watchdog = Watchdog(thread, config.stuck_timeout)
        self._shares_events = shares_events
        self._named: dict[ModelWorker, StoredModel] = {}
        self._on_demand: OnDemandModels | None = None
        if on_demand is not None:
            self._on_demand = OnDemandModels(on_demand, self._context, shares_events)
        self._is_ready = False

    def start(
        self,
        plans: Sequence[ModelPlan],
        names: Sequence[Sequence[str]],
        publisher: Publisher | None = None,
    ) -> None:
        """Loads the models on the caller's thread, and then serves each under its names."""
        named = {}
        for plan, own, model in zip(plans, names, load_models(plans), strict=True):
            worker = start_worker(plan, model, own, self._context, publisher, self._shares_events)
            found = None if plan.config.revision else find_stored(plan.config.model)
            named[worker] = replace(found or stored_of_plan(own[0], plan), task=plan.task)
        self._named = self._named | named
        if self._on_demand:
            self._on_demand.start(sum(worker.host_cache_bytes for worker in self._named))
        self._is_ready = True

    @property
    def named_language_models(self) -> list[LLMWorker]:
        self._check_ready()
        return [each for each in self._named if isinstance(each, LLMWorker)]

    def watched(self) -> AbstractAsyncContextManager[None]:
        return self._watchdog.watching(self._fail_requests)

    def drain(self) -> None:
        """On the event loop, when the server stops taking requests."""
        for worker in self.language_models():
            worker.end_kv_events()

    def abort(self) -> None:
        """On the event loop, before `close`. Fails the requests for models on demand."""
        if self._on_demand:
            self._on_demand.residency.close()

    def close(self) -> None:
        """Fails the requests in flight, and ends the model thread."""
        for worker in self._named:
            worker.close()
        self._context.thread.close()

    def check_alive(self) -> None:
        if self._is_ready:
            self.check_health()

    def check_health(self) -> None:
        self._check_ready()
        for worker in self._named:
            worker.check_health()

    def models(self) -> list[ModelCard]:
        self.check_health()
        return [card for cards in self._cards() for card in cards]

    def model(self, name: str | None) -> ModelCard:
        return self._find(name, None)[1]

    def language_models(self) -> list[LLMWorker]:
        """Those that are loaded."""
        return [each for each in self._workers() if isinstance(each, LLMWorker)]

    def language_model(self, name: str | None) -> LLMWorker:
        """One that is loaded. Following a model's cache must not load it again."""
        worker, card = self._find(name, "generate")
        if isinstance(worker, Entry):
            if (resident := self._demanded.resident(worker)) is None:
                raise UnavailableError(f"the model {card.name!r} is not loaded")
            worker = resident.worker
        assert isinstance(worker, LLMWorker)
        return worker

    async def export_tokenizer(self, name: str | None) -> bytes:
        found, _ = self._find(name, "generate")
        if isinstance(found, Entry):
            return await asyncio.to_thread((await self._demanded.renderer(found)).export)
        return await asyncio.to_thread(found.renderer.export)

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]:
        async with self._using(model, None) as used:
            return await used.worker.tokenize(prompt)

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str:
        async with self._using(model, None) as used:
            return await used.worker.detokenize(token_ids)

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        async with self._using(request.model, "generate", request.keep_alive) as used:
            assert isinstance(used.worker, LLMWorker)
            if request.model != used.name:
                request = msgspec.structs.replace(request, model=used.name)
            async with used.worker.generate(request) as generation:
                generation.load_seconds = used.load_seconds
                yield generation

    async def pool(self, request: PoolingRequest) -> Pooled:
        async with self._using(request.model, request.task, request.keep_alive) as used:
            assert isinstance(used.worker, PoolingWorker)
            return (await used.worker.pool(request))._replace(load_seconds=used.load_seconds)

    async def status(self) -> WorkerStatus:
        cards = self.models()
        loaded = [card for card in cards if card.is_loaded]
        pooling = [card for card in loaded if card.task in ("embed", "rerank")]
        classifiers = [card for card in loaded if card.task in ("classify", "token_classify")]
        unloaded = [card for card in cards if not card.is_loaded]
        on_demand = self._on_demand and self._on_demand.status(unloaded)
        workers = self.language_models()
        first, *others = [await each.status() for each in workers] or [WorkerStatus([])]
        return msgspec.structs.replace(
            first, others=others, pooling=pooling, classifiers=classifiers, on_demand=on_demand
        )

    async def refresh(self) -> None:
        """Looks at the disk, so that `models` is up to date."""
        if self._on_demand and self._is_ready:
            await self._on_demand.catalog.refresh()

    async def stored(self) -> list[StoredModel]:
        await self.refresh()
        return [self._stored(card.name) for card in self.models()]

    async def describe(self, name: str) -> ModelDescription:
        found, card = self._find(name, None)
        stored = self._stored(card.name)
        if isinstance(found, Entry):
            return msgspec.structs.replace(await self._demanded.describe(found), stored=stored)
        return await asyncio.to_thread(describe, stored, found.renderer)

    async def loaded(self) -> list[LoadedModel]:
        self.check_health()
        residents = self._on_demand.residents if self._on_demand else []
        expiries = {each.worker: each.expires_at for each in residents}
        return [
            LoadedModel(
                self._stored(worker.cards[0].name),
                sum(worker.footprint),
                worker.footprint.accelerator_bytes,
                worker.cards[0].max_model_len,
                expiries.get(worker),
            )
            for worker in self._workers()
        ]

    async def load(self, name: str, keep_alive: float | None = None) -> float:
        if keep_alive == 0:
            if isinstance(found := self._find(name, None)[0], Entry):
                await self._demanded.residency.unload(found.name)
            return 0
        async with self._using(name, None, keep_alive) as used:
            return used.load_seconds

    async def pull(self, name: str) -> AsyncGenerator[PullProgress, None]:
        if not (self._on_demand and self._on_demand.config.allow_pull):
            raise ForbiddenError(PULL_IS_OFF)
        async with aclosing(self._on_demand.pull(name)) as events:
            async for event in events:
                yield event

    @property
    def _demanded(self) -> OnDemandModels:
        assert self._on_demand is not None
        return self._on_demand

    @asynccontextmanager
    async def _using(
        self, name: str | None, task: RequestTask | None, keep_alive: float | None = None
    ) -> AsyncIterator[_InUse]:
        found, card = self._find(name, task)
        if not isinstance(found, Entry):
            yield _InUse(found, card.name)
            return
        use = self._demanded.residency.use(found, keep_alive, lingers=task is None)
        async with use as (resident, seconds):
            if task is not None:  # the model has the last word on what it is for
                check_task(resident.worker.cards[0], task)
            yield _InUse(resident.worker, card.name, seconds)

    def _find(
        self, name: str | None, task: RequestTask | None
    ) -> tuple[ModelWorker | Entry, ModelCard]:
        self._check_ready()
        name = name or default_model((cards[0] for cards in self._cards()), task)
        found: ModelWorker | Entry | None = self._named_worker(name)
        if found is None and self._on_demand and (found := self._on_demand.find(name)):
            found = self._named_worker(found.name) or found  # by another spelling
        if found is None:
            cause = self._on_demand.catalog.why_not_served(name) if self._on_demand else None
            raise UnknownModelError(name, (c.name for each in self._cards() for c in each), cause)
        if isinstance(found, Entry):
            cards = self._demanded.cards(found)
        else:
            found.check_health()
            cards = found.cards
        card = next((card for card in cards if card.name == name), cards[0])
        if task is not None:
            check_task(card, task)
        return found, card

    def _named_worker(self, name: str) -> ModelWorker | None:
        return next((w for w in self._named if any(card.name == name for card in w.cards)), None)

    def _cards(self) -> list[list[ModelCard]]:
        """Each model's, with its own first. A named model hides one of its name on disk."""
        entries = self._on_demand.entries() if self._on_demand else []
        others = (self._demanded.cards(e) for e in entries if not self._named_worker(e.name))
        return [*(worker.cards for worker in self._named), *others]

    def _stored(self, name: str) -> StoredModel:
        found, _ = self._find(name, None)
        return replace(found.stored if isinstance(found, Entry) else self._named[found], name=name)

    def _workers(self) -> list[ModelWorker]:
        residents = self._on_demand.residents if self._on_demand else []
        return [*self._named, *(each.worker for each in residents)]

    def _check_ready(self) -> None:
        if not self._is_ready:
            raise UnavailableError("the model is still loading")
        if problem := self._watchdog.problem:
            raise UnavailableError(problem)

    def _fail_requests(self, problem: str) -> None:
        for worker in self._workers():
            worker.fail_requests(problem)
