"""A worker's language models as the router knows them: their tokenizers, loads and KV events."""

import asyncio
import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_events.events import CacheId
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.placement.target import Target
from stoker.router.remotes.base import EventSubscriber, Remote
from stoker.router.remotes.connection import MissingRouteError, WorkerLoadError
from stoker.router.tokenization import PromptTokenizer, PseudoTokenizer

if TYPE_CHECKING:
    from stoker.router.fleet.worker import FleetContext, Worker

logger = logging.getLogger(__name__)

_FIRST_EVENTS_SECONDS = 2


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


class ServedModels:
    """Those of one worker. It has none while the worker is ejected."""

    def __init__(self, worker: "Worker", context: "FleetContext") -> None:
        self.loaded: list[ServedModel] = []
        self.unloaded: list[ServedModel] = []  # those that a request would load
        self._worker = worker
        self._context = context
        self._subscriptions: set[asyncio.Task[None]] = set()

    async def follow_loads(
        self, remote: Remote, status: WorkerStatus
    ) -> list[tuple[ServedModel, WorkerStatus]]:
        """Each loaded model with its status. Those known already keep their feeds and load."""
        if status.on_demand is None:
            return list(zip(self.loaded, status.language_models, strict=False))
        known = {served.load_id: served for served in self.loaded}
        pairs = []
        for part in status.language_models:
            try:
                served = known.get(part.load_id) or await self.connect(remote, part)
            except (MissingRouteError, WorkerLoadError, RequestError):
                continue  # it has gone again, and its files too; the others are not at fault
            pairs.append((served, part))
        return pairs

    def set_models(
        self, remote: Remote, loaded: list[ServedModel], unloaded: list[ModelCard]
    ) -> None:
        """Before the worker's own cards are replaced."""
        earlier = {served.names[0]: served for served in self._worker.language_models}
        earlier_cards = self._worker.models
        for served in self.loaded:
            if served not in loaded:
                self._forget_cache(served)
        self.loaded, self.unloaded = loaded, []
        for card in unloaded:
            if card.task == "generate" and card.parent is None:
                before = earlier.get(card.name)
                if before and not before.is_loaded and earlier_cards[card.name] != card:
                    before = None  # its files have changed
                served = self._unloaded_model(remote, before)
                served.names[:] = [c.name for c in unloaded if card.name in (c.name, c.parent)]
                self.unloaded.append(served)

    def clear(self) -> None:
        for task in self._subscriptions:
            task.cancel()
        self.loaded, self.unloaded = [], []

    async def fetch_tokenizer(self, served: ServedModel) -> None:
        """Gives a model that is not loaded its tokenizer, for which the worker loads no weights."""
        if (card := self._worker.models.get(served.names[0])) is None:
            return
        status = WorkerStatus([card], tokenizer=uuid.uuid4().hex)
        tokenizer = await served.remote.tokenizer(status, self._context.renderers)
        self.unloaded = [
            replace(each, tokenizer=tokenizer) if each is served else each for each in self.unloaded
        ]

    def _unloaded_model(self, remote: Remote, before: ServedModel | None) -> ServedModel:
        """It keeps any tokenizer that it had, which would be slow to fetch again at each load."""
        if before and not before.is_loaded:
            return before
        tokenizer = before.tokenizer if before else PseudoTokenizer()
        return ServedModel(
            self._worker, remote, tokenizer, [Target(None, None, 0)], [], is_loaded=False
        )

    def _forget_cache(self, served: ServedModel) -> None:
        for task in served.subscriptions:
            task.cancel()
        for feed in served.own_feeds:
            feed.restart()

    async def connect(self, remote: Remote, status: WorkerStatus) -> ServedModel:
        tokenizer = await remote.tokenizer(status, self._context.renderers)
        subscribers, name = await remote.event_subscribers(status), status.models[0].name
        # An earlier load's feed has the same cache in the index, so it must end first.
        for earlier in self.loaded:
            if earlier.names[0] == name:
                self._forget_cache(earlier)
                earlier.own_feeds.clear()
        feeds, tasks = await self._subscribe(subscribers, name)
        ranks = range(max(len(feeds), self._worker.address.ranks))
        targets = [
            Target(status.block_size, status.cache_tokens, rank, self._worker.url) for rank in ranks
        ]
        served = ServedModel(
            self._worker, remote, tokenizer, targets, feeds, [], status.load_id, True, tasks
        )
        self.update(served, status, num_own=0)
        return served

    async def _subscribe(
        self, event_subscribers: Sequence[EventSubscriber], model: str
    ) -> tuple[list[EventFeed], list[asyncio.Task[None]]]:
        """At admission, waits briefly for the snapshot, so that a first request is placed well."""
        feeds, tasks = [], []
        for rank, subscribe in enumerate(event_subscribers):
            feed = EventFeed(self._context.index, CacheId(self._worker.url, model, rank))
            feeds.append(feed)
            tasks.append(task := asyncio.create_task(self._run_subscriber(subscribe, feed)))
            self._subscriptions.add(task)
            task.add_done_callback(self._subscriptions.discard)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_EVENTS_SECONDS):
                while not (self._worker.is_up or all(feed.is_connected for feed in feeds)):
                    await asyncio.sleep(0.01)
        return feeds, tasks

    async def _run_subscriber(self, subscribe: EventSubscriber, feed: EventFeed) -> None:
        try:
            await subscribe(feed)
        except StokerError as error:
            logger.warning("Worker %s has no KV events: %s", self._worker.url, error)

    def update(self, served: ServedModel, status: WorkerStatus, num_own: int) -> None:
        """`num_own` is the most sequences from this router that `status` can include."""
        served.names[:] = (card.name for card in status.models)
        num_others = max(status.num_sequences - num_own, 0)
        for target in served.targets:
            target.transfer = status.transfer if self._worker.has_fleet_key else None
            target.load.num_other_sequences = num_others / len(served.targets)
            # Events match no pseudo-tokens, and would only displace the approximate cache.
            if not isinstance(served.tokenizer, PseudoTokenizer):
                target.feed = self._feed(served, target.rank)

    def _feed(self, served: ServedModel, rank: int) -> EventFeed | None:
        """The router's subscription to the rank, or else what it publishes to the listener."""
        own = served.own_feeds[rank] if rank < len(served.own_feeds) else None
        if (own and own.is_connected) or (listener := self._context.listener) is None:
            return own
        pods = self._worker.address.pod_names
        heard = (listener.feed(CacheId(pod, name, rank)) for pod in pods for name in served.names)
        return next(filter(None, heard), own)
