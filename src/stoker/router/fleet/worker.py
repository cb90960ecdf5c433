"""One worker, watched: it is admitted once it answers, and ejected when it stops."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.worker_protocol import LIVE_PATH, WorkerStatus
from stoker.router.fleet.address import Address
from stoker.router.placement.kv_events.feed import Feed
from stoker.router.placement.kv_events.subscriber import Listener
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.target import Target
from stoker.router.readers import PromptReader, Renderers, TextReader
from stoker.router.remotes.connection import (
    Connection,
    MissingRouteError,
    WorkerBusyError,
    WorkerFullError,
    WorkerSilentError,
)
from stoker.router.remotes.foreign import ForeignRemote
from stoker.router.remotes.keys import WorkerKeys
from stoker.router.remotes.pooling import PoolingRemote
from stoker.router.remotes.remote import Follower, Remote
from stoker.router.remotes.stoker import StokerRemote
from stoker.router.remotes.tensors import TensorRemote
from stoker.router.remotes.trust import trusting
from stoker.utils.logs import request_id

logger = logging.getLogger(__name__)

_SILENCES_TO_EJECT = 2  # one may be the router's own stall
_FIRST_EVENTS_SECONDS = 2
_MIN_CHECK_GAP_SECONDS = 0.05


@dataclass(frozen=True)
class Surroundings:
    """What all of a router's workers share."""

    index: KVIndex
    renderers: Renderers
    listener: Listener | None
    check_interval: float  # seconds
    check_timeout: float
    ca_certs: str | None  # a PEM file, for https workers
    on_admission: Callable[["Worker"], None]
    tls: ssl.SSLContext | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.ca_certs is not None:
            object.__setattr__(self, "tls", trusting(self.ca_certs))


@dataclass(frozen=True, eq=False)
class Service:
    """One of a worker's language models, from one admission to its next ejection."""

    worker: "Worker"
    remote: Remote
    reader: PromptReader
    targets: list[Target]  # by data-parallel rank
    own_feeds: list[Feed]  # likewise
    names: list[str] = field(default_factory=list)  # with its aliases and adapters


