"""Requests and outputs of pooling models, which are embedders, rerankers and classifiers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import msgspec

from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError
from stoker.protocol.request import check_keep_alive

MAX_INPUTS = 2048  # in one request, as at OpenAI
MAX_INPUT_SIZE = 2**23  # characters or token ids, over all of a request's inputs

PoolingTask = Literal["embed", "rerank", "score", "classify", "token_classify"]
AggregationStrategy = Literal["none", "simple", "first", "average", "max"]


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """Embeds or classifies each input; or with a query, scores each as an answer to it."""

    inputs: Sequence[str] | Sequence[Sequence[int]]
    task: PoolingTask = "embed"  # with a query, "rerank" unless it is "score"
    query: str | list[str] | None = None  # a list has one for each input
    instruction: str | None = None  # for a reranker whose prompt has a place for one
    model: str | None = None  # None: the only one for the task
    prompt_name: str | None = None
    dimensions: int | None = None
    truncate_to: int | None = None  # tokens; -1: the model's limit; None: refuse what is too long
    auto_truncate: bool = True  # where the operator allows it, None above counts as -1
    max_tokens_per_doc: int | None = None  # with truncate_to: a document is first cut to this
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    use_activation: bool = True  # the model's last step: normalising, a sigmoid or a softmax
    aggregation_strategy: AggregationStrategy = "none"  # how labelled tokens make entities
    ignore_labels: tuple[str, ...] = ("O",)  # these make no entity
    inputs_name: str | None = None  # what errors call the inputs, if not as the task's API does
    keep_alive: float | None = None  # seconds, as ModelHost takes them

    def __post_init__(self) -> None:
        check_keep_alive(self.keep_alive)
        if self.query is not None and self.task == "embed":
            object.__setattr__(self, "task", "rerank")
        if not 0 < len(self.inputs) <= MAX_INPUTS:
            raise RequestError(
                f"{self.param} must have 1 to {MAX_INPUTS} items, not {len(self.inputs)}",
                self.param,
            )
        if isinstance(self.query, list) and len(self.query) != len(self.inputs):
            raise RequestError(
                f"give one query, or one for each of the {len(self.inputs)} documents, not "
                f"{len(self.query)}",
                "queries",
            )
        if (size := self.size) > MAX_INPUT_SIZE:
            counted = ", with the query counted for each" if self.query else ""
            raise RequestError(
                f"{self.param} has {size} characters or tokens in all{counted}; "
                f"the limit is {MAX_INPUT_SIZE}",
                self.param,
            )
        if self.truncate_to is not None and self.truncate_to != -1 and self.truncate_to < 1:
            raise RequestError(
                "truncate_prompt_tokens must be positive, or -1 for the model's limit",
                "truncate_prompt_tokens",
            )

    @property
    def size(self) -> int:
        """Characters or token ids in all, with the query and instruction once for each input."""
        instructions = len(self.instruction or "") * len(self.inputs)
        return sum(map(len, self.inputs)) + sum(map(len, self.queries)) + instructions

    @property
    def queries(self) -> list[str]:
        """The query of each input; empty if there is none."""
        if isinstance(self.query, str):
            return [self.query] * len(self.inputs)
        return self.query or []

    @property
    def param(self) -> str:
        """What the API calls the inputs."""
        return self.inputs_name or ("input" if self.query is None else "documents")


class LabelledToken(msgspec.Struct, gc=False):
    label: str
    score: float
    start: int | None  # in code points of the text; None for a token that is not from it
    end: int | None


class Entity(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """As in transformers: a token has an `entity` and an `index`, a group an `entity_group`."""

    entity: str | None = None
    entity_group: str | None = None
    score: float
    index: int | None = None
    word: str
    start: int
    end: int


class TokenLabels(msgspec.Struct):
    """What a token classifier makes of one input."""

    tokens: list[LabelledToken]
    entities: list[Entity] | None  # None for token ids, which have no text


class Pooled(NamedTuple):
    model: str
    # [inputs, dimensions or labels]; scores are [inputs, 1], and token labels [tokens, labels]
    values: Floats
    num_tokens: int
    worker: str | None = None  # set by a router
    labels: Sequence[str | None] = ()  # when classifying, each input's likeliest
    token_labels: Sequence[TokenLabels] = ()  # when classifying tokens, each input's
    load_seconds: float = 0  # that the request waited for its model to load


class Pooler(Protocol):
    async def pool(self, request: PoolingRequest) -> Pooled:
        """Raises RequestError for a bad request. Cancelling it drops the unfinished work."""
