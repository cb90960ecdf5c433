"""The interface between frontends and whatever loads models on demand: a worker, or a fleet."""

from collections.abc import AsyncGenerator
from typing import Protocol

import msgspec

from stoker.protocol.stored import PullProgress, StoredModel

PULL_IS_OFF = (
    "clients may not download models here; run `stoker pull` on the server's machine, or start "
    "`stoker serve` with no model and with --allow-pull"
)


class ModelDescription(msgspec.Struct, frozen=True):
    """What can be told of a model without loading its weights."""

    stored: StoredModel
    template: str = ""  # the chat template's Jinja source; empty if it has none
    # In Ollama's words: completion, embedding, tools, thinking, vision and insert.
    capabilities: tuple[str, ...] = ()


class LoadedModel(msgspec.Struct, frozen=True):
    stored: StoredModel
    memory_bytes: int = 0  # its weights, and its KV cache once that is full; 0 if unknown
    accelerator_bytes: int = 0  # the part of that which is not in the host's memory
    context_length: int | None = None
    # Unix time. None: it stays until its room is needed, or for good if it was named at the start.
    expires_at: float | None = None


class ModelHost(Protocol):
    """Models go by the names that requests use. An unknown one raises UnknownModelError.

    `keep_alive` is how many seconds a model stays loaded after its last request. 0 unloads it as
    soon as it is idle, a negative number sets no limit, and None leaves it as it is, which after a
    load is the server's default. Models that were named at the start stay loaded regardless.
    """

    async def refresh(self) -> None:
        """Brings `Generator.models` up to date with the disk."""

    async def stored(self) -> list[StoredModel]:
        """Every model that can be served, loaded or not."""

    async def describe(self, name: str) -> ModelDescription:
        """Loads no weights."""

    async def loaded(self) -> list[LoadedModel]: ...

    async def load(self, name: str, keep_alive: float | None = None) -> float:
        """Returns the seconds that it waited for the load. With 0, it only unloads."""

    def pull(self, name: str) -> AsyncGenerator[PullProgress, None]:
        """Downloads a model. Its first step raises ForbiddenError unless the operator allows it."""