class Worker:
    def __init__(self, address: Address, keys: WorkerKeys, surroundings: Surroundings) -> None:
        self.address = address
        self.url = address.url
        self.services: list[Service] = []  # none while it is out
        self.problem: str | None = "it has not been checked yet"
        self.kind: str | None = None
        self.models: dict[str, ModelCard] = {}  # kept while it is out
        self.primary_models: list[ModelCard] = []  # those, without aliases and adapters
        self.last_status = WorkerStatus([])  # kept while it is out
        self.was_checked = asyncio.Event()
        self._shared = surroundings
        self._keys = keys
        self._connection = Connection(self.url, surroundings.check_timeout, surroundings.tls)
        self.tensors = TensorRemote(self._connection)
        self.pooling = PoolingRemote(self._connection)
        self._remote: Remote | None = None  # None while it is out
        self._is_retired = False
        self._identity: tuple[str, ...] = ()
        self._followers: list[asyncio.Task[None]] = []
        self._num_silences = 0
        self._check_now = asyncio.Event()
        self.num_started = 0  # sequences sent to it, in all
        self.num_admissions = 0

    @property
    def is_up(self) -> bool:
        return self._remote is not None

    @property
    def is_suspect(self) -> bool:
        """Whether its last check timed out. It then gets only what no other worker can take."""
        return self._num_silences > 0

    @property
    def is_in_use(self) -> bool:
        return self._connection.num_open > 0

    def retire(self) -> None:
        """Takes it out for good, but leaves it its requests in flight."""
        self._withdraw()
        self._is_retired, self.problem = True, "it has left"
        self.was_checked.set()

    async def watch(self) -> None:
        """Until cancelled."""
        request_id.set("")  # the task inherits that of the request with which the worker joined
        try:
            while True:
                self._check_now.clear()
                await self._check()
                self.was_checked.set()
                await asyncio.sleep(_MIN_CHECK_GAP_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._shared.check_interval):
                        await self._check_now.wait()
        finally:
            self._withdraw()
            await self._connection.close()

    def model_names(self) -> list[str]:
        ready = (state.name for state in self.tensors.catalogue.states if state.info)
        return [*self.models, *dict.fromkeys(ready)]

    def check_soon(self) -> None:
        self._check_now.set()

    def eject(self, problem: str) -> None:
        """Requests in flight go on: a worker that is draining will finish them."""
        if problem != self.problem and not self._is_retired:
            logger.warning("Worker %s is out: %s", self.url, problem)
        self.problem = problem
        self._withdraw()

    async def _check(self) -> None:
        try:
            await self._ask()
            self._num_silences = 0
        except WorkerSilentError as error:
            self._num_silences += 1
            if self._num_silences < _SILENCES_TO_EJECT and self.is_up:
                self.check_soon()
                return
            self.eject(str(error))
            await self._connection.close()
        except WorkerFullError as error:
            self._num_silences = 0
            if not self.is_up:
                self.eject(str(error))
        except StokerError as error:
            self.eject(str(error))
            if self.is_in_use:
                await self._move_stranded_requests(error)
        except Exception:
            logger.exception("The check of worker %s failed", self.url)
            self.eject("its check failed; the router's log has the cause")

    async def _move_stranded_requests(self, problem: StokerError) -> None:
        """A worker that is draining keeps its requests, however quiet. A stuck one loses all."""
        if self.kind == "stoker" and isinstance(problem, WorkerBusyError):
            try:
                await self._connection.fetch(LIVE_PATH)
            except (WorkerBusyError, WorkerSilentError) as error:
                if not isinstance(error, WorkerFullError):
                    await self._connection.close()
                return
            except StokerError:
                pass
            else:
                return
        # It may be either. If its host has vanished, no connection will ever break.
        self._connection.abandon(_SILENCES_TO_EJECT * self._shared.check_timeout)

    async def _ask(self) -> None:
        if self._keys.is_proven or not self.is_up:  # another may have taken its port
            await self._keys.authenticate(self._connection)
        if remote := self._remote:
            services = self.services
            own = [
                sum(target.load.num_sequences for target in service.targets) - self.num_started
                for service in services
            ]
            status = await remote.status()
            if _identity(status) == self._identity:
                await self.tensors.refresh(status.tensor_models)
                self._list_models(status)
                for service, part, count in zip(
                    services, status.language_models, own, strict=False
                ):
                    self._update(service, part, num_own=count + self.num_started)
                return
            self._withdraw()
        remote, status = await self._identify()
        if not self._is_retired:  # it is then checked only so that a freeze ends its requests
            await self._admit(remote, status)

    async def _identify(self) -> tuple[Remote, WorkerStatus]:
        remote: Remote = StokerRemote(self._connection, self.check_soon)
        try:
            return remote, await remote.status()
        except MissingRouteError:
            remote = ForeignRemote(self._connection, self.address)
            return remote, await remote.status()

    async def _admit(self, remote: Remote, status: WorkerStatus) -> None:
        await self.tensors.refresh(status.tensor_models)
        services = [await self._language_service(remote, each) for each in status.language_models]
        if self._is_retired:
            return
        self._list_models(status)
        self.kind, self._identity = remote.kind, _identity(status)
        self._remote, self.services, self.problem = remote, services, None
        self.num_admissions += 1
        served = ", ".join(self.model_names()) or "no model"
        if targets := [target for service in services for target in service.targets]:
            has_events = all(each.feed and each.feed.is_connected for each in targets)
            served += f", {'with' if has_events else 'without'} KV events"
        logger.info("Worker %s is in: %s, serving %s", self.url, remote.kind, served)
        self._shared.on_admission(self)

    def _list_models(self, status: WorkerStatus) -> None:
        self.last_status = status
        self.models = {card.name: card for card in status.cards}
        # A model's aliases follow it, and have its source.
        pooling = {card.source: card for card in reversed(status.pooling)}
        self.primary_models = [*(p.models[0] for p in status.language_models), *pooling.values()]

    async def _language_service(self, remote: Remote, status: WorkerStatus) -> Service:
        reader = await remote.reader(status, self._shared.renderers)
        feeds = await self._follow(await remote.followers(status), status.models[0].name)
        ranks = range(max(len(feeds), self.address.ranks))
        targets = [Target(status.block_size, status.cache_tokens, rank) for rank in ranks]
        service = Service(self, remote, reader, targets, feeds)
        self._update(service, status, num_own=0)
        return service

    async def _follow(self, followers: Sequence[Follower], model: str) -> list[Feed]:
        """Waits a moment for what it holds already, so that the first request is placed well."""
        feeds = []
        for rank, follow in enumerate(followers):
            feed = Feed(self._shared.index, CacheId(self.url, model, rank))
            feeds.append(feed)
            self._followers.append(asyncio.create_task(self._run_follower(follow, feed)))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_EVENTS_SECONDS):
                while not all(feed.is_connected for feed in feeds):
                    await asyncio.sleep(0.01)
        return feeds

    async def _run_follower(self, follow: Follower, feed: Feed) -> None:
        try:
            await follow(feed)
        except StokerError as error:
            logger.warning("Worker %s has no KV events: %s", self.url, error)

    def _update(self, service: Service, status: WorkerStatus, num_own: int) -> None:
        """`num_own` is the most sequences of ours that its report can include."""
        service.names[:] = (card.name for card in status.models)
        num_others = max(status.num_sequences - num_own, 0)
        for target in service.targets:
            target.load.num_other_sequences = num_others / len(service.targets)
            # Without the tokens, events would match no prompt, and yet overrule the assumptions.
            if not isinstance(service.reader, TextReader):
                target.feed = self._feed(service, target.rank)

    def _feed(self, service: Service, rank: int) -> Feed | None:
        """Its own subscription, or else what it publishes to the router's socket."""
        own = service.own_feeds[rank] if rank < len(service.own_feeds) else None
        if (own and own.is_connected) or (listener := self._shared.listener) is None:
            return own
        pods = self.address.pod_names
        heard = (listener.feed(CacheId(pod, name, rank)) for pod in pods for name in service.names)
        return next(filter(None, heard), own)

    def _withdraw(self) -> None:
        for task in self._followers:
            task.cancel()
        self._remote, self.services, self._followers = None, [], []
        if not self._is_retired:  # another may have joined under its URL since
            self._shared.index.clear_pod(self.url)


def _identity(status: WorkerStatus) -> tuple[str, ...]:
    return status.instance, *(each.models[0].name for each in status.language_models)
