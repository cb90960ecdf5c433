"""Requests and outputs of pooling models, which are embedders and rerankers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError

MAX_INPUTS = 2048  # in one request, as at OpenAI
MAX_INPUT_SIZE = 2**23  # characters or token ids, over all of a request's inputs


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """Embeds each input; or with a query, scores each as an answer to it."""

    inputs: Sequence[str] | Sequence[Sequence[int]]
    query: str | None = None
    instruction: str | None = None  # for a reranker whose prompt has a place for one
    model: str | None = None  # None: the only one for the task
    prompt_name: str | None = None
    dimensions: int | None = None
    truncate_to: int | None = None  # tokens; -1: the model's limit; None: refuse what is too long
    auto_truncate: bool = True  # where the operator allows it, None above counts as -1
    max_tokens_per_doc: int | None = None  # with truncate_to: a document is first cut to this
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    use_activation: bool = True  # the model's last step: normalising, or a score's sigmoid

    def __post_init__(self) -> None:
        if not 0 < len(self.inputs) <= MAX_INPUTS:
            raise RequestError(
                f"{self.param} must have 1 to {MAX_INPUTS} items, not {len(self.inputs)}",
                self.param,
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
        shared = len(self.query or "") + len(self.instruction or "")
        return sum(map(len, self.inputs)) + shared * len(self.inputs)

    @property
    def task(self) -> Literal["embed", "rerank"]:
        return "embed" if self.query is None else "rerank"

    @property
    def param(self) -> str:
        """What the API calls the inputs."""
        return "input" if self.query is None else "documents"


class Pooled(NamedTuple):
    model: str
    values: Floats  # [inputs, dimensions]; from a reranker, [inputs, 1]
    num_tokens: int
    worker: str | None = None  # set by a router


class Pooler(Protocol):
    async def pool(self, request: PoolingRequest) -> Pooled:
        """Raises RequestError for a bad request. Cancelling it drops the unfinished work."""
