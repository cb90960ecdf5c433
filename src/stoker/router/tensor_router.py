"""The fleet's tensor models as a Predictor. A request goes to the worker that has the fewest."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from stoker.protocol.errors import UnavailableError
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, ModelState, Statistics
from stoker.router.attempts import Attempts
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import WorkerError
from stoker.router.request_limit import RequestLimit
from stoker.tensor.catalogue import Catalogue


class TensorRouter:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, max_requests: int) -> None:
        self._limit = RequestLimit(max_requests)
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
        self.info(request.model, request.version)
        attempts, has_responded = Attempts(self._metrics), False
        with self._limit:
            while worker := self._choose(request, attempts):
                remote = worker.tensors
                remote.num_requests += 1
                self._metrics.record_request(worker.url)
                attempts.begin(worker)
                try:
                    async with aclosing(remote.responses(request, is_stream)) as responses:
                        async for response in responses:
                            has_responded = True
                            yield response
                    return
                except WorkerError as error:
                    if has_responded and not is_stream:
                        return
                    attempts.fail(error)
                    if has_responded:
                        raise UnavailableError(f"worker {worker.url} failed: {error}") from None
                finally:
                    remote.num_requests -= 1
        raise attempts.verdict(attempts.last_failure)

    def _choose(self, request: InferRequest, attempts: Attempts) -> Worker | None:
        """With no version named, each worker uses its highest, as in a rolling update."""
        holders = (each for each, _ in self._holders(request.model, request.version))
        worker = min(
            filter(attempts.allows, holders),
            key=lambda w: (*attempts.doubts(w), w.tensors.num_requests, w.tensors.last_turn),
            default=None,
        )
        if worker is not None:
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
