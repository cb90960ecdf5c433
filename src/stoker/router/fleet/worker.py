"""One worker and its health checks: it is admitted once it answers, and ejected when it stops."""

import asyncio
import logging
import ssl
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.worker_protocol import LIVE_PATH, WorkerStatus
from stoker.router.fleet.address import Address
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.kv_events.subscriber import Listener
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.target import Target
from stoker.router.remotes.auth import WorkerKeys
from stoker.router.remotes.base import FIRST_RELEASE, EventSubscriber, Remote
from stoker.router.remotes.connection import (
    Connection,
    MissingRouteError,
    WorkerBusyError,
    WorkerFullError,
    WorkerLoadError,
    WorkerTimeoutError,
)
from stoker.router.remotes.foreign import ForeignRemote
from stoker.router.remotes.model_host import HostRemote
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
    """One of a worker's language models, until it is unloaded or the worker is ejected.

    One that is not loaded has a target with no cache, on which its first requests are counted.
    """

    worker: "Worker"
    remote: Remote
    tokenizer: PromptTokenizer
    targets: list[Target]  # by data-parallel rank
    own_feeds: list[EventFeed]  # the router's subscriptions, by rank
    names: list[str] = field(default_factory=list)  # with its aliases and adapters
    load_id: str = ""
    is_loaded: bool = True
    subscriptions: list[asyncio.Task[None]] = field(default_factory=list)  # which fill own_feeds

    @property
    def kind(self) -> str:
        return self.remote.kind


