"""One worker and its health checks: it is admitted once it answers, and ejected when it stops."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, get_args

from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.worker_protocol import LIVE_PATH, WorkerStatus
from stoker.router.fleet.address import Address
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_events.subscriber import Listener
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.target import Target
from stoker.router.remotes.auth import WorkerKeys
from stoker.router.remotes.base import EventSubscriber, Remote
from stoker.router.remotes.connection import (
    Connection,
    MissingRouteError,
    WorkerBusyError,
    WorkerFullError,
    WorkerTimeoutError,
)
from stoker.router.remotes.foreign import ForeignRemote
from stoker.router.remotes.pooling import PoolingRemote
from stoker.router.remotes.stoker import StokerRemote
from stoker.router.remotes.tensors import TensorRemote
from stoker.router.tokenization import PromptTokenizer, PseudoTokenizer, RendererCache
from stoker.utils.logs import request_id

logger = logging.getLogger(__name__)

_TIMEOUTS_TO_EJECT = 2  # one may be the router's own stall
_FIRST_EVENTS_SECONDS = 2
_MIN_CHECK_GAP_SECONDS = 0.05

# Requests that are placed by load alone. "other" is what only a gateway sends, such as /v1/models.
RequestKind = Literal["pooling", "tensor", "other"]


@dataclass(frozen=True)
class FleetContext:
    """What all of a router's workers share."""

    index: KVIndex
    renderers: RendererCache
    listener: Listener | None
    check_interval: float  # seconds
    check_timeout: float
    tls: ssl.SSLContext | None  # for https workers; None trusts the system's authorities
    on_new_models: Callable[["Worker"], None]


@dataclass
class InFlight:
    """A worker's requests of one `RequestKind`. Generation is counted in `Target.load`."""

    num_requests: int = 0
    size: int = 0  # characters or tokens to pool; a tensor request counts as 1
    last_turn: int = 0  # higher for a worker that was chosen more recently


@dataclass(frozen=True, eq=False)
class ServedModel:
    """One of a worker's language models, from one admission to its next ejection."""

    worker: "Worker"
    remote: Remote
    tokenizer: PromptTokenizer
    targets: list[Target]  # by data-parallel rank
    own_feeds: list[EventFeed]  # the router's subscriptions, by rank
    names: list[str] = field(default_factory=list)  # with its aliases and adapters

    @property
    def kind(self) -> str:
        return self.remote.kind


