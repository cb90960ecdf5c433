"""What a frontend asks of a Generator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.core.sampling import SamplingParams


@dataclass(frozen=True)
class TextPrompt:
    text: str
    add_special_tokens: bool = True


@dataclass(frozen=True)
class TokenPrompt:
    token_ids: Sequence[int]


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation in OpenAI's message format, with the chat template's options."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False  # templates write the BOS token themselves


Prompt = TextPrompt | TokenPrompt | ChatPrompt


@dataclass(frozen=True)
class GenerationRequest:
    """`params.n` choices for each prompt. Choice `j` of prompt `i` has index `i * n + j`."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    model: str | None = None  # None: the default model
    cache_salt: str | None = None
    echo: bool = False  # start each choice's text with its prompt's
