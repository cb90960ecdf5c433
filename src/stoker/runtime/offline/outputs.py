"""Results in the shapes that vLLM's `LLM` returns."""

from collections.abc import Iterator
from dataclasses import dataclass

from stoker.protocol.outputs import Delta, FinishReason, Logprob, PromptReport, TokenLogprobs
from stoker.protocol.request import Prompt, TextPrompt


@dataclass(frozen=True)
class CompletionOutput:
    """One choice. Each entry of `logprobs` maps token ids to logprobs, the chosen token first."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    reasoning: str = ""  # of a chat; it is not part of `text`


@dataclass(frozen=True)
class RequestOutput:
    """The answer to one prompt, or a piece of it. The first of `prompt_logprobs` is None."""

    prompt: str | None  # None unless the prompt was text
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool = True


@dataclass(frozen=True)
class EmbeddingOutput:
    """One vector."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    """The embedding of one prompt."""

    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


def empty_output(prompt: Prompt, report: PromptReport) -> RequestOutput:
    """All but the choices."""
    return RequestOutput(
        prompt=prompt.text if isinstance(prompt, TextPrompt) else None,
        prompt_token_ids=report.token_ids,
        prompt_logprobs=None if report.logprobs is None else [None, *_by_token(report.logprobs)],
        num_cached_tokens=report.num_cached_tokens,
        outputs=[],
    )


def completion_output(delta: Delta, earlier_logprob: float | None = None) -> CompletionOutput:
    """In a stream, `earlier_logprob` is the `cumulative_logprob` of the choice's last piece."""
    logprobs, total = delta.logprobs, None
    if logprobs is not None:
        total = sum((entry.token.logprob for entry in logprobs), earlier_logprob or 0.0)
    return CompletionOutput(
        index=delta.index,
        text=delta.text,
        token_ids=delta.token_ids,
        finish_reason=delta.finish_reason,
        stop_reason=delta.stop_reason,
        logprobs=None if logprobs is None else list(_by_token(logprobs)),
        cumulative_logprob=total,
        reasoning=delta.reasoning,
    )


def _by_token(entries: list[TokenLogprobs]) -> Iterator[dict[int, Logprob]]:
    return ({item.token_id: item for item in (entry.token, *entry.top)} for entry in entries)
