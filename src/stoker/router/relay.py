"""Failover for generation: carries one response to its end, over as many workers as that takes."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import msgspec

from stoker.protocol.errors import OverloadedError, RequestError, UnavailableError
from stoker.protocol.generator import Generation, Route
from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest, Progress
from stoker.router.dispatch import Dispatch, Shortlist
from stoker.router.remotes.connection import WorkerError, WorkerFullError
from stoker.router.selection import GenerationPlacement, GenerationSelector

_ROOM_WAIT_SECONDS = 300  # for a request that has lost its worker, while the others are full
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


class Relay:
    def __init__(
        self, request: GenerationRequest, dispatch: Dispatch, selector: GenerationSelector
    ) -> None:
        self._request = self._sent = request  # `_sent` has the progress, in a continuation
        self._dispatch = dispatch
        self._selector = selector
        self._metrics = dispatch.metrics
        self._arrived_at = time.monotonic()
        self._response = AsyncExitStack()  # holds the current worker's response open
        self._upstream: tuple[GenerationPlacement, AsyncIterator[Delta]] | None = None
        self._delivered: dict[int, Progress] = {}  # by choice
        self._is_continuable = True
        self._held: list[Delta] = []  # of a response that is not streamed
        self._has_first_token = False
        self.generation = Generation(self._deltas())

    async def connect(self) -> None:
        """Raises RequestError for a bad request, or else OverloadedError or UnavailableError."""
        await self._dispatch.send(self._request.model or "", self._select, self._open)

    async def aclose(self) -> None:
        await self._response.aclose()

    async def _select(self, shortlist: Shortlist) -> GenerationPlacement | None:
        """Continues the response if a worker can, or starts over if the client has seen none."""
        failure = self._dispatch.last_failure
        if self._delivered and self._is_continuable:
            progress = {
                index: msgspec.structs.replace(part, token_ids=list(part.token_ids))
                for index, part in self._delivered.items()
            }
            self._sent = msgspec.structs.replace(self._request, progress=progress)
            if placement := await self._selector.select(self._sent, shortlist):
                return placement
        if self._delivered and self._request.stream:
            raise self._dispatch.final_error(f"{failure}, and no other can continue the answer")
        if placement := await self._selector.select(self._request, shortlist):
            self._sent = self._request
            self._delivered, self._held, self._is_continuable = {}, [], True
        elif failure:
            raise self._dispatch.final_error(f"no worker could serve the request; {failure}")
        return placement

    async def _open(self, placement: GenerationPlacement) -> None:
        url, served = placement.worker.url, placement.served
        self.generation.route = Route(url, placement.lease.matched)
        tokenized = self._selector.tokenized(self._sent, served)
        response = served.remote.generate(self._sent, tokenized, placement.headers)
        generation = await self._response.enter_async_context(response)
        self._upstream = placement, generation.deltas
        self.generation.load_seconds += generation.load_seconds
        if generation.load_seconds:
            placement.lease.end_prefill(time.monotonic(), is_timed=False)  # a load is no prefill
            placement.worker.check_soon()
        self._metrics.record_placement(url, placement.lease)

    async def _reconnect(self, wait_seconds: float) -> None:
        """Waits up to `wait_seconds` for a worker to have room."""
        deadline, pause = time.monotonic() + wait_seconds, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self.connect()
            except RequestError as error:  # it was good enough for the first worker
                if not (failure := self._dispatch.last_failure):
                    raise
                raise UnavailableError(f"{failure}, and the next said: {error}") from None
            except OverloadedError:
                if time.monotonic() >= deadline:
                    raise
            # A dead worker's requests all wait at once, and must not all retry at once.
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._dispatch.forget_refusals()

    async def _deltas(self) -> AsyncIterator[Delta]:
        num_choices = self._request.num_choices
        while True:
            assert self._upstream is not None
            placement, deltas = self._upstream
            try:
                async for delta in deltas:
                    self._record(placement, delta)
                    if self._request.stream:
                        yield delta
                    else:
                        self._held.append(delta)
                failure = WorkerError("its answer ended early")
            except WorkerError as error:
                failure = error
            await self.aclose()
            if sum(part.is_finished for part in self._delivered.values()) == num_choices:
                break
            self._dispatch.fail(failure)
            if not isinstance(failure, WorkerFullError):  # what was full then may have room now
                self._dispatch.forget_refusals()
            # Some servers say that they are full only inside their 200. The client can still be
            # given a 429 for that, unless it has the head of a stream already.
            must_wait = self._request.stream or self._dispatch.last_failure
            await self._reconnect(_ROOM_WAIT_SECONDS if must_wait else 0)
        self._dispatch.release()
        for delta in self._held:
            yield delta

    def _record(self, placement: GenerationPlacement, delta: Delta) -> None:
        url, now = placement.worker.url, time.monotonic()
        placement.lease.end_prefill(now)
        if not self._has_first_token:
            self._has_first_token = True
            self._metrics.record_first_token(now - self._arrived_at, url)
        # A server that sends no token ids sends about one token in each delta.
        num_tokens = len(delta.token_ids) or bool(delta.text or delta.reasoning)
        self._metrics.record_generated(url, num_tokens)
        if delta.usage is not None:
            self._metrics.record_cached(url, delta.usage.cached_tokens)
        elif delta.prompt is not None and delta.index % self._request.params.n == 0:
            self._metrics.record_cached(url, delta.prompt.num_cached_tokens)

        is_foreign = placement.served.kind != "stoker"
        if (part := self._delivered.get(delta.index)) is None:
            part = self._delivered[delta.index] = Progress(is_unparsed=is_foreign)
            # The worker's word, since it may have replaced the adapter after its last check.
            part.adapter_digest = delta.prompt.adapter_digest if delta.prompt else ""
        part.token_ids += delta.token_ids
        part.num_characters += len(delta.text)
        part.is_finished = delta.finish_reason is not None
        # The state of another server's reasoning or tool parser cannot be told from the tokens.
        is_parsed_elsewhere = is_foreign and (delta.reasoning or self._request.tool_use)
        if is_parsed_elsewhere or not (delta.token_ids or part.is_finished):
            self._is_continuable = False
