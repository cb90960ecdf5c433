"""Carries one request to its end, over as many workers as that takes."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import msgspec

from stoker.core.errors import RequestError, UnavailableError
from stoker.core.generator import Generation, Route
from stoker.core.outputs import Delta
from stoker.core.request import GenerationRequest, Progress
from stoker.router.balancer import Ticket
from stoker.router.dispatch import Dispatch, Placement
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import WorkerError, WorkerUnreachableError
from stoker.router.worker import Worker

# Counts the workers that saw the request, so that one that kills them cannot kill them all.
MAX_ATTEMPTS = 4
_MAX_UNREACHABLE = 64


@dataclass
class _Delivered:
    token_ids: list[int] = field(default_factory=list)
    num_characters: int = 0
    is_finished: bool = False
    is_unparsed: bool = False


class Relay:
    def __init__(self, request: GenerationRequest, dispatch: Dispatch, metrics: RouterMetrics):
        self._request = request
        self._dispatch = dispatch
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._attempt = AsyncExitStack()
        self._placement: Placement | None = None
        self._upstream: AsyncIterator[Delta] | None = None
        self._failures: Counter[Worker] = Counter()
        self._num_attempts = 0
        self._last_failure = ""
        self._delivered: dict[int, _Delivered] = {}
        self._is_continuable = True
        self._held: list[Delta] = []  # of an answer that is not streamed
        self._was_answered = False
        self.generation = Generation(self._deltas())

    async def connect(self) -> None:
        """Raises RequestError for a bad request, and UnavailableError if no worker takes it."""
        while self._num_attempts < MAX_ATTEMPTS and self._failures.total() < _MAX_UNREACHABLE:
            request, placement = await self._place()
            self._placement = placement
            service, ticket, reading = placement
            self.generation.route = Route(service.worker.url, ticket.matched)
            self._attempt.callback(_close, ticket)
            rank = ticket.target.rank if len(service.targets) > 1 else None
            try:
                self._upstream = await self._attempt.enter_async_context(
                    service.remote.generate(request, reading, rank)
                )
            except WorkerError as error:
                await self._fail(error)
            else:
                self._metrics.record_placement(service.worker.url, ticket)
                return
        raise UnavailableError(f"no worker could serve the request; {self._last_failure}")

    async def close(self) -> None:
        await self._attempt.aclose()

    async def _place(self) -> tuple[GenerationRequest, Placement]:
        if self._delivered and self._is_continuable:
            progress = {
                index: Progress(
                    list(part.token_ids), part.num_characters, part.is_finished, part.is_unparsed
                )
                for index, part in self._delivered.items()
            }
            continued = msgspec.structs.replace(self._request, progress=progress)
            if placement := await self._dispatch.place(continued, self._failures):
                return continued, placement
        if self._delivered and self._request.stream:
            raise UnavailableError(f"{self._last_failure}, and no other can continue the answer")
        self._delivered, self._held, self._is_continuable = {}, [], True
        if placement := await self._dispatch.place(self._request, self._failures):
            return self._request, placement
        cause = f"; {self._last_failure}" if self._last_failure else ""
        raise UnavailableError(f"no worker for the model {self._request.model!r} is up{cause}")

    async def _deltas(self) -> AsyncIterator[Delta]:
        num_choices = self._request.num_choices
        while True:
            assert self._upstream is not None
            try:
                async for delta in self._upstream:
                    self._record(delta)
                    if self._request.stream:
                        yield delta
                    else:
                        self._held.append(delta)
                failure = WorkerError("its answer ended early")
            except WorkerError as error:
                failure = error
            if sum(part.is_finished for part in self._delivered.values()) == num_choices:
                break
            await self._fail(failure)
            try:
                await self.connect()
            except RequestError as error:  # it was good enough for the first worker
                raise UnavailableError(
                    f"{self._last_failure}, and the next said: {error}"
                ) from None
        await self.close()
        for delta in self._held:
            yield delta

    def _record(self, delta: Delta) -> None:
        assert self._placement is not None
        service, ticket, _ = self._placement
        now = time.monotonic()
        ticket.answered(now)
        if not self._was_answered:
            self._was_answered = True
            self._metrics.record_first_token(now - self._arrived_at)
        if delta.usage is not None:
            self._metrics.record_cached(service.worker.url, delta.usage.cached_tokens)
        elif delta.prompt is not None and delta.index % self._request.params.n == 0:
            self._metrics.record_cached(service.worker.url, delta.prompt.num_cached_tokens)

        is_foreign = service.remote.kind != "stoker"
        if (part := self._delivered.get(delta.index)) is None:
            part = self._delivered[delta.index] = _Delivered(is_unparsed=is_foreign)
        part.token_ids += delta.token_ids
        part.num_characters += len(delta.text)
        part.is_finished = delta.finish_reason is not None
        # Where another server's parser stands cannot be told from the tokens.
        is_parsed_elsewhere = is_foreign and (delta.reasoning or self._request.tool_use)
        if is_parsed_elsewhere or not (delta.token_ids or part.is_finished):
            self._is_continuable = False

    async def _fail(self, error: WorkerError) -> None:
        assert self._placement is not None
        service = self._placement.service
        worker = service.worker
        await self.close()
        self._failures[worker] += 1
        self._last_failure = f"worker {worker.url} failed: {error}"
        self._metrics.record_failure(worker.url)
        if not isinstance(error, WorkerUnreachableError):
            self._num_attempts += 1
        elif service in worker.services:  # else this is old news, and would undo a readmission
            worker.eject(str(error))
        worker.check_soon()


def _close(ticket: Ticket) -> None:
    ticket.close(time.monotonic())
