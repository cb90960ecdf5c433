"""The fleet's tensor models as a Predictor. A request goes to the worker that has the fewest."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from stoker.core.catalogue import Catalogue
from stoker.core.errors import UnavailableError
from stoker.core.predictor import InferRequest, InferResponse, ModelInfo, ModelState, Statistics
from stoker.router.fleet import Fleet
from stoker.router.metrics import RouterMetrics
from stoker.router.relay import MAX_ATTEMPTS
from stoker.router.remotes.connection import WorkerBusyError, WorkerError, WorkerUnreachableError
from stoker.router.worker import Worker

_TRIES_EACH = 2


class TensorRouter:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._turn = 0

    def check_health(self) -> None:
        self._fleet.check_any_up()

    def states(self) -> list[ModelState]:
        """A model is ready if it is on any worker that is up."""
        merged: dict[tuple[str, str], ModelState] = {}
        for worker in self._fleet:
            for state in worker.tensors.catalogue.states:
                if not worker.is_up:
                    state = ModelState(state.name, state.version, reason="its worker is down")
                if state.info or (state.name, state.version) not in merged:
                    merged[state.name, state.version] = state
        return Catalogue(merged.values()).states

    def info(self, name: str, version: str) -> ModelInfo:
        if infos := [info for _, info in self._holders(name, version)]:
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

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        return self._responses(request, is_stream=True)

    async def _responses(
        self, request: InferRequest, is_stream: bool
    ) -> AsyncGenerator[InferResponse, None]:
        """Tried again elsewhere, unless a response has been passed on."""
        failures: Counter[Worker] = Counter()
        num_attempts, has_responded = 0, False
        while True:
            worker = self._choose(request, failures)
            remote = worker.tensors
            remote.num_requests += 1
            self._metrics.record_request(worker.url)
            try:
                async with aclosing(remote.responses(request, is_stream)) as responses:
                    async for response in responses:
                        has_responded = True
                        yield response
                return
            except WorkerError as error:
                if has_responded and not is_stream:
                    return
                # A broken connection may be a stale one, so that worker is worth a second try.
                failures[worker] += _TRIES_EACH if isinstance(error, WorkerBusyError) else 1
                self._metrics.record_failure(worker.url)
                if isinstance(error, WorkerUnreachableError):
                    worker.eject(str(error))
                else:
                    num_attempts += 1
                worker.check_soon()
                others = (each for each, _ in self._holders(request.model, request.version))
                is_hopeless = all(failures[each] >= _TRIES_EACH for each in others)
                if has_responded or num_attempts >= MAX_ATTEMPTS or is_hopeless:
                    raise UnavailableError(f"worker {worker.url} failed: {error}") from None
            finally:
                remote.num_requests -= 1

    def _choose(self, request: InferRequest, failures: Counter[Worker]) -> Worker:
        """With no version named, each worker uses its highest, as in a rolling update."""
        self.info(request.model, request.version)
        worker = min(
            (each for each, _ in self._holders(request.model, request.version)),
            key=lambda each: (failures[each], each.tensors.num_requests, each.tensors.last_turn),
        )
        self._turn += 1
        worker.tensors.last_turn = self._turn
        return worker

    def _holders(self, name: str, version: str) -> Iterator[tuple[Worker, ModelInfo]]:
        for worker in self._fleet:
            if worker.is_up and (info := worker.tensors.catalogue.get(name, version)):
                yield worker, info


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
