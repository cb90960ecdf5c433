"""The interface between a gateway's protocol and whatever chooses its endpoints."""

from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

import msgspec

from stoker.protocol.generator import Route, Task
from stoker.protocol.request import GenerationRequest


class Need(msgspec.Struct, frozen=True):
    """What a request needs of a worker, as far as could be read from it."""

    kind: Task | Literal["tensor", "other"]
    model: str | None = None
    version: str = ""  # of a tensor model
    request: GenerationRequest | None = None
    size: int = 0  # of the inputs to embed or rerank, in characters or tokens


class Pick(Protocol):
    """Counts as a worker's load until it is closed, or its context is left."""

    @property
    def endpoints(self) -> Sequence[str]:
        """As `ip:port`, the best first."""

    @property
    def rank(self) -> int | None:
        """Among the first endpoint's data-parallel ranks, if it has several."""

    async def responded(self, status: int, endpoint: str | None) -> Route | None:
        """`endpoint` is the one that served, if reported. None unless a known worker accepted."""

    def answered(self, is_first_token: bool) -> None:
        """Once: at the first token, or else at the end of the answer."""

    def used(self, cached_tokens: int, output_tokens: int) -> None: ...

    def close(self) -> None:
        """Later calls do nothing."""


class Picker(Protocol):
    def pick(self, need: Need, subset: Collection[str] | None) -> AbstractAsyncContextManager[Pick]:
        """Entering raises StokerError if no endpoint in `subset` can take the request."""
