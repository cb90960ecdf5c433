"""A registry's models that come and go: the catalog, the loader and the residency as one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client import Gauge

from stoker.config.on_demand import OnDemandConfig
from stoker.protocol.errors import LoadError, StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.model_host import ModelDescription
from stoker.protocol.stored import PullProgress
from stoker.protocol.worker_protocol import OnDemandStatus
from stoker.runtime.on_demand.catalog import Catalog, Entry
from stoker.runtime.on_demand.loader import ModelLoader, plan_entry
from stoker.runtime.on_demand.pulls import pull_model
from stoker.runtime.on_demand.residency import Residency, Resident
from stoker.runtime.worker import WorkerContext
from stoker.text.description import describe
from stoker.text.renderer import Renderer


class OnDemandModels:
    """Belongs to one event loop, once `start` has returned."""

    def __init__(self, config: OnDemandConfig, context: WorkerContext, shares_events: bool) -> None:
        self.config = config
        self.catalog = Catalog(config)
        self._loader = ModelLoader(config, context, shares_events)
        self.residency = Residency(self._loader, config.max_loaded_models, context.queue_size)
        self._descriptions: dict[str, ModelDescription] = {}
        self._planning = asyncio.Lock()  # one at a time, since each holds a tokenizer
        for name, text, read in (
            ("loaded_models", "Models that are loaded on demand.", lambda: len(self.residents)),
            ("requests_awaiting_load", "Requests that wait for their model.", self._num_waiting),
        ):
            context.metrics.get(Gauge, f"stoker_{name}", text, ()).set_function(read)

    def start(self, reserved_bytes: int) -> None:
        """`reserved_bytes` of the free memory are promised to the named models' caches."""
        self._loader.reserved_bytes = reserved_bytes
        self.catalog.scan()

    @property
    def residents(self) -> list[Resident]:
        return [each for each in self.residency.residents.values() if each.is_usable]

    def resident(self, entry: Entry) -> Resident | None:
        resident = self.residency.residents.get(entry.name)
        return resident if resident and resident.is_usable else None

    def entries(self) -> list[Entry]:
        """A model whose files have been removed is served for as long as it stays loaded."""
        loaded = {each.entry.name: each.entry for each in self.residents}
        on_disk = {entry.name: entry for entry in self.catalog.entries}
        return [
            *on_disk.values(),
            *(entry for name, entry in loaded.items() if name not in on_disk),
        ]

    def find(self, name: str) -> Entry | None:
        self.catalog.refresh_soon()
        if entry := self.catalog.find(name):
            return entry
        return next((e for e in self.entries() if any(c.name == name for c in e.cards)), None)

    def cards(self, entry: Entry) -> list[ModelCard]:
        return resident.worker.cards if (resident := self.resident(entry)) else entry.cards

    def status(self, unloaded: list[ModelCard]) -> OnDemandStatus:
        self.catalog.refresh_soon()
        config = self.config
        num_free = config.max_loaded_models - len(self.residents)
        return OnDemandStatus(unloaded, self.residency.awaited, num_free, config.allow_pull)

    async def renderer(self, entry: Entry) -> Renderer:
        """Loads no weights."""
        if resident := self.resident(entry):
            return resident.worker.renderer
        async with self._planning:
            try:
                return (await asyncio.to_thread(plan_entry, entry)).renderer
            except StokerError as error:
                raise LoadError.of(entry.name, str(error)) from None

    async def describe(self, entry: Entry) -> ModelDescription:
        known = self._descriptions.get(entry.name)
        if known is None or known.stored != entry.stored:
            known = await asyncio.to_thread(describe, entry.stored, await self.renderer(entry))
            self._descriptions[entry.name] = known
        return known

    async def pull(self, name: str) -> AsyncGenerator[PullProgress, None]:
        async with aclosing(pull_model(name)) as events:
            async for event in events:
                if event.status == "success":  # a client's next request may name the model
                    await self.catalog.refresh()
                yield event

    def _num_waiting(self) -> int:
        return self.residency.num_waiting
