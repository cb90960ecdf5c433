"""The interface between frontends and whatever generates text."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from stoker.protocol.outputs import Delta
from stoker.protocol.request import GenerationRequest, Prompt

Task = Literal["generate", "embed", "rerank", "classify", "token_classify"]


@dataclass(frozen=True)
class ModelCard:
    name: str
    source: str  # the hub name or folder
    max_model_len: int | None  # None: a server behind the router does not say
    created: int  # Unix time
    parent: str | None = None  # the base model of a LoRA adapter
    task: Task | None = "generate"  # None: a server behind the router does not say
    weights: str = ""  # a digest, equal for workers that give the same answers; empty if unknown
    adapter_digest: str = ""  # of a Stoker worker's adapter, whose block hashes cover it
    is_loaded: bool = True  # else a request for it loads it first


class Route(NamedTuple):
    worker: str
    matched_tokens: int  # of the prompts, which the router expects that worker to have cached


@dataclass
class Generation:
    deltas: AsyncIterator[Delta]
    route: Route | None = None  # set by a router, and again if it moves the request
    load_seconds: float = 0  # that the request waited for its model to load


class Generator(Protocol):
    """Every method raises UnavailableError unless the generator is ready."""

    def check_health(self) -> None: ...

    def models(self) -> list[ModelCard]: ...

    def model(self, name: str | None) -> ModelCard:
        """The named model, or the default one. Raises UnknownModelError."""

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]: ...

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str: ...

    def generate(self, request: GenerationRequest) -> AbstractAsyncContextManager[Generation]:
        """Entering raises RequestError for a bad request; leaving cancels what is unfinished."""
