"""Chooses workers for a gateway, which then carries the request and the response itself."""

import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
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
from stoker.router.dispatch import Dispatch, Dispatcher, Placement, Shortlist
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.served_models import ServedModel
from stoker.router.fleet.worker import Worker
from stoker.router.gateway.endpoints import Endpoints
from stoker.router.gateway.parsing import ParsedRequest
from stoker.router.placement.balancer import Balancer
from stoker.router.remotes.connection import WorkerError
from stoker.router.selection import GenerationPlacement, GenerationSelector, LoadSelector

_FULL_SECONDS = 1  # for which a worker that has answered 429 is not picked: its Retry-After


class Picker:
    """Belongs to one event loop."""

    def __init__(
        self, fleet: Fleet, balancer: Balancer, dispatcher: Dispatcher, num_fallbacks: int
    ) -> None:
        self.balancer = balancer
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._num_fallbacks = num_fallbacks
        self._endpoints = Endpoints()
        self._full_until: WeakKeyDictionary[Worker, dict[str | None, float]] = WeakKeyDictionary()

    @asynccontextmanager
    async def pick(
        self, parsed: ParsedRequest, subset: Collection[str] | None
    ) -> AsyncIterator["Pick"]:
        """Entering raises StokerError if no endpoint in `subset` can take the request."""
        with self._dispatcher.admit() as dispatch:
            model = self._model(parsed)
            parsed = msgspec.structs.replace(parsed, model=model)
            holders = [worker for worker in self._fleet if _can_serve(worker, parsed)]
            endpoints = await self._endpoints.of(holders, subset)
            now = time.monotonic()
            eligible = [w for w in endpoints if self._full_until.get(w, {}).get(model, 0) <= now]
            pick = Pick(self, parsed, endpoints, dispatch)
            if not await pick.choose(eligible, self._num_fallbacks):
                if len(eligible) < len(endpoints):
                    raise OverloadedError(
                        "every worker that could take the request has a full queue"
                    )
                which = f" for the model {model!r}" if model else ""
                where = "" if subset is None else " in the gateway's subset"
                raise UnavailableError(f"no worker{which} is up{where}")
            yield pick

    def note_full(self, worker: Worker, model: str | None) -> None:
        self._full_until.setdefault(worker, {})[model] = time.monotonic() + _FULL_SECONDS

    def _model(self, parsed: ParsedRequest) -> str | None:
        """None leaves it to any worker to answer, or to say what is wrong with the request."""
        fleet, name = self._fleet, parsed.model
        if not any(worker.is_up for worker in fleet):
            raise UnavailableError("no worker is up")
        if name is None:
            cards = fleet.primary_models()
            if not cards or parsed.kind == "tensor" or parsed.kind == "other":
                return None
            try:
                return default_model(cards, parsed.kind)
            except RequestError:
                return None
        if parsed.kind != "tensor":
            name = fleet.spelling_of(name, parsed.is_ollama)
        if any(_has_model(worker, name, parsed.version) for worker in fleet):
            return name
        if any(worker.kind is None for worker in fleet):  # a client would give up on a 404
            raise UnavailableError(f"no worker that is up has the model {name!r}")
        if parsed.kind == "other":
            return None
        # The client has shown no key yet, so the other models are not named.
        raise ModelNotReadyError(f"the model {name!r} does not exist", "model", "model_not_found")


