"""The fleet's tensor models as a Predictor. A request goes to the worker that has the fewest."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any

from stoker.protocol.errors import OverloadedError, RequestError, UnavailableError
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, ModelState, Statistics
from stoker.router.dispatch import Dispatch, Dispatcher, Placement, Shortlist
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import WorkerError
from stoker.router.selection import LoadSelector
from stoker.router.tensor_sequences import Sequences
from stoker.tensor import Catalogue, Position, idle_seconds

_Responses = AsyncGenerator[InferResponse, None]
_Begun = tuple[str, _Responses, InferResponse | None]  # a worker's URL, the rest, and the first

_UNKNOWN_IDLE_SECONDS = 600  # for a model that passes its sequences on
_IDLE_MARGIN_SECONDS = 1


class TensorRouter:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, max_requests: int) -> None:
        self._fleet = fleet
        self._dispatcher = Dispatcher(metrics, max_requests)
        self._sequences = Sequences()

    def check_health(self) -> None:
        self._fleet.check_any_up()

    def states(self) -> list[ModelState]:
        """A model is ready if any worker that is up has it."""
        merged: dict[tuple[str, str], ModelState] = {}
        for worker in self._fleet:
            for state in worker.tensors.catalogue.states:
                if not worker.is_up:
                    state = ModelState(state.name, state.version, reason="its worker is down")
                if state.info or (state.name, state.version) not in merged:
                    merged[state.name, state.version] = state
        return Catalogue(merged.values()).states

    def info(self, name: str, version: str) -> ModelInfo:
        if infos := self._holders(name, version).values():
            return max(infos, key=lambda info: int(info.version))
        for worker in self._fleet:
            if worker.tensors.catalogue.get(name, version):
                raise UnavailableError(f"the worker that has {name!r} is down: {worker.problem}")
        self._fleet.check_all_known(name)
        return Catalogue(self.states()).find(name, version)

    async def statistics(self, name: str, version: str) -> list[Statistics]:
        """Summed over the workers that answer."""
        if name:
            self.info(name, version)
        up = (worker.tensors for worker in self._fleet if worker.is_up)
        remotes = [each for each in up if each.catalogue.get(name, version) or not name]
        totals: dict[tuple[str, str], Statistics] = {}
        asked = (each.statistics(name, version) for each in remotes if each.catalogue.states)
        for reports in await asyncio.gather(*asked, return_exceptions=True):
            for report in () if isinstance(reports, BaseException) else reports:
                key = report["name"], report["version"]
                totals[key] = _summed(totals[key], report) if key in totals else report
        return list(totals.values())

    async def infer(self, request: InferRequest) -> InferResponse:
        (response,) = [each async for each in self._responses(request, is_stream=False)]
        return response

    def stream(self, request: InferRequest) -> _Responses:
        return self._responses(request, is_stream=True)

    async def _responses(self, request: InferRequest, is_stream: bool) -> _Responses:
        """A failed request is retried on another worker only until its first response."""
        name, version = request.model, request.version
        self.info(name, version)

        async def begin(placement: Placement) -> _Begun:
            dispatch.metrics.record_request(placement.worker.url)
            responses = placement.worker.tensors.responses(request, is_stream)
            return placement.worker.url, responses, await anext(responses, None)

        selector = LoadSelector(lambda: self._holders(name, version), "tensor", 1)
        with self._dispatcher.admit() as dispatch:
            if position := _position(request):
                begun = self._send_in_sequence(request, position, dispatch, selector, begin)
            else:
                begun = dispatch.send(name, selector.select, begin)
            url, responses, response = await begun
            try:
                async with aclosing(responses):
                    while response is not None:
                        yield response
                        response = await anext(responses, None)
            except WorkerError as error:
                if is_stream:  # otherwise the one response was the whole answer
                    dispatch.fail(error)
                    raise UnavailableError(f"worker {url} failed: {error}") from None

    async def _send_in_sequence(
        self,
        request: InferRequest,
        position: Position,
        dispatch: Dispatch,
        selector: LoadSelector,
        begin: Callable[[Placement], Awaitable[_Begun]],
    ) -> _Begun:
        """Only a sequence's first request is ever retried: the others may have changed its state.

        One whose start this router has not seen goes to any worker, which knows if it is open.
        """
        name, sequences = request.model, self._sequences
        idle = idle_seconds(self.info(name, request.version)) or _UNKNOWN_IDLE_SECONDS
        key = name, request.version, position.id
        async with sequences.turn(key, idle + _IDLE_MARGIN_SECONDS) as sequence:
            home, has_run = sequence.worker, False

            async def select(shortlist: Shortlist) -> Placement | None:
                def narrowed(workers: Iterable[Worker]) -> list[Worker]:
                    if home is not None and not position.is_start:
                        return shortlist(w for w in workers if w is home and not has_run)
                    able = shortlist(workers)
                    return [home] if home and home in able else sequences.emptiest(able, name)

                return await selector.select(narrowed)

            async def begin_there(placement: Placement) -> _Begun:
                nonlocal has_run
                has_run = True
                sequences.move(sequence, placement.worker)
                return await begin(placement)

            try:
                begun = await dispatch.send(name, select, begin_there)
            except UnavailableError as error:
                if home is None or position.is_start:
                    sequences.move(sequence, None)
                    raise
                cause = error if has_run else f"its worker {home.url} is down"
                raise UnavailableError(
                    f"the sequence {position.id!r} cannot go on: {cause}"
                ) from None
            except (RequestError, OverloadedError):  # it has opened nothing
                sequences.move(sequence, home)
                raise
            if position.is_end:
                sequences.move(sequence, None)
            return begun

    def _holders(self, name: str, version: str) -> dict[Worker, ModelInfo]:
        """With no version named, each worker uses its highest, as in a rolling update."""
        return {
            worker: info
            for worker in self._fleet
            if worker.is_up and (info := worker.tensors.catalogue.get(name, version))
        }


def _position(request: InferRequest) -> Position | None:
    """None outside a sequence. Ensembles and Python models may pass a sequence on to another."""
    try:
        position = Position.of(request.parameters)
    except RequestError:  # for the worker to refuse, if it matters to the model
        return None
    return position if position.id else None


def _summed(first: Any, second: Any, key: str = "") -> Any:
    if key == "batch_stats":
        by_size = {entry["batch_size"]: entry for entry in first}
        for entry in second:
            size = entry["batch_size"]
            by_size[size] = _summed(by_size[size], entry) if size in by_size else entry
        return [by_size[size] for size in sorted(by_size)]
    if isinstance(first, dict):
        both = {name: _summed(first[name], second[name], name) for name in first if name in second}
        return second | first | both
    if not isinstance(first, int) or key == "batch_size":
        return first
    return max(first, second) if key == "last_inference" else first + second
