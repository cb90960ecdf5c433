"""Which models are in memory: who waits for a load, and which model makes way for it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from stoker.protocol.errors import (
    LoadError,
    OverloadedError,
    StokerError,
    UnavailableError,
    first_line,
)
from stoker.runtime.footprint import Footprint
from stoker.runtime.on_demand.catalog import Entry
from stoker.runtime.worker import ModelWorker

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 5  # with keep_alive 0, after a use that a generation is likely to follow

# Unloads models until its argument, which is given those that are left, holds or none is left.
MakeRoom = Callable[[Callable[[list[Footprint]], bool]], Awaitable[None]]


class Loader(Protocol):
    async def load(self, entry: Entry, make_room: MakeRoom) -> ModelWorker:
        """Calls `make_room` before it takes memory."""

    async def unload(self, take: Callable[[], ModelWorker]) -> None:
        """`take` hands over the last reference to the model."""


@dataclass(eq=False)
class Resident:
    """A model from its load until it is unloaded."""

    entry: Entry
    worker: ModelWorker
    keep_alive: float
    num_requests: int = 0
    used_at: float = field(default_factory=time.monotonic)
    is_outdated: bool = False  # its files have changed since
    lingers: bool = False
    expiry: asyncio.TimerHandle | None = None

    @property
    def is_usable(self) -> bool:
        return not (self.is_outdated or self.worker.has_failed)

    @property
    def expires_at(self) -> float | None:
        """Unix time. Under a request, the earliest that it can be."""
        if self.keep_alive < 0:
            return None
        idle_seconds = 0 if self.num_requests else time.monotonic() - self.used_at
        return time.time() + self.keep_alive - idle_seconds

    def take_worker(self) -> ModelWorker:
        worker = self.worker
        del self.worker
        return worker


@dataclass
class _Queue:
    """The requests that wait for one model."""

    entry: Entry
    waiters: set[asyncio.Future[Resident]] = field(default_factory=set)


class AbandonedError(Exception):
    """Every request that waited for a load has left."""


class Residency:
    """Belongs to one event loop. Loads run one at a time, in the order of their first requests.

    If only a busy model can make way, it takes no new requests: they queue to load it again. So a
    steady stream of requests for one model cannot keep another out.
    """

    def __init__(self, loader: Loader, max_models: int, queue_size: int) -> None:
        self.residents: dict[str, Resident] = {}
        self._loader = loader
        self._max_models = max_models
        self._queue_size = queue_size
        self._queues: dict[str, _Queue] = {}  # the first is being loaded
        self._draining: Resident | None = None
        self._changed = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None
        self._unloading: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @property
    def awaited(self) -> list[str]:
        """The models that are loading, or in line for it."""
        return list(self._queues)

    @property
    def num_waiting(self) -> int:
        return sum(len(queue.waiters) for queue in self._queues.values())

    @asynccontextmanager
    async def use(
        self, entry: Entry, keep_alive: float | None, lingers: bool = False
    ) -> AsyncIterator[tuple[Resident, float]]:
        """Keeps the model loaded. Also yields the seconds that it had to wait for it.

        `lingers` is for a step before a generation, such as counting its prompt's tokens.
        """
        resident, waited = self.residents.get(entry.name), 0.0
        if resident and resident.entry.stored.digest != entry.stored.digest:
            resident.is_outdated = True
        if resident and resident.is_usable and resident is not self._draining:
            self._hold(resident)
        else:
            began_at = time.monotonic()
            resident = await self._wait_for(entry)
            waited = time.monotonic() - began_at
        if keep_alive is not None:
            resident.keep_alive = keep_alive
        try:
            yield resident, waited
        finally:
            resident.lingers = lingers
            self._release(resident)

    async def unload(self, name: str) -> None:
        """Returns once it is freed, or at once if it has to finish requests first."""
        if resident := self.residents.get(name):
            resident.keep_alive, resident.lingers = 0, False
            self._settle(resident)
        await self._until_freed()

    def close(self) -> None:
        """Fails the requests that wait. A load that is under way cannot be interrupted."""
        self._is_closed = True
        if self._loading:
            self._loading.cancel()
        for name in list(self._queues):
            self._fail(name, partial(UnavailableError, "the server is shutting down"))
        for resident in self.residents.values():
            resident.worker.close()

    async def _wait_for(self, entry: Entry) -> Resident:
        if self._is_closed:
            raise UnavailableError("the server is shutting down")
        queue = self._queues.setdefault(entry.name, _Queue(entry))
        if len(queue.waiters) >= self._queue_size:
            raise OverloadedError(
                f"the queue of {entry.name!r} is full, at {self._queue_size} requests"
            )
        waiter: asyncio.Future[Resident] = asyncio.get_running_loop().create_future()
        queue.waiters.add(waiter)
        if self._loading is None or self._loading.done():
            self._loading = _spawn(self._load_all())
        try:
            return await waiter
        except asyncio.CancelledError:
            queue.waiters.discard(waiter)
            self._changed.set()
            if waiter.done() and not waiter.cancelled() and waiter.exception() is None:
                self._release(waiter.result())
            raise

    def _admit(self, resident: Resident) -> None:
        """Its waiters hold it from now on, so the next load cannot unload it before they run."""
        queue = self._queues.pop(resident.entry.name, None)
        for waiter in queue.waiters if queue else ():
            if not waiter.done():
                self._hold(resident)
                waiter.set_result(resident)
        self._settle(resident)

    def _fail(self, name: str, make_error: Callable[[], StokerError]) -> None:
        for waiter in self._queues.pop(name).waiters:
            if not waiter.done():
                waiter.set_exception(make_error())

    def _hold(self, resident: Resident) -> None:
        resident.num_requests += 1
        self._settle(resident)

    def _release(self, resident: Resident) -> None:
        resident.num_requests -= 1
        resident.used_at = time.monotonic()
        self._settle(resident)
        self._changed.set()

    def _settle(self, resident: Resident) -> None:
        """Starts or stops the time that it may stay idle."""
        if resident.expiry:
            resident.expiry.cancel()
            resident.expiry = None
        if resident.num_requests or self._is_closed:
            return
        seconds = resident.keep_alive or _LINGER_SECONDS * resident.lingers
        if resident.worker.has_failed:
            self._evict(resident, "its engine has died")
        elif seconds == 0:
            self._evict(resident, "its keep_alive is 0")
        elif seconds > 0:
            why = f"it has been idle for {seconds:g} s"
            resident.expiry = asyncio.get_running_loop().call_later(
                seconds, self._evict, resident, why, context=Context()
            )

    def _evict(self, resident: Resident, why: str) -> None:
        logger.info("Unloading %s: %s", resident.entry.name, why)
        if resident.expiry:
            resident.expiry.cancel()
        del self.residents[resident.entry.name]
        resident.worker.close("the model has been unloaded")
        task = _spawn(self._loader.unload(resident.take_worker))
        self._unloading.add(task)
        task.add_done_callback(self._unloading.discard)
        self._changed.set()

    async def _until_freed(self) -> None:
        while pending := [task for task in self._unloading if not task.done()]:
            await asyncio.wait(pending)

    async def _load_all(self) -> None:
        while self._queues:
            name, queue = next(iter(self._queues.items()))
            try:
                await self._load(queue)
            except AbandonedError:
                if not queue.waiters:  # else a request has come since, and it starts over
                    del self._queues[name]
            except StokerError as error:
                logger.error("Cannot load %s: %s", name, error)
                self._fail(name, partial(LoadError.of, name, str(error)))
            except Exception as error:
                logger.exception("Cannot load %s", name)
                self._fail(name, partial(LoadError.of, name, first_line(error)))

    async def _load(self, queue: _Queue) -> None:
        if not queue.waiters:
            raise AbandonedError
        entry = queue.entry
        worker = await self._loader.load(entry, partial(self._make_room, queue))
        self.residents[entry.name] = resident = Resident(entry, worker, entry.keep_alive)
        self._admit(resident)

    async def _make_room(self, queue: _Queue, fits: Callable[[list[Footprint]], bool]) -> None:
        name = queue.entry.name
        try:
            while True:
                await self._until_freed()
                if (victim := self._victim(name, fits)) is None:
                    return
                if not queue.waiters:
                    raise AbandonedError
                if victim.num_requests:
                    self._drain(victim)
                    self._changed.clear()
                    await self._changed.wait()
                else:
                    self._evict(victim, f"{name} needs its room")
        finally:
            self._drain(None)

    def _victim(self, name: str, fits: Callable[[list[Footprint]], bool]) -> Resident | None:
        if earlier := self.residents.get(name):  # it has failed, or its files have changed
            return earlier
        others = list(self.residents.values())
        if len(others) < self._max_models and fits([each.worker.footprint for each in others]):
            return None

        def order(each: Resident) -> tuple[bool, bool, bool, float]:
            is_busy = each.num_requests > 0
            return is_busy, each.is_usable, is_busy and each is not self._draining, each.used_at

        return min(others, key=order, default=None)

    def _drain(self, victim: Resident | None) -> None:
        """A model that is spared after all gets the requests that it has been turning away."""
        spared, self._draining = self._draining, victim
        if spared is None or spared is victim or self._is_closed:
            return
        if self.residents.get(spared.entry.name) is spared and spared.is_usable:
            self._admit(spared)


def _spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """In a context of its own, so that its log lines carry no one request's id."""
    return asyncio.create_task(work, context=Context())
