"""The outputs of text generation: deltas, with their logprobs, tool calls and usage."""

from dataclasses import dataclass, field, replace
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before temperature, bias and penalties."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest
    token_bytes: bytes  # may be only a part of a UTF-8 character

    @property
    def decoded_token(self) -> str:
        return self.token_bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The token at one position, and the likeliest tokens there."""

    token: Logprob
    top: list[Logprob]


@dataclass(frozen=True, slots=True)
class PromptReport:
    """What an answer can tell about its prompt."""

    token_ids: list[int]
    num_cached_tokens: int
    logprobs: list[TokenLogprobs] | None  # from the second token on: the first has no context
    first_token: bytes  # which `logprobs` has no entry for
    adapter_digest: str = ""  # of the LoRA adapter that answers, on a Stoker worker


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(slots=True)
class CallDelta:
    """A piece of a tool call. The first has the id and the name."""

    index: int
    arguments: str  # JSON, once the pieces are joined
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Delta:
    """What one choice gained. Its deltas, joined, are the whole answer."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    prompt: PromptReport | None = None  # on a choice's first delta
    finish_reason: FinishReason | None = None  # on its last
    stop_reason: str | int | None = None  # the requested stop string or token that ended it
    reasoning: str = ""  # comes before the text, as the text comes before the calls
    tool_calls: list[CallDelta] = field(default_factory=list)
    usage: Usage | None = None  # the whole request's, where it cannot be counted from the deltas


def join_deltas(deltas: list[Delta]) -> list[Delta]:
    """One whole delta per choice, in index order."""
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        Delta(
            index=index,
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            logprobs=None
            if parts[0].logprobs is None
            else [entry for part in parts for entry in part.logprobs or ()],
            prompt=parts[0].prompt,
            finish_reason=parts[-1].finish_reason,
            stop_reason=parts[-1].stop_reason,
            reasoning="".join(part.reasoning for part in parts),
            tool_calls=_join_calls([call for part in parts for call in part.tool_calls]),
            usage=parts[-1].usage,
        )
        for index, parts in sorted(by_index.items())
    ]


def _join_calls(pieces: list[CallDelta]) -> list[CallDelta]:
    by_index: dict[int, list[CallDelta]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        replace(parts[0], arguments="".join(part.arguments for part in parts))
        for parts in by_index.values()
    ]
