"""The fleet's embedders and rerankers as a Pooler. A request goes where the least text waits."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from stoker.protocol.errors import RequestError, UnavailableError, UnknownModelError
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.protocol.request import Prompt
from stoker.protocol.tasks import check_task, default_model
from stoker.router.attempts import Attempts
from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import MissingRouteError, WorkerError
from stoker.router.remotes.pooling import refusal
from stoker.router.request_limit import RequestLimit

T = TypeVar("T")


class _AskAnotherError(Exception):
    """The worker is well, but has turned out to lack a parameter."""


class PoolingRouter:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, max_requests: int) -> None:
        self._limit = RequestLimit(max_requests)
        self._fleet = fleet
        self._metrics = metrics
        self._turn = 0

    async def pool(self, request: PoolingRequest) -> Pooled:
        name = self._name(request)
        too_old: set[Worker] = set()  # for max_tokens_per_doc

        def worded_for(worker: Worker) -> PoolingRequest:
            """A limit that the model's own makes idle is left out, since few workers know it."""
            most, limit = request.max_tokens_per_doc, worker.models[name].max_model_len
            is_idle = most is not None and limit is not None and most >= limit
            return replace(request, model=name, max_tokens_per_doc=None if is_idle else most)

        def lacking(worker: Worker) -> str | None:
            if worker in too_old:
                return "max_tokens_per_doc"
            return refusal(worded_for(worker), worker.kind)

        def capable() -> list[Worker]:
            holders = self._holders(name)
            workers = [each for each in holders if not lacking(each)]
            if holders and not workers:
                kind, param = holders[0].kind, lacking(holders[0])
                raise RequestError(f"this model's {kind} workers do not support {param}", param)
            return workers

        async def ask(worker: Worker) -> Pooled:
            try:
                pooled = await worker.pooling.pool(worded_for(worker), worker.kind)
            except MissingRouteError:
                if worker.kind == "stoker":
                    raise
                # Such a server lists its models, but not what they are for.
                raise RequestError(f"the model {name!r} does not {request.task}", "model") from None
            except RequestError as error:
                if error.param != "max_tokens_per_doc":
                    raise
                too_old.add(worker)
                raise _AskAnotherError from None
            return pooled._replace(worker=worker.url)

        return await self._retrying(name, capable, ask)

    async def tokenize(self, name: str, prompt: Prompt) -> list[int]:
        return await self._retrying(
            name, lambda: self._holders(name), lambda each: each.pooling.tokenize(name, prompt)
        )

    async def detokenize(self, name: str, token_ids: Sequence[int]) -> str:
        return await self._retrying(
            name, lambda: self._holders(name), lambda each: each.pooling.detokenize(name, token_ids)
        )

    def _name(self, request: PoolingRequest) -> str:
        self._fleet.check_any_up()
        name = request.model
        if not name:
            if not (primary := [card for each in self._fleet for card in each.primary_models]):
                raise UnavailableError(f"no worker that is up has a model to {request.task} with")
            name = default_model(primary, request.task)
        if not (cards := [each.models[name] for each in self._fleet if name in each.models]):
            self._fleet.check_all_known(name)
            raise UnknownModelError(name, {n: None for each in self._fleet for n in each.models})
        check_task(max(cards, key=lambda card: card.task in (None, request.task)), request.task)
        return name

    def _holders(self, name: str) -> list[Worker]:
        return [
            each
            for each in self._fleet
            if each.is_up and name in each.models and each.models[name].task != "generate"
        ]

    async def _retrying(
        self, name: str, workers: Callable[[], list[Worker]], ask: Callable[[Worker], Awaitable[T]]
    ) -> T:
        attempts = Attempts(self._metrics)
        with self._limit:
            while left := list(filter(attempts.allows, workers())):
                worker = min(
                    left, key=lambda w: (*attempts.doubts(w), w.pooling.size, w.pooling.last_turn)
                )
                self._turn += 1
                worker.pooling.last_turn = self._turn
                self._metrics.record_request(worker.url)
                attempts.begin(worker)
                try:
                    return await ask(worker)
                except _AskAnotherError:
                    continue
                except WorkerError as error:
                    attempts.fail(error)
        raise attempts.verdict(attempts.last_failure or f"no worker for the model {name!r} is up")
