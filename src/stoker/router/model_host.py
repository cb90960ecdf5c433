"""The fleet as a ModelHost: what its workers have on disk and loaded, and loading on one."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeVar

from stoker.protocol.errors import ForbiddenError, StokerError, UnavailableError, UnknownModelError
from stoker.protocol.model_host import PULL_IS_OFF, LoadedModel, ModelDescription
from stoker.protocol.stored import PullProgress, StoredModel
from stoker.router.dispatch import Dispatcher, Placement, Shortlist
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import WorkerError
from stoker.router.remotes.model_host import description_of_card, loaded_of_card, stored_of_card
from stoker.router.selection import LoadSelector
from stoker.text.description import describe

T = TypeVar("T")

_REFRESH_SECONDS = 2  # that a listing waits for a worker. A slower one is listed as it last was.


class FleetModelHost:
    """Belongs to one event loop. Workers that are no ModelHost are told of from their cards."""

    def __init__(self, fleet: Fleet, metrics: RouterMetrics, max_requests: int) -> None:
        self._fleet = fleet
        self._dispatcher = Dispatcher(metrics, max_requests)

    async def refresh(self) -> None:
        async def refresh(worker: Worker) -> None:
            with suppress(StokerError, TimeoutError):
                async with asyncio.timeout(_REFRESH_SECONDS):
                    await worker.host.stored()  # which makes it look at its disk
                    await worker.check_now()

        await asyncio.gather(*(refresh(each) for each in self._up() if each.last_status.on_demand))

    async def stored(self) -> list[StoredModel]:
        async def ask(worker: Worker) -> list[StoredModel]:
            with suppress(StokerError, TimeoutError):
                if worker.is_model_host:
                    async with asyncio.timeout(_REFRESH_SECONDS):
                        listed = await worker.host.stored()
                        if {each.name for each in listed} != worker.models.keys():
                            await worker.check_now()
                        return listed
            return list(map(stored_of_card, worker.models.values()))

        by_name: dict[str, StoredModel] = {}
        for listed in await asyncio.gather(*map(ask, self._up())):
            for model in listed:
                if model.name not in by_name or not by_name[model.name].size:
                    by_name[model.name] = model
        return list(by_name.values())

    async def loaded(self) -> list[LoadedModel]:
        """Each model once, as on the worker that will keep it longest."""

        async def ask(worker: Worker) -> list[LoadedModel]:
            with suppress(StokerError):
                if worker.is_model_host:
                    return await worker.host.loaded()
            return [loaded_of_card(card) for card in worker.primary_models if card.is_loaded]

        copies = [each for own in await asyncio.gather(*map(ask, self._up())) for each in own]
        copies.sort(key=lambda each: (each.expires_at or float("inf"), each.memory_bytes))
        return list({each.stored.name: each for each in copies}.values())

    async def describe(self, name: str) -> ModelDescription:
        name = self._known(name)
        if hosts := [each for each in self._holders(name) if each.is_model_host]:

            async def select(shortlist: Shortlist) -> Placement | None:
                ranked = sorted(shortlist(hosts), key=lambda each: not each.has_loaded(name))
                return Placement(ranked[0], lambda: None) if ranked else None

            return await self._send(name, select, lambda worker: worker.host.describe(name))
        if not (holders := self._holders(name)):
            raise UnavailableError(f"no worker for the model {name!r} is up")
        card = holders[0].models[name]
        for served in (each for worker in holders for each in worker.served_models):
            if name in served.names and (renderer := served.tokenizer.renderer):
                return await asyncio.to_thread(describe, stored_of_card(card), renderer)
        return description_of_card(card)

    async def load(self, name: str, keep_alive: float | None = None) -> float:
        """Loads it on one worker. `keep_alive` goes to all that have it loaded."""
        name = self._known(name)

        async def load_on(worker: Worker) -> float:
            if worker.last_status.on_demand is None:
                return 0
            seconds = await worker.host.load(name, keep_alive)
            if seconds or keep_alive == 0 or not worker.has_loaded(name):
                await worker.check_now()  # the caller may go on to read its card
            return seconds

        if keep_alive == 0:  # to all, since the last check may have missed a load
            await asyncio.gather(*map(load_on, self._holders(name)), return_exceptions=True)
            return 0
        if keep_alive is not None:
            loaded = [each for each in self._holders(name) if each.has_loaded(name)]
            outcomes = await asyncio.gather(*map(load_on, loaded), return_exceptions=True)
            if waits := [each for each in outcomes if not isinstance(each, BaseException)]:
                return max(waits)
        selector = LoadSelector(lambda: self._holders(name), "other", None, name)
        return await self._send(name, selector.select, load_on)

    async def pull(self, name: str) -> AsyncGenerator[PullProgress, None]:
        """On each worker that allows it, one after another, since they may share a disk."""
        statuses = ((worker, worker.last_status.on_demand) for worker in self._up())
        if not (workers := [worker for worker, own in statuses if own and own.allows_pull]):
            raise ForbiddenError(PULL_IS_OFF)
        for worker in workers:
            try:
                async with aclosing(worker.host.pull(name)) as events:
                    async for event in events:
                        if event.status != "success":
                            yield event
            except WorkerError as error:
                raise UnavailableError(f"worker {worker.url} failed: {error}") from None
            await worker.check_now()
        yield PullProgress("success")

    async def _send(
        self,
        name: str,
        select: Callable[[Shortlist], Awaitable[Placement | None]],
        call: Callable[[Worker], Awaitable[T]],
    ) -> T:
        with self._dispatcher.admit() as dispatch:
            return await dispatch.send(name, select, lambda placement: call(placement.worker))

    def _known(self, name: str) -> str:
        self._fleet.check_any_up()
        name = self._fleet.spelling_of(name)
        if not any(name in worker.models for worker in self._fleet):
            self._fleet.check_all_known(name)
            raise UnknownModelError(name, {n: None for each in self._fleet for n in each.models})
        return name

    def _up(self) -> list[Worker]:
        if self._fleet:
            self._fleet.check_any_up()
        return [worker for worker in self._fleet if worker.is_up]

    def _holders(self, name: str) -> list[Worker]:
        return [worker for worker in self._fleet if worker.is_up and name in worker.models]
