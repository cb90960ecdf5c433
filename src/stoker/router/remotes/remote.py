"""What the router needs of any kind of worker."""

from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.router.placement.kv_events.feed import Feed
from stoker.router.readers import PromptReader, Reading, Renderers

# Fills one rank's feed until it is cancelled, reconnecting as it must.
Follower = Callable[[Feed], Coroutine[Any, Any, None]]


class Remote(Protocol):
    """Whatever talks to the worker raises WorkerError if that fails."""

    @property
    def kind(self) -> str: ...

    async def status(self) -> WorkerStatus:
        """Doubles as the health check."""

    async def followers(self, status: WorkerStatus) -> Sequence[Follower]:
        """One for each data-parallel rank; none if it has no events."""

    async def reader(self, status: WorkerStatus, renderers: Renderers) -> PromptReader: ...

    def refusal(self, request: GenerationRequest) -> str | None:
        """Names a parameter of the request that it would ignore."""

    def can_continue(self, request: GenerationRequest, reading: Reading) -> bool:
        """Whether it can take up `request.progress` as if nothing had happened."""

    def generate(
        self, request: GenerationRequest, reading: Reading, rank: int | None
    ) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        """Entering raises RequestError for a bad request; leaving cancels what is unfinished."""
