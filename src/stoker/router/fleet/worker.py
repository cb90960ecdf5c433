"""One worker and its health checks: it is admitted once it answers, and ejected when it stops."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_transfer import HEIRS_HEADER, Heirs, TransferPlan
from stoker.protocol.worker_protocol import LIVE_PATH, WorkerStatus
from stoker.router.fleet.address import Address
from stoker.router.fleet.heirs import HeirRanking
from stoker.router.fleet.served_models import ServedModel, ServedModels
from stoker.router.placement.kv_events.subscriber import Listener
from stoker.router.placement.kv_index.index import KVIndex
from stoker.router.placement.target import Target
from stoker.router.remotes.auth import WorkerKeys
from stoker.router.remotes.base import FIRST_RELEASE, Remote
from stoker.router.remotes.connection import (
    Connection,
    MissingRouteError,
    WorkerBusyError,
    WorkerFullError,
    WorkerTimeoutError,
)
from stoker.router.remotes.foreign import ForeignRemote
from stoker.router.remotes.model_host import HostRemote
from stoker.router.remotes.pooling import PoolingRemote
from stoker.router.remotes.stoker import StokerRemote
from stoker.router.remotes.tensors import TensorRemote
from stoker.router.tokenization import RendererCache
from stoker.utils.logs import request_id

logger = logging.getLogger(__name__)

_TIMEOUTS_TO_EJECT = 2  # one may be the router's own stall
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
    heirs: HeirRanking


@dataclass
class InFlight:
    """A worker's requests of one `RequestKind`. Generation is counted in `Target.load`."""

    num_requests: int = 0
    size: int = 0  # characters or tokens to pool; a tensor request counts as 1
    last_turn: int = 0  # higher for a worker that was chosen more recently


class Worker:
    def __init__(self, address: Address, keys: WorkerKeys, context: FleetContext) -> None:
        self.address = address
        self.url = address.url
        self._served = ServedModels(self, context)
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
    def served_models(self) -> list[ServedModel]:
        """The language models that are loaded. None while it is ejected."""
        return self._served.loaded

    @property
    def language_models(self) -> list[ServedModel]:
        """With those that a request would load."""
        return [*self._served.loaded, *self._served.unloaded]

    @property
    def is_model_host(self) -> bool:
        return self.kind == "stoker" and self.last_status.version != FIRST_RELEASE

    def has_loaded(self, model: str) -> bool:
        """A tensor model has no card, and counts as loaded."""
        return model not in self.models or self.models[model].is_loaded

    @property
    def has_fleet_key(self) -> bool:
        return self._keys.is_proven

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

    def signed(self, value: TransferPlan | Heirs) -> str:
        return self._keys.signed(value)

    def check_soon(self) -> None:
        self._check_now.set()

    async def check_now(self) -> None:
        """Returns once the router knows the worker's models as they were at the call."""
        self.check_soon()
        await self._next_check.wait()

    async def fetch_tokenizer(self, served: ServedModel) -> None:
        await self._served.fetch_tokenizer(served)

    def eject(self, problem: str) -> None:
        """Stops new requests. Those in flight go on: a worker that is draining will finish them."""
        if problem != self.problem and not self._is_retired:
            logger.warning("Worker %s is out: %s", self.url, problem)
        self.problem = problem
        self._withdraw()

    def _heirs_header(self) -> dict[str, str]:
        shared = [each.transfer for each in self.last_status.language_models]
        if not (self.has_fleet_key and any(shared)):
            return {}
        heirs = self._context.heirs.heirs_of(self.url, (each.identity for each in shared if each))
        return {HEIRS_HEADER: self.signed(heirs)}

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
                pairs = await self._served.follow_loads(remote, status)
                if self._remote is not remote:  # a request has ejected it meanwhile
                    self._withdraw()
                    return
                self._set_status(remote, status, [served for served, _ in pairs])
                for served, part in pairs:
                    count = own.get(served)
                    num_own = part.num_sequences if count is None else count + self.num_started
                    self._served.update(served, part, num_own)
                if self._weights() != known:  # a model or an adapter has come or gone
                    logger.info("Worker %s now serves %s", self.url, self._describe_models())
                    self._context.on_new_models(self)
                return
            self._withdraw()
        remote, status = await self._identify()
        if not self._is_retired:  # it is then checked only so that a freeze ends its requests
            await self._admit(remote, status)

    async def _identify(self) -> tuple[Remote, WorkerStatus]:
        remote: Remote = StokerRemote(self._connection, self.check_soon, self._heirs_header)
        try:
            return remote, await remote.status()
        except MissingRouteError:
            remote = ForeignRemote(self._connection, self.address)
            return remote, await remote.status()

    async def _admit(self, remote: Remote, status: WorkerStatus) -> None:
        await self.tensors.refresh(status.tensor_models)
        if status.on_demand:
            served_models = [
                served for served, _ in await self._served.follow_loads(remote, status)
            ]
        else:
            served_models = [await self._served.connect(remote, p) for p in status.language_models]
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
        self._served.set_models(remote, loaded, status.unloaded)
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

    def _withdraw(self) -> None:
        self._remote = None
        self._served.clear()
        if not self._is_retired:  # another may have joined under its URL since
            self._context.index.clear_pod(self.url)


def _identity(status: WorkerStatus) -> tuple[str, ...]:
    if status.on_demand:
        return (status.instance,)
    return status.instance, *(each.models[0].name for each in status.language_models)
