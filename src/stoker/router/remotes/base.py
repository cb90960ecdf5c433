"""What the router needs of any kind of worker, and what an old Stoker worker lacks."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from stoker.protocol.generator import Generation
from stoker.protocol.pooling import PoolingRequest
from stoker.protocol.request import GenerationRequest
from stoker.protocol.worker_protocol import WorkerStatus
from stoker.router.placement.kv_events.feed import EventFeed
from stoker.router.tokenization import PromptTokenizer, RendererCache, TokenizedPrompts

FIRST_RELEASE = "0.1.0"

# Fills one rank's feed until it is cancelled, reconnecting as it must.
EventSubscriber = Callable[[EventFeed], Coroutine[Any, Any, None]]


class Remote(Protocol):
    """The client for a worker's language models. A failed call raises WorkerError."""

    @property
    def kind(self) -> str: ...

    async def status(self) -> WorkerStatus:
        """Fetches the worker's models and load, which doubles as its health check."""

    async def event_subscribers(self, status: WorkerStatus) -> Sequence[EventSubscriber]:
        """One for each data-parallel rank; none if the worker has no KV events."""

    async def tokenizer(
        self, status: WorkerStatus, renderers: RendererCache
    ) -> PromptTokenizer: ...

    def unsupported_param(self, request: GenerationRequest) -> str | None:
        """Names a parameter of the request that the worker would ignore or refuse."""

    def can_continue(self, request: GenerationRequest, tokenized: TokenizedPrompts) -> bool:
        """Whether the worker can go on from `request.progress` with no change to the output."""

    def generate(
        self, request: GenerationRequest, tokenized: TokenizedPrompts, headers: Mapping[str, str]
    ) -> AbstractAsyncContextManager[Generation]:
        """Entering raises RequestError for a bad request; leaving cancels what is unfinished."""


def too_new(request: GenerationRequest | PoolingRequest, version: str) -> list[str]:
    """The request's parameters that were added after a Stoker worker's `version`."""
    if version != FIRST_RELEASE:
        return []
    added: dict[str, object]
    if isinstance(request, PoolingRequest):
        added = {
            "max_tokens_per_doc": request.max_tokens_per_doc is not None,
            "instruction": request.instruction,
            "auto_truncate": not request.auto_truncate,
        }
    else:
        added = {
            "suffix": request.is_infill,
            "images": request.has_images,
            "repeat_last_n": request.params.repeat_last_n,
            "bad_words": request.params.bad_words,
            "truncate_prompt_tokens": request.truncation,
            "priority": request.priority,
        }
    return [name for name, is_used in added.items() if is_used]
