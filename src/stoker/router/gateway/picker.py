"""Chooses workers for a gateway, which then carries the request and the answer itself."""

import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from weakref import WeakKeyDictionary

import msgspec

from stoker.protocol.errors import (
    ModelNotReadyError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from stoker.protocol.generator import Route
from stoker.protocol.tasks import default_model
from stoker.router.dispatch import Dispatch
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Service, Worker
from stoker.router.gateway.endpoints import Endpoints
from stoker.router.gateway.picking import Need
from stoker.router.metrics import RouterMetrics
from stoker.router.placement.balancer import Balancer, Demand, Ticket
from stoker.router.request_limit import RequestLimit

_FULL_SECONDS = 1  # for which a worker that has answered 429 is spared: its Retry-After


class FleetPicker:
    """Belongs to one event loop."""

    def __init__(
        self,
        fleet: Fleet,
        balancer: Balancer,
        metrics: RouterMetrics,
        num_fallbacks: int,
        max_requests: int,
    ) -> None:
        self.balancer = balancer
        self.metrics = metrics
        self._fleet = fleet
        self._num_fallbacks = num_fallbacks
        self._limit = RequestLimit(max_requests)
        self._endpoints = Endpoints()
        self._full_until: WeakKeyDictionary[Worker, dict[str | None, float]] = WeakKeyDictionary()
        self._last_turns: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()
        self._turn = 0

    @asynccontextmanager
    async def pick(self, need: Need, subset: Collection[str] | None) -> AsyncIterator["FleetPick"]:
        with self._limit, closing(await self._choose(need, subset)) as pick:
            yield pick

    async def _choose(self, need: Need, subset: Collection[str] | None) -> "FleetPick":
        need = msgspec.structs.replace(need, model=self._model(need))
        holders = [worker for worker in self._fleet if _can_serve(worker, need)]
        endpoints = await self._endpoints.of(holders, subset)
        now = time.monotonic()
        eligible = [w for w in endpoints if self._full_until.get(w, {}).get(need.model, 0) <= now]
        pick = FleetPick(self, need, endpoints)
        if (chosen := await pick.place(eligible)) is None:
            if len(eligible) < len(endpoints):
                raise OverloadedError("every worker that could take the request has a full queue")
            which = f" for the model {need.model!r}" if need.model else ""
            where = "" if subset is None else " in the gateway's subset"
            raise UnavailableError(f"no worker{which} is up{where}")
        others = sorted((w for w in eligible if w is not chosen), key=partial(self.busyness, need))
        pick.endpoints = [endpoints[each] for each in (chosen, *others[: self._num_fallbacks])]
        return pick

    def busyness(self, need: Need, worker: Worker) -> tuple[bool, float, int]:
        """In the measure of the router's own requests of that kind. Ties take turns."""
        load: float = worker.tensors.num_requests if need.kind == "tensor" else worker.pooling.size
        if need.kind in ("generate", "other"):
            loads = [target.load for service in worker.services for target in service.targets]
            load = sum(each.num_sequences + each.num_other_sequences for each in loads)
            load += worker.tensors.num_requests + worker.pooling.num_requests
        return worker.is_suspect, load, self._last_turns.get(worker, 0)

    def note_turn(self, worker: Worker) -> None:
        self._turn += 1
        self._last_turns[worker] = self._turn

    def note_full(self, worker: Worker, model: str | None) -> None:
        self._full_until.setdefault(worker, {})[model] = time.monotonic() + _FULL_SECONDS

    def _model(self, need: Need) -> str | None:
        """None leaves it to any worker to answer, or to say what is wrong with the request."""
        fleet, name = self._fleet, need.model
        if not any(worker.is_up for worker in fleet):
            raise UnavailableError("no worker is up")
        if name is None:
            cards = [card for worker in fleet for card in worker.primary_models]
            if not cards or need.kind == "tensor" or need.kind == "other":
                return None
            try:
                return default_model(cards, need.kind)
            except RequestError:
                return None
        for worker in fleet:
            if name in worker.models or worker.tensors.catalogue.get(name, need.version):
                return name
        if any(worker.kind is None for worker in fleet):  # a client would give up on a 404
            raise UnavailableError(f"no worker that is up has the model {name!r}")
        if need.kind == "other":
            return None
        # The client has shown no key yet, so the other models are not named.
        raise ModelNotReadyError(f"the model {name!r} does not exist", "model", "model_not_found")


class FleetPick:
    """One request's share of a worker's load."""

    def __init__(self, picker: FleetPicker, need: Need, endpoints: Mapping[Worker, str]) -> None:
        self.endpoints: list[str] = []
        self.rank: int | None = None
        self._picker = picker
        self._metrics = picker.metrics
        self._need = need
        self._workers = {endpoint: worker for worker, endpoint in endpoints.items()}
        self._picked_at = time.monotonic()
        self._dispatch = Dispatch(self._services, picker.balancer)
        self._worker: Worker | None = None
        self._ticket: Ticket | None = None
        self._release: Callable[[], None] | None = None

    async def place(self, eligible: Collection[Worker]) -> Worker | None:
        need = self._need
        if need.kind == "generate" and self._services():
            if (placed := await self._place_generation(eligible)) is None:
                return None
            service, ticket = placed
            self._worker, self._ticket = service.worker, ticket
            self.rank = ticket.target.rank if len(service.targets) > 1 else None
        elif workers := [each for each in eligible if _can_serve(each, need)]:
            self._worker = worker = min(workers, key=partial(self._picker.busyness, need))
            self._picker.note_turn(worker)
            _count(worker, need, 1)
            self._release = partial(_count, worker, need, -1)
        return self._worker

    async def responded(self, status: int, endpoint: str | None) -> Route | None:
        if endpoint and self._worker and self._workers.get(endpoint) is not self._worker:
            self._fail(self._worker)
            if served := self._workers.get(endpoint):
                await self.place([served])
        if (worker := self._worker) is None:
            return None
        if status == 429:
            self._picker.note_full(worker, self._need.model)
        if status >= 500:
            self._fail(worker)
        if status >= 300:
            self.close()
            return None
        if self._ticket:
            self._metrics.record_placement(worker.url, self._ticket)
        elif self._need.kind != "other":
            self._metrics.record_request(worker.url)
        return Route(worker.url, self._ticket.matched if self._ticket else 0)

    def answered(self, is_first_token: bool) -> None:
        if self._ticket is None or self._worker is None:
            return
        now = time.monotonic()
        if is_first_token:
            self._metrics.record_first_token(now - self._picked_at, self._worker.url)
        else:  # the time includes decoding, so it says nothing of the speed of prefill
            self._ticket.target.load.end_prefill(self._ticket, now)
        self._ticket.answered(now)

    def used(self, cached_tokens: int, output_tokens: int) -> None:
        if self._ticket is not None and self._worker is not None:
            self._metrics.record_cached(self._worker.url, cached_tokens)
            self._metrics.record_generated(self._worker.url, output_tokens)

    def close(self) -> None:
        if self._ticket is not None:
            self._ticket.close(time.monotonic())
        if self._release is not None:
            self._release()
        self._worker = self._ticket = self._release = None

    def _fail(self, worker: Worker) -> None:
        self._metrics.record_failure(worker.url)
        worker.check_soon()
        self.close()

    def _services(self) -> list[Service]:
        services = (service for worker in self._workers.values() for service in worker.services)
        return [service for service in services if self._need.model in service.names]

    async def _place_generation(
        self, eligible: Collection[Worker]
    ) -> tuple[Service, Ticket] | None:
        if self._need.request is not None:
            request = msgspec.structs.replace(self._need.request, model=self._need.model)
            # The router refuses what it cannot translate for a worker, but a gateway need not.
            with suppress(RequestError):
                placement = await self._dispatch.place(request, {}, eligible.__contains__)
                return None if placement is None else (placement.service, placement.ticket)
        services = (service for service in self._services() if service.worker in eligible)
        owners = {target: service for service in services for target in service.targets}
        if not owners:
            return None
        ticket = self._picker.balancer.place(dict.fromkeys(owners, ()), Demand(), time.monotonic())
        service = owners[ticket.target]
        service.worker.num_started += 1
        return service, ticket


def _can_serve(worker: Worker, need: Need) -> bool:
    if not worker.is_up or need.model is None:
        return worker.is_up
    return need.model in worker.models or bool(
        worker.tensors.catalogue.get(need.model, need.version)
    )


def _count(worker: Worker, need: Need, sign: int) -> None:
    if need.kind == "tensor":
        worker.tensors.num_requests += sign
    elif need.kind in ("embed", "rerank"):
        worker.pooling.num_requests += sign
        worker.pooling.size += sign * need.size
