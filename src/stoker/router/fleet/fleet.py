"""The workers that a router knows: those given to it, those it discovers, and those that join."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from stoker.protocol.errors import RequestError, StokerError, UnavailableError
from stoker.protocol.generator import ModelCard
from stoker.protocol.model_names import match_name
from stoker.router.fleet.address import Address
from stoker.router.fleet.discovery.source import SkipWarnings, Source, Watcher
from stoker.router.fleet.heirs import MAX_HEIRS, HeirRanking
from stoker.router.fleet.worker import FleetContext, Worker
from stoker.router.placement.kv_events.subscriber import Listener
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.remotes.auth import WorkerKeys, worker_tls_context
from stoker.router.tokenization import RendererCache
from stoker.text.renderer import Renderer

logger = logging.getLogger(__name__)

MAX_WORKERS = 4096

_FORGET_SECONDS = 60  # a worker that joined, and has been out for so long, is taken to be gone
_DRAIN_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class FleetConfig:
    workers: Sequence[Address] = ()
    sources: Sequence[Source] = ()
    worker_api_key: str | None = field(default=None, repr=False)
    fleet_key: str | None = field(default=None, repr=False)
    allow_keyless_workers: bool = False  # which is implied without a fleet key
    worker_ca_certs: str | None = None
    kv_events_listen: str | None = None
    health_check_interval: float = 1  # seconds
    health_check_timeout: float = 4


class _ListedWorkers:
    """The workers named by flags and by discovery. For one URL, the first to name it wins."""

    def __init__(
        self,
        given: Sequence[Address],
        sources: Sequence[Source],
        on_change: Callable[[Source], None],
    ) -> None:
        self.watchers = [Watcher(source, self._update) for source in sources]
        self._given = {address.url: address for address in given}
        self.addresses = dict(self._given)  # by URL
        self._found: dict[Watcher, list[Address]] = {watcher: [] for watcher in self.watchers}
        self._skips = {watcher: SkipWarnings(watcher.source.name) for watcher in self.watchers}
        self._on_change = on_change

    def _update(self, watcher: Watcher) -> None:
        found, reasons = [], {}
        for text in sorted(watcher.listing):
            try:
                found.append(Address.parse(text))
            except StokerError as error:
                reasons[text.rpartition("@")[2]] = str(error)  # without any password
        others = (len(each) for key, each in self._found.items() if key is not watcher)
        room = max(MAX_WORKERS - len(self._given) - sum(others), 0)
        if len(found) > room:
            found.sort(key=lambda address: address.url not in self.addresses)
            reasons["further workers"] = f"a router takes up to {MAX_WORKERS}"
        self._skips[watcher].report(reasons)
        self._found[watcher] = found[:room]
        self.addresses = dict(self._given)
        for addresses in self._found.values():
            for address in addresses:
                self.addresses.setdefault(address.url, address)
        self._on_change(watcher.source)


class Fleet:
    """Belongs to one event loop. Iterating gives the workers, up or not."""

    def __init__(
        self, config: FleetConfig, index: KVIndex, renderers: Mapping[str, Renderer]
    ) -> None:
        """`renderers` are the operator's, by model name. The workers' own are found unaided."""
        self.index = index
        self.renderers = renderers
        endpoint, ca_certs = config.kv_events_listen, config.worker_ca_certs
        self.listener = None if endpoint is None else Listener(index, endpoint)
        self._config = config
        self._context = FleetContext(
            index,
            RendererCache(renderers),
            self.listener,
            config.health_check_interval,
            config.health_check_timeout,
            None if ca_certs is None else worker_tls_context(ca_certs),
            self._on_new_models,
            HeirRanking(lambda: (target for worker in self for target in worker.targets)),
        )
        self._workers: dict[str, Worker] = {}
        self._listed = _ListedWorkers(config.workers, config.sources, self._sync_with_listed)
        self.discovery = self._listed.watchers
        self._joined: set[Worker] = set()
        self._lingering: dict[Worker, asyncio.Task[None]] = {}
        self._health_checks: dict[Worker, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers.values())

    def __len__(self) -> int:
        return len(self._workers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for address in self._config.workers:
            self._add(address, None)
        for watcher in self.discovery:
            self._spawn(watcher.run())
        if self.listener is not None:
            self._spawn(self.listener.run())
        try:
            yield
        finally:
            self.abort()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def abort(self) -> None:
        """Lets go of every worker, which ends the requests in flight with an error."""
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    async def first_checks(self) -> None:
        for watcher in self.discovery:
            await watcher.was_asked.wait()
        for worker in list(self):
            await worker.was_checked.wait()

    def primary_models(self) -> list[ModelCard]:
        """Every worker's models, without aliases and adapters."""
        return [card for worker in self for card in worker.primary_models]

    def spelling_of(self, name: str, is_ollama: bool = False) -> str:
        """The listed name that a worker would take this one for, or else the name as it is.

        A worker takes other spellings if it loads on demand, and on the routes of Ollama's API.
        """
        if any(name in worker.models for worker in self):
            return name
        lenient = (worker for worker in self if is_ollama or worker.last_status.on_demand)
        return match_name(name, (each for worker in lenient for each in worker.models)) or name

    def check_any_up(self) -> None:
        if not self._workers:
            down = (f"; discovery is down: {w.problem}" for w in self.discovery if w.problem)
            raise UnavailableError(f"this router has no workers{next(down, '')}")
        if not any(worker.is_up for worker in self):
            first = next(iter(self))
            raise UnavailableError(f"no worker is up; as for {first.url}, {first.problem}")

    def check_all_known(self, model: str) -> None:
        """Raises 503 if a worker that is still loading may have the model: a 404 is final."""
        if unknown := next((worker for worker in self if worker.kind is None), None):
            raise UnavailableError(
                f"no worker that is up has the model {model!r}; "
                f"as for {unknown.url}, {unknown.problem}"
            )

    async def join(self, url: str, api_key: str | None) -> None:
        """Returns once the worker is admitted. It repeats the call, in case the router restarts."""
        address = Address.of_url(url)
        if (known := self._workers.get(address.url)) is not None:
            if known.is_up or address.url in self._listed.addresses:
                return
            self._remove(known)
        if len(self._workers) >= MAX_WORKERS:
            raise UnavailableError(f"this router has its limit of {MAX_WORKERS} workers")
        worker = self._add(address, api_key)
        self._joined.add(worker)
        await worker.was_checked.wait()
        if not worker.is_up:
            error = RequestError(f"the router cannot use {worker.url}: {worker.problem}", "url")
            self._dismiss(worker)
            raise error
        self._spawn(self._forget_when_gone(worker))

    def leave(self, url: str) -> None:
        """Removes a worker that joined. Its requests in flight go on."""
        url = Address.of_url(url).url
        if url in self._workers and self._dismiss(self._workers[url]):
            logger.info("Worker %s has left", url)

    def _on_new_models(self, worker: Worker) -> None:
        self._warn_of_other_weights(worker)
        self._warn_of_other_identities(worker)
        # In a rolling restart the next is stopped at once, and in a small fleet has no other heir.
        if len(self) <= 2 * MAX_HEIRS and any(target.transfer for target in worker.targets):
            self._context.heirs.refresh()
            for each in self:
                each.check_soon()

    def _warn_of_other_weights(self, worker: Worker) -> None:
        """A stream that fails over goes on with the next worker's base weights, or ends."""
        for name, card in worker.models.items():
            peers = ((peer, peer.models.get(name)) for peer in self if peer.is_up)
            for peer, theirs in peers if card.weights else ():
                if theirs and theirs.weights not in ("", card.weights):
                    logger.warning(
                        "Workers serve %r with different weights, so answers depend on the worker, "
                        "and one that fails over may change or end: %s has %s, and %s has %s",
                        *(name, worker.url, card.weights, peer.url, theirs.weights),
                    )
                    break

    def _warn_of_other_identities(self, worker: Worker) -> None:
        def identities(each: Worker) -> dict[str, str]:
            targets = ((served.names[0], served.targets[0]) for served in each.served_models)
            return {name: target.transfer.identity for name, target in targets if target.transfer}

        for name, own in identities(worker).items():
            if peer := next((p for p in self if identities(p).get(name, own) != own), None):
                logger.warning(
                    "No KV blocks of %r move between %s and %s, whose weights, back ends, cache "
                    "formats or context lengths differ",
                    *(name, worker.url, peer.url),
                )

    def _dismiss(self, worker: Worker) -> bool:
        """Undoes a join. Returns whether the worker was removed: one that is also listed stays."""
        self._joined.discard(worker)
        if is_unlisted := worker.url not in self._listed.addresses:
            self._remove(worker)
        return is_unlisted

    def _sync_with_listed(self, changed: Source) -> None:
        listed = self._listed.addresses
        for worker in list(self):
            if worker.url in listed:
                if lingering := self._lingering.pop(worker, None):
                    lingering.cancel()
                if worker.address != listed[worker.url]:
                    self._remove(worker)
            elif worker not in self._joined and worker not in self._lingering:
                self._lingering[worker] = self._spawn(self._linger(worker, changed))
        for url, address in listed.items():
            if url not in self._workers:
                self._add(address, None)

    async def _linger(self, worker: Worker, source: Source) -> None:
        deadline = time.monotonic() + source.linger_seconds
        worker.check_soon()
        while worker.is_up and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        del self._lingering[worker]
        logger.info("Worker %s is no longer listed at %s", worker.url, source.name)
        self._remove(worker)

    def _add(self, address: Address, api_key: str | None) -> Worker:
        config = self._config
        keys = WorkerKeys(
            api_key or config.worker_api_key, config.fleet_key, config.allow_keyless_workers
        )
        worker = Worker(address, keys, self._context)
        self._workers[address.url] = worker
        self._health_checks[worker] = self._spawn(worker.run_health_checks())
        return worker

    def _remove(self, worker: Worker) -> None:
        if health_checks := self._health_checks.pop(worker, None):
            del self._workers[worker.url]
            self._joined.discard(worker)
            worker.retire()
            self._spawn(self._drain(worker, health_checks))

    async def _drain(self, worker: Worker, health_checks: asyncio.Task[None]) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while worker.is_in_use and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        health_checks.cancel()

    async def _forget_when_gone(self, worker: Worker) -> None:
        was_up = True
        while worker in self._joined:
            await asyncio.sleep(_FORGET_SECONDS)
            if not (was_up or worker.is_up):
                self._dismiss(worker)
            was_up = worker.is_up

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
