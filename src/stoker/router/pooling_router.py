"""The fleet's pooling models as a Pooler. A request goes where the least text waits."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from stoker.protocol.errors import UnavailableError, UnknownModelError
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import Prompt
from stoker.protocol.tasks import check_task, default_model, serves
from stoker.router.dispatch import Dispatcher, Placement
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.selection import LoadSelector, supporting

T = TypeVar("T")


class PoolingRouter:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, max_requests: int) -> None:
        self._fleet = fleet
        self._dispatcher = Dispatcher(metrics, max_requests)

    async def pool(self, request: PoolingRequest) -> Pooled:
        name = self._model_name(request)

        def capable() -> list[Worker]:
            holders = [w for w in self._holders(name) if serves(w.models[name], request.task)]
            return supporting({w: w.pooling.unsupported_param(request, name) for w in holders})

        selector = LoadSelector(capable, "pooling", request.size, name)

        async def pool_on(worker: Worker) -> Pooled:
            if (pooled := await worker.pooling.pool(request, name)).load_seconds:
                worker.check_soon()
            return pooled

        return await self._send(name, pool_on, selector)

    async def tokenize(self, name: str, prompt: Prompt) -> list[int]:
        return await self._send(name, lambda worker: worker.pooling.tokenize(name, prompt))

    async def detokenize(self, name: str, token_ids: Sequence[int]) -> str:
        return await self._send(name, lambda worker: worker.pooling.detokenize(name, token_ids))

    async def _send(
        self,
        name: str,
        call: Callable[[Worker], Awaitable[T]],
        selector: LoadSelector | None = None,
    ) -> T:
        """With no `selector`, any worker that has the model will do, and no load is counted."""

        def attempt(placement: Placement) -> Awaitable[T]:
            dispatch.metrics.record_request(placement.worker.url)
            return call(placement.worker)

        selector = selector or LoadSelector(partial(self._holders, name), "pooling", None, name)
        with self._dispatcher.admit() as dispatch:
            return await dispatch.send(name, selector.select, attempt)

    def _model_name(self, request: PoolingRequest) -> str:
        self._fleet.check_any_up()
        name = request.model and self._fleet.spelling_of(request.model)
        if not name:
            if not (primary := self._fleet.primary_models()):
                raise UnavailableError(f"no worker that is up has a model to {request.task} with")
            name = default_model(primary, request.task)
        if not (cards := [each.models[name] for each in self._fleet if name in each.models]):
            self._fleet.check_all_known(name)
            raise UnknownModelError(name, {n: None for each in self._fleet for n in each.models})
        check_task(max(cards, key=lambda card: serves(card, request.task)), request.task)
        return name

    def _holders(self, name: str) -> list[Worker]:
        return [
            each
            for each in self._fleet
            if each.is_up and name in each.models and each.models[name].task != "generate"
        ]