class Pick:
    """One request's endpoints. It counts as a worker's load until its response ends or fails."""

    def __init__(
        self,
        picker: Picker,
        parsed: ParsedRequest,
        endpoints: Mapping[Worker, str],
        dispatch: Dispatch,
    ) -> None:
        self.endpoints: list[str] = []  # as `ip:port`, the best first
        self.headers: dict[str, str] = {}  # for the worker
        self._picker = picker
        self._parsed = parsed
        self._endpoint_of = endpoints
        self._workers = {endpoint: worker for worker, endpoint in endpoints.items()}
        self._dispatch = dispatch
        self._metrics = dispatch.metrics
        self._picked_at = time.monotonic()
        self._by_cache = GenerationSelector(self._served_models, picker.balancer)
        self._by_load = _load_selector(parsed, endpoints)

    async def choose(self, eligible: Collection[Worker], num_fallbacks: int) -> bool:
        """Sets `endpoints` and `headers`. Returns whether any worker can take the request."""
        if (placement := await self._dispatch.place(self._select, set(eligible))) is None:
            return False
        chosen = placement.worker
        others = sorted((w for w in eligible if w is not chosen), key=self._by_load.cost)
        others.sort(key=lambda worker: not worker.has_loaded(self._parsed.model or ""))
        self.endpoints = [self._endpoint_of[each] for each in (chosen, *others[:num_fallbacks])]
        self.headers = placement.headers if isinstance(placement, GenerationPlacement) else {}
        return True

    async def on_response(self, status: int, endpoint: str | None) -> Route | None:
        """Returns the route, if a known worker has accepted the request.

        `endpoint` is the one that served, if the gateway says. It may have retried on a fallback.
        """
        placement = self._dispatch.placement
        if endpoint and placement and self._workers.get(endpoint) is not placement.worker:
            self._dispatch.fail(WorkerError("the gateway used another endpoint"))
            if fallback := self._workers.get(endpoint):
                await self._dispatch.place(self._select, {fallback})
        if (placement := self._dispatch.placement) is None:
            return None
        url = placement.worker.url
        if status == 429:
            self._picker.note_full(placement.worker, self._parsed.model)
        if status >= 500:
            self._dispatch.fail(WorkerError(f"it answered {status}"))
        if status >= 300:
            self._dispatch.release()
            return None
        if isinstance(placement, GenerationPlacement):
            self._metrics.record_placement(url, placement.lease)
            return Route(url, placement.lease.matched)
        if self._parsed.kind != "other":
            self._metrics.record_request(url)
        return Route(url, 0)

    def on_first_token(self) -> None:
        if isinstance(placement := self._dispatch.placement, GenerationPlacement):
            now = time.monotonic()
            self._metrics.record_first_token(now - self._picked_at, placement.worker.url)
            placement.lease.end_prefill(now)

    def on_end(self, cached_tokens: int, output_tokens: int) -> None:
        if isinstance(placement := self._dispatch.placement, GenerationPlacement):
            # If no first token was seen, the time includes decoding.
            placement.lease.end_prefill(time.monotonic(), is_timed=False)
            self._metrics.record_cached(placement.worker.url, cached_tokens)
            self._metrics.record_generated(placement.worker.url, output_tokens)
        self._dispatch.release()

    async def _select(self, shortlist: Shortlist) -> Placement | None:
        parsed = self._parsed
        if parsed.kind != "generate" or not self._served_models():
            return await self._by_load.select(shortlist)
        if parsed.request is not None:
            request = msgspec.structs.replace(parsed.request, model=parsed.model)
            # The router refuses what it cannot translate for a worker, but a gateway need not.
            with suppress(RequestError):
                return await self._by_cache.select(request, shortlist)
        return await self._by_cache.select_without_prompt(shortlist)

    def _served_models(self) -> list[ServedModel]:
        served = (each for worker in self._workers.values() for each in worker.language_models)
        return [each for each in served if self._parsed.model in each.names]


def _load_selector(parsed: ParsedRequest, workers: Collection[Worker]) -> LoadSelector:
    def capable() -> list[Worker]:
        return [worker for worker in workers if _can_serve(worker, parsed)]

    if parsed.kind == "tensor":
        return LoadSelector(capable, "tensor", 1)
    if parsed.kind not in ("generate", "other"):
        return LoadSelector(capable, "pooling", parsed.size, parsed.model)
    return LoadSelector(capable, "other", None, parsed.model)


def _can_serve(worker: Worker, parsed: ParsedRequest) -> bool:
    name, kind = parsed.model, parsed.kind
    if not worker.is_up or not (name is None or _has_model(worker, name, parsed.version)):
        return False
    return kind in ("generate", "tensor", "other") or worker.pooling.has_route(kind)


def _has_model(worker: Worker, name: str, version: str) -> bool:
    return name in worker.models or bool(worker.tensors.catalogue.get(name, version))
