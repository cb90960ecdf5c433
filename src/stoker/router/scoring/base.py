"""The interface between the scoring frontends and whatever knows the pods' caches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from stoker.protocol.request import Prompt


@dataclass(frozen=True)
class ScoreRequest:
    prompt: Prompt
    model: str | None
    pods: Collection[str] = ()  # none means all
    cache_salt: str | None = None
    chat_template: str | None = None  # Jinja, in place of the model's


class Scores(NamedTuple):
    by_pod: dict[str, float] | None  # None if the prompt is shorter than a block
    rendered: str  # a conversation's text; empty if only a worker can render it


class Scorer(Protocol):
    async def score(self, request: ScoreRequest) -> Scores: ...
