"""Carries one request to its end, over as many workers as that takes."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import msgspec

from stoker.protocol.errors import OverloadedError, RequestError, UnavailableError
from stoker.protocol.generator import Generation, Route
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest, Progress
from stoker.router.attempts import Attempts
from stoker.router.dispatch import Dispatch, Placement
from stoker.router.metrics import RouterMetrics
from stoker.router.placement.balancer import Ticket
from stoker.router.remotes.connection import WorkerError, WorkerFullError

_TRIES_EACH = 4
_ROOM_WAIT_SECONDS = 300  # for a request that has lost its worker, while the others are full
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


@dataclass
class _Delivered:
    token_ids: list[int] = field(default_factory=list)
    num_characters: int = 0
    is_finished: bool = False
    is_unparsed: bool = False


class Relay:
    def __init__(
        self, request: GenerationRequest, dispatch: Dispatch, metrics: RouterMetrics
    ) -> None:
        self._request = request
        self._dispatch = dispatch
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._attempt = AsyncExitStack()
        self._placement: Placement | None = None
        self._upstream: AsyncIterator[Delta] | None = None
        self._attempts = Attempts(metrics, _TRIES_EACH)
        self._delivered: dict[int, _Delivered] = {}
        self._is_continuable = True
        self._held: list[Delta] = []  # of an answer that is not streamed
        self._was_answered = False
        self.generation = Generation(self._deltas())

    async def connect(self) -> None:
        """Raises RequestError for a bad request, or else OverloadedError or UnavailableError."""
        while True:
            request, placement = await self._place()
            self._placement = placement
            service, ticket, reading = placement
            self.generation.route = Route(service.worker.url, ticket.matched)
            self._attempts.begin(service.worker)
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

    async def close(self) -> None:
        await self._attempt.aclose()

    async def _place(self) -> tuple[GenerationRequest, Placement]:
        attempts = self._attempts
        if self._delivered and self._is_continuable:
            progress = {
                index: Progress(
                    list(part.token_ids), part.num_characters, part.is_finished, part.is_unparsed
                )
                for index, part in self._delivered.items()
            }
            continued = msgspec.structs.replace(self._request, progress=progress)
            if placement := await self._dispatch.place(
                continued, attempts.failures, attempts.allows
            ):
                return continued, placement
        if self._delivered and self._request.stream:
            raise attempts.verdict(f"{attempts.last_failure}, and no other can continue the answer")
        if placement := await self._dispatch.place(
            self._request, attempts.failures, attempts.allows
        ):
            self._delivered, self._held, self._is_continuable = {}, [], True
            return self._request, placement
        raise attempts.verdict(
            f"no worker could serve the request; {attempts.last_failure}"
            if attempts.last_failure
            else f"no worker for the model {self._request.model!r} is up"
        )

    async def _reconnect(self, patience: float) -> None:
        """Waits up to so many seconds for a worker to have room."""
        deadline, pause = time.monotonic() + patience, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self.connect()
            except RequestError as error:  # it was good enough for the first worker
                if not (failure := self._attempts.last_failure):
                    raise
                raise UnavailableError(f"{failure}, and the next said: {error}") from None
            except OverloadedError:
                if time.monotonic() >= deadline:
                    raise
            # A dead worker's requests all wait at once, and must not all retry at once.
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._attempts.forget_refusals()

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
            if not isinstance(failure, WorkerFullError):  # what was full then may have room now
                self._attempts.forget_refusals()
            # Some servers say that they are full only inside their 200. The client can still be
            # given a 429 for that, unless it has the head of a stream already.
            is_owed = self._request.stream or self._attempts.failures.total() > 0
            await self._reconnect(_ROOM_WAIT_SECONDS if is_owed else 0)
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
            self._metrics.record_first_token(now - self._arrived_at, service.worker.url)
        # A server that sends no token ids sends about one token in each delta.
        num_tokens = len(delta.token_ids) or bool(delta.text or delta.reasoning)
        self._metrics.record_generated(service.worker.url, num_tokens)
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
        await self.close()
        self._attempts.fail(error)


def _close(ticket: Ticket) -> None:
    ticket.close(time.monotonic())
