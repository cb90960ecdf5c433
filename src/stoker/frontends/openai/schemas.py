"""Request bodies, and their translation into the internal request."""

from typing import Annotated, Any

from pydantic import Field, SkipValidation

from stoker.core.errors import RequestError
from stoker.core.request import (
    MAX_SEQUENCES,
    ChatPrompt,
    GenerationRequest,
    Prompt,
    TextPrompt,
    TokenPrompt,
)
from stoker.core.sampling import MAX_LOGPROBS, SamplingParams
from stoker.core.structure import ToolUse
from stoker.frontends import conversations
from stoker.frontends.bodies import Body, Objects

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default

TokenIds = Annotated[list[int], Field(fail_fast=True)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Body):
    """Passed to SamplingParams as they are."""

    n: int = 1
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: SkipValidation[str | list[str]] = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


class GenerationBody(SamplingFields):
    model: str | None = None
    max_tokens: int | None = None
    logit_bias: dict[str, float] = Field(default={})
    prompt_logprobs: LogprobCount | None = None
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    def _request(
        self, prompts: list[Prompt], echo: bool = False, use: ToolUse | None = None, **params: Any
    ) -> GenerationRequest:
        if not isinstance(self.stop, str | list):
            raise RequestError("stop must be a string or a list of strings", "stop")
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None
        structure = conversations.structure(self.response_format, "response_format")
        if structure is not None and self.structured_outputs is not None:
            raise RequestError(
                "give response_format or structured_outputs, not both", "response_format"
            )
        params["structured_outputs"] = structure or self.structured_outputs
        shared = {name: getattr(self, name) for name in SamplingFields.model_fields}
        sampling = SamplingParams(**(shared | params), logit_bias=logit_bias)
        return GenerationRequest(
            prompts,
            sampling,
            self.model,
            self.cache_salt,
            echo,
            self.stream,
            self.return_token_ids,
            use,
        )


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    echo: bool = False
    logprobs: LogprobCount | None = None
    add_special_tokens: bool = True

    def to_request(self) -> GenerationRequest:
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            prompt_logprobs = max(self.logprobs, prompt_logprobs or 0)
        default_limit = max(_COMPLETION_MAX_TOKENS, self.min_tokens)
        if self.max_tokens == 0 and not self.echo and prompt_logprobs is None:
            raise RequestError("max_tokens must be at least 1, unless echo is set", "max_tokens")
        return self._request(
            self._prompts(),
            self.echo,
            max_tokens=default_limit if self.max_tokens is None else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    def _prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        items = given if is_batch else [given]
        if len(items) > MAX_SEQUENCES or not all(isinstance(item, str | list) for item in items):
            raise RequestError(
                f"prompt must be a string, token ids, or a list of up to {MAX_SEQUENCES} of either",
                "prompt",
            )
        return [
            TextPrompt(item, self.add_special_tokens)
            if isinstance(item, str)
            else TokenPrompt(item)
            for item in items
        ]


class TemplateFields(Body):
    tools: Objects | None = None
    documents: Objects | None = None
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: str | None = None

    def chat_prompt(self, messages: list[dict[str, Any]], add_special_tokens: bool) -> ChatPrompt:
        add_prompt = self.add_generation_prompt
        return ChatPrompt(
            messages,
            tools=self.tools or None,
            documents=self.documents,
            add_generation_prompt=not self.continue_final_message
            if add_prompt is None
            else add_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=conversations.effort_kwargs(self.reasoning_effort)
            | self.chat_template_kwargs,
            add_special_tokens=add_special_tokens,
        )


class ChatBody(TemplateFields, GenerationBody):
    messages: Objects
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit = getattr(self, name)
        if limit is not None and limit < 1:
            raise RequestError(f"{name} must be at least 1, not {limit}", name)
        return self._request(
            [self.chat_prompt(self.messages, self.add_special_tokens)],
            use=conversations.tool_use(
                self.tool_choice, bool(self.tools), self.parallel_tool_calls
            ),
            max_tokens=limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: Objects | None = None
    add_special_tokens: bool | None = None  # true for a prompt, false for messages

    def to_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            return TextPrompt(self.prompt, self.add_special_tokens is not False)
        if self.messages is not None and self.prompt is None:
            return self.chat_prompt(self.messages, bool(self.add_special_tokens))
        raise RequestError("give either prompt or messages", "prompt")


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds
