"""The interface between frontends and whatever generates text."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from stoker.core.outputs import Delta
from stoker.core.request import GenerationRequest, Prompt


@dataclass(frozen=True)
class ModelCard:
    name: str
    source: str  # the hub name or folder
    max_model_len: int
    created: int  # Unix time


class Generator(Protocol):
    """Every method raises UnavailableError unless the generator is ready."""

    def check_health(self) -> None: ...

    def models(self) -> list[ModelCard]: ...

    def model(self, name: str | None) -> ModelCard:
        """The named model, or the default one. Raises UnknownModelError."""

    async def tokenize(self, model: str | None, prompt: Prompt) -> list[int]: ...

    async def detokenize(self, model: str | None, token_ids: Sequence[int]) -> str: ...

    def generate(
        self, request: GenerationRequest
    ) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        """Entering raises RequestError for a bad request; leaving cancels what is unfinished."""