class Worker:
    def __init__(self, address: Address, keys: WorkerKeys, context: FleetContext) -> None:
        self.address = address
        self.url = address.url
        self.served_models: list[ServedModel] = []  # none while it is ejected
        self.unloaded_models: list[ServedModel] = []  # likewise; those that a request would load
        self.claimed_at: dict[str, float] = {}  # when it was last chosen to load each model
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
        self.host = HostRemote(self._connection)
        self.in_flight = {kind: InFlight() for kind in get_args(RequestKind)}
        self._remote: Remote | None = None  # None while it is ejected
        self._is_retired = False
        self._identity: tuple[str, ...] = ()
        self._subscriptions: set[asyncio.Task[None]] = set()
        self._next_check = asyncio.Event()  # set when the next check to begin has ended
        self._num_timeouts = 0
        self._check_now = asyncio.Event()
        self.num_started = 0  # sequences ever sent to it
        self.num_admissions = 0

    @property
    def is_up(self) -> bool:
        return self._remote is not None

    @property
    def targets(self) -> list[Target]:
        return [target for served in self.language_models for target in served.targets]

    @property
    def language_models(self) -> list[ServedModel]:
        return [*self.served_models, *self.unloaded_models]

    @property
    def is_model_host(self) -> bool:
        return self.kind == "stoker" and self.last_status.version != FIRST_RELEASE

    def has_loaded(self, model: str) -> bool:
        """A tensor model has no card, and counts as loaded."""
        return model not in self.models or self.models[model].is_loaded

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
                check, self._next_check = self._next_check, asyncio.Event()
                try:
                    await self._check()
                finally:
                    check.set()
                self.was_checked.set()
                await asyncio.sleep(_MIN_CHECK_GAP_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._context.check_interval):
                        await self._check_now.wait()
        finally:
            self._next_check.set()
            self._withdraw()
            await self._connection.close()

    def model_names(self) -> list[str]:
        ready = (state.name for state in self.tensors.catalogue.states if state.info)
        return [*self.models, *dict.fromkeys(ready)]

    def check_soon(self) -> None:
        self._check_now.set()

    async def check_now(self) -> None:
        """Returns once the router knows the worker's models as they were at the call."""
        self.check_soon()
        await self._next_check.wait()

    async def fetch_tokenizer(self, served: ServedModel) -> None:
        """Gives a model that is not loaded its tokenizer, for which the worker loads no weights."""
        if (card := self.models.get(served.names[0])) is None:
            return
        status = WorkerStatus([card], tokenizer=uuid.uuid4().hex)
        tokenizer = await served.remote.tokenizer(status, self._context.renderers)
        self.unloaded_models = [
            replace(each, tokenizer=tokenizer) if each is served else each
            for each in self.unloaded_models
        ]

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
            own = {
                served: sum(each.load.num_sequences for each in served.targets) - self.num_started
                for served in self.served_models
            }
            status = await remote.status()
            if _identity(status) == self._identity:
                await self.tensors.refresh(status.tensor_models)
                known = self._weights()
                pairs = await self._follow_loads(remote, status)
                if self._remote is not remote:  # a request has ejected it meanwhile
                    self._withdraw()
                    return
                self._set_status(remote, status, [served for served, _ in pairs])
                for served, part in pairs:
                    count = own.get(served)
                    num_own = part.num_sequences if count is None else count + self.num_started
                    self._update_served(served, part, num_own)
                if self._weights() != known:  # a model or an adapter has come or gone
                    logger.info("Worker %s now serves %s", self.url, self._describe_models())
                    self._context.on_new_models(self)
                return
            self._withdraw()
        remote, status = await self._identify()
        if not self._is_retired:  # it is then checked only so that a freeze ends its requests
            await self._admit(remote, status)

    async def _follow_loads(
        self, remote: Remote, status: WorkerStatus
    ) -> list[tuple[ServedModel, WorkerStatus]]:
        """Each loaded model with its status. Those known already keep their feeds and load."""
        if status.on_demand is None:
            return list(zip(self.served_models, status.language_models, strict=False))
        known = {served.load_id: served for served in self.served_models}
        pairs = []
        for part in status.language_models:
            try:
                served = known.get(part.load_id) or await self._served_model(remote, part)
            except (MissingRouteError, WorkerLoadError, RequestError):
                continue  # it has gone again, and its files too; the others are not at fault
            pairs.append((served, part))
        return pairs

    async def _identify(self) -> tuple[Remote, WorkerStatus]:
        remote: Remote = StokerRemote(self._connection, self.check_soon)
        try:
            return remote, await remote.status()
        except MissingRouteError:
            remote = ForeignRemote(self._connection, self.address)
            return remote, await remote.status()

    async def _admit(self, remote: Remote, status: WorkerStatus) -> None:
        await self.tensors.refresh(status.tensor_models)
        if status.on_demand:
            served_models = [served for served, _ in await self._follow_loads(remote, status)]
        else:
            served_models = [await self._served_model(remote, p) for p in status.language_models]
        if self._is_retired:
            return
        self.kind, self._identity = remote.kind, _identity(status)
        self._set_status(remote, status, served_models)
        self._remote, self.problem = remote, None
        self.num_admissions += 1
        names = self._describe_models()
        if targets := [target for served in served_models for target in served.targets]:
            has_events = all(each.feed and each.feed.is_connected for each in targets)
            names += f", {'with' if has_events else 'without'} KV events"
        logger.info("Worker %s is in: %s, serving %s", self.url, remote.kind, names)
        self._context.on_new_models(self)

    def _describe_models(self) -> str:
        names = [name for name in self.model_names() if self.has_loaded(name)]
        if self.last_status.on_demand:
            names.append(f"{len(self.last_status.unloaded)} on demand")
        return ", ".join(names) or "no model"

    def _weights(self) -> dict[str, str]:
        return {name: card.weights for name, card in self.models.items()}

    def _set_status(self, remote: Remote, status: WorkerStatus, loaded: list[ServedModel]) -> None:
        earlier = {served.names[0]: served for served in self.language_models}
        earlier_cards = self.models
        for served in self.served_models:
            if served not in loaded:
                self._forget_cache(served)
        self.last_status = status
        self.pooling = PoolingRemote(self._connection, self.kind, status)
        self.models = {card.name: card for card in status.cards}
        # A model's aliases follow it, and have its source.
        pooling = {card.source: card for card in reversed(status.pooling + status.classifiers)}
        self.primary_models = [*(p.models[0] for p in status.language_models), *pooling.values()]
        self.primary_models += [card for card in status.unloaded if card.parent is None]
        self.claimed_at = {
            name: at for name, at in self.claimed_at.items() if not self.has_loaded(name)
        }
        self.served_models, self.unloaded_models = loaded, []
        for card in status.unloaded:
            if card.task == "generate" and card.parent is None:
                before = earlier.get(card.name)
                if before and not before.is_loaded and earlier_cards[card.name] != card:
                    before = None  # its files have changed
                served = self._unloaded_model(remote, before)
                served.names[:] = [
                    c.name for c in status.unloaded if card.name in (c.name, c.parent)
                ]
                self.unloaded_models.append(served)

    def _unloaded_model(self, remote: Remote, before: ServedModel | None) -> ServedModel:
        """It keeps any tokenizer that it had, which would be slow to fetch again at each load."""
        if before and not before.is_loaded:
            return before
        tokenizer = before.tokenizer if before else PseudoTokenizer()
        return ServedModel(self, remote, tokenizer, [Target(None, None, 0)], [], is_loaded=False)

    def _forget_cache(self, served: ServedModel) -> None:
        for task in served.subscriptions:
            task.cancel()
        for feed in served.own_feeds:
            feed.restart()

    async def _served_model(self, remote: Remote, status: WorkerStatus) -> ServedModel:
        tokenizer = await remote.tokenizer(status, self._context.renderers)
        subscribers, name = await remote.event_subscribers(status), status.models[0].name
        # An earlier load's feed has the same cache in the index, so it must end first.
        for earlier in self.served_models:
            if earlier.names[0] == name:
                self._forget_cache(earlier)
                earlier.own_feeds.clear()
        feeds, tasks = await self._subscribe(subscribers, name)
        ranks = range(max(len(feeds), self.address.ranks))
        targets = [Target(status.block_size, status.cache_tokens, rank) for rank in ranks]
        served = ServedModel(
            self, remote, tokenizer, targets, feeds, [], status.load_id, True, tasks
        )
        self._update_served(served, status, num_own=0)
        return served

    async def _subscribe(
        self, event_subscribers: Sequence[EventSubscriber], model: str
    ) -> tuple[list[EventFeed], list[asyncio.Task[None]]]:
        """At admission, waits briefly for the snapshot, so that a first request is placed well."""
        feeds, tasks = [], []
        for rank, subscribe in enumerate(event_subscribers):
            feed = EventFeed(self._context.index, CacheId(self.url, model, rank))
            feeds.append(feed)
            tasks.append(task := asyncio.create_task(self._run_subscriber(subscribe, feed)))
            self._subscriptions.add(task)
            task.add_done_callback(self._subscriptions.discard)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_EVENTS_SECONDS):
                while not (self.is_up or all(feed.is_connected for feed in feeds)):
                    await asyncio.sleep(0.01)
        return feeds, tasks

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
        self._remote, self.served_models, self.unloaded_models = None, [], []
        if not self._is_retired:  # another may have joined under its URL since
            self._context.index.clear_pod(self.url)


def _identity(status: WorkerStatus) -> tuple[str, ...]:
    if status.on_demand:
        return (status.instance,)
    return status.instance, *(each.models[0].name for each in status.language_models)