class Worker:
    def __init__(self, address: Address, keys: WorkerKeys, context: FleetContext) -> None:
        self.address = address
        self.url = address.url
        self.served_models: list[ServedModel] = []  # none while it is ejected
        self.problem: str | None = "it has not been checked yet"
        self.kind: str | None = None
        self.models: dict[str, ModelCard] = {}  # kept while it is ejected
        self.primary_models: list[ModelCard] = []  # without aliases and adapters
        self.last_status = WorkerStatus([])  # kept while it is ejected
        self.was_checked = asyncio.Event()
        self._context = context
        self._keys = keys
        self._connection = Connection(self.url, context.check_timeout, context.tls)
        self.tensors = TensorRemote(self._connection)
        self.pooling = PoolingRemote(self._connection, None, self.last_status)
        self.in_flight = {kind: InFlight() for kind in get_args(RequestKind)}
        self._remote: Remote | None = None  # None while it is ejected
        self._is_retired = False
        self._identity: tuple[str, ...] = ()
        self._subscriptions: list[asyncio.Task[None]] = []
        self._num_timeouts = 0
        self._check_now = asyncio.Event()
        self.num_started = 0  # sequences ever sent to it
        self.num_admissions = 0

    @property
    def is_up(self) -> bool:
        return self._remote is not None

    @property
    def targets(self) -> list[Target]:
        return [target for served in self.served_models for target in served.targets]

    @property
    def is_suspect(self) -> bool:
        """Whether the last health check timed out. The worker is then a last resort."""
        return self._num_timeouts > 0

    @property
    def is_in_use(self) -> bool:
        return self._connection.num_open > 0

    def retire(self) -> None:
        """Takes the worker out for good, but lets its requests in flight finish."""
        self._withdraw()
        self._is_retired, self.problem = True, "it has left"
        self.was_checked.set()

    async def run_health_checks(self) -> None:
        request_id.set("")  # the task inherits that of the request with which the worker joined
        try:
            while True:
                self._check_now.clear()
                await self._check()
                self.was_checked.set()
                await asyncio.sleep(_MIN_CHECK_GAP_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._context.check_interval):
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
        """Stops new requests. Those in flight go on: a worker that is draining will finish them."""
        if problem != self.problem and not self._is_retired:
            logger.warning("Worker %s is out: %s", self.url, problem)
        self.problem = problem
        self._withdraw()

    async def _check(self) -> None:
        try:
            await self._refresh_status()
            self._num_timeouts = 0
        except WorkerTimeoutError as error:
            self._num_timeouts += 1
            if self._num_timeouts < _TIMEOUTS_TO_EJECT and self.is_up:
                self.check_soon()
                return
            self.eject(str(error))
            await self._connection.close()
        except WorkerFullError as error:
            self._num_timeouts = 0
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
            except (WorkerBusyError, WorkerTimeoutError) as error:
                if not isinstance(error, WorkerFullError):
                    await self._connection.close()
                return
            except StokerError:
                pass
            else:
                return
        # It may be either. If its host has vanished, no connection will ever break.
        self._connection.abandon(_TIMEOUTS_TO_EJECT * self._context.check_timeout)

    async def _refresh_status(self) -> None:
        if self._keys.is_proven or not self.is_up:  # another may have taken its port
            await self._keys.authenticate(self._connection)
        if remote := self._remote:
            served_models = self.served_models
            own = [
                sum(target.load.num_sequences for target in served.targets) - self.num_started
                for served in served_models
            ]
            status = await remote.status()
            if _identity(status) == self._identity:
                await self.tensors.refresh(status.tensor_models)
                known = self._weights()
                self._set_status(status)
                for served, part, count in zip(
                    served_models, status.language_models, own, strict=False
                ):
                    self._update_served(served, part, num_own=count + self.num_started)
                if self._weights() != known:  # it has loaded or unloaded an adapter
                    logger.info("Worker %s now serves %s", self.url, ", ".join(self.model_names()))
                    self._context.on_new_models(self)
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
        served_models = [await self._served_model(remote, each) for each in status.language_models]
        if self._is_retired:
            return
        self.kind, self._identity = remote.kind, _identity(status)
        self._set_status(status)
        self._remote, self.served_models, self.problem = remote, served_models, None
        self.num_admissions += 1
        names = ", ".join(self.model_names()) or "no model"
        if targets := self.targets:
            has_events = all(each.feed and each.feed.is_connected for each in targets)
            names += f", {'with' if has_events else 'without'} KV events"
        logger.info("Worker %s is in: %s, serving %s", self.url, remote.kind, names)
        self._context.on_new_models(self)

    def _weights(self) -> dict[str, str]:
        return {name: card.weights for name, card in self.models.items()}

    def _set_status(self, status: WorkerStatus) -> None:
        self.last_status = status
        self.pooling = PoolingRemote(self._connection, self.kind, status)
        self.models = {card.name: card for card in status.cards}
        # A model's aliases follow it, and have its source.
        pooling = {card.source: card for card in reversed(status.pooling + status.classifiers)}
        self.primary_models = [*(p.models[0] for p in status.language_models), *pooling.values()]

    async def _served_model(self, remote: Remote, status: WorkerStatus) -> ServedModel:
        tokenizer = await remote.tokenizer(status, self._context.renderers)
        feeds = await self._subscribe(await remote.event_subscribers(status), status.models[0].name)
        ranks = range(max(len(feeds), self.address.ranks))
        targets = [Target(status.block_size, status.cache_tokens, rank) for rank in ranks]
        served = ServedModel(self, remote, tokenizer, targets, feeds)
        self._update_served(served, status, num_own=0)
        return served

    async def _subscribe(
        self, event_subscribers: Sequence[EventSubscriber], model: str
    ) -> list[EventFeed]:
        """Waits briefly for the cache's snapshot, so that the first request is placed well."""
        feeds = []
        for rank, subscribe in enumerate(event_subscribers):
            feed = EventFeed(self._context.index, CacheId(self.url, model, rank))
            feeds.append(feed)
            self._subscriptions.append(asyncio.create_task(self._run_subscriber(subscribe, feed)))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_EVENTS_SECONDS):
                while not all(feed.is_connected for feed in feeds):
                    await asyncio.sleep(0.01)
        return feeds

    async def _run_subscriber(self, subscribe: EventSubscriber, feed: EventFeed) -> None:
        try:
            await subscribe(feed)
        except StokerError as error:
            logger.warning("Worker %s has no KV events: %s", self.url, error)

    def _update_served(self, served: ServedModel, status: WorkerStatus, num_own: int) -> None:
        """`num_own` is the most sequences from this router that `status` can include."""
        served.names[:] = (card.name for card in status.models)
        num_others = max(status.num_sequences - num_own, 0)
        for target in served.targets:
            target.load.num_other_sequences = num_others / len(served.targets)
            # Events match no pseudo-tokens, and would only displace the approximate cache.
            if not isinstance(served.tokenizer, PseudoTokenizer):
                target.feed = self._feed(served, target.rank)

    def _feed(self, served: ServedModel, rank: int) -> EventFeed | None:
        """The router's subscription to the rank, or else what it publishes to the listener."""
        own = served.own_feeds[rank] if rank < len(served.own_feeds) else None
        if (own and own.is_connected) or (listener := self._context.listener) is None:
            return own
        pods = self.address.pod_names
        heard = (listener.feed(CacheId(pod, name, rank)) for pod in pods for name in served.names)
        return next(filter(None, heard), own)

    def _withdraw(self) -> None:
        for task in self._subscriptions:
            task.cancel()
        self._remote, self.served_models, self._subscriptions = None, [], []
        if not self._is_retired:  # another may have joined under its URL since
            self._context.index.clear_pod(self.url)


def _identity(status: WorkerStatus) -> tuple[str, ...]:
    return status.instance, *(each.models[0].name for each in status.language_models)
