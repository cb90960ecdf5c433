"""The bodies of completions, chats and /tokenize, and their translation to `GenerationRequest`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.keep_alive import parse_keep_alive
from stoker.protocol.request import (
    MAX_SEQUENCES,
    PRESETS,
    GenerationRequest,
    InfillPrompt,
    Prompt,
    TextPrompt,
    TokenPrompt,
    Truncation,
)
from stoker.protocol.sampling_params import MAX_LOGPROBS, MAX_PENALTY_WINDOW, SamplingParams
from stoker.protocol.structured_outputs import ToolUse
from stoker.server import conversations
from stoker.server.openai import fields
from stoker.server.openai.template_fields import TemplateFields
from stoker.server.validation import Body, Objects

NO_PENALTIES: Json = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_NO_LIMIT = _RANDOM_SEED = -1
_BANNED = -100  # the bias for llama.cpp's `false`

TokenIds = Annotated[list[int], Field(fail_fast=True)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def _bias_by_token(given: object) -> object:
    """`logit_bias` as a dict. llama.cpp's clients also send a list of pairs."""
    if isinstance(given, list):
        _check_pairs(given)
        given = {str(token): bias for token, bias in given}
    if isinstance(given, dict):
        return {token: _BANNED if bias is False else bias for token, bias in given.items()}
    return given


def _check_pairs(given: list[object]) -> None:
    if not all(
        isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in given
    ):
        raise ValueError("logit_bias must map token ids to numbers, or list such pairs")


def penalty_overrides(repeat_last_n: int, settings: Json) -> Json:
    """The settings that `repeat_last_n` stands for.

    Clients send a window with no penalty too, and that must not rule out a worker that has none.
    """
    if repeat_last_n == 0:
        return NO_PENALTIES
    is_penalised = any(settings[name] not in (None, off) for name, off in NO_PENALTIES.items())
    return {"repeat_last_n": repeat_last_n} if repeat_last_n != -1 and is_penalised else {}


def stated_presets(body: Body, repeat_last_n: int) -> dict[str, int | None]:
    """So that a penalty of 0, or an empty `stop`, overrules the model's own."""
    off = {*PRESETS} & {*body.model_fields_set, *(NO_PENALTIES if repeat_last_n == 0 else ())}
    window = {"repeat_last_n": repeat_last_n} if 0 < repeat_last_n <= MAX_PENALTY_WINDOW else {}
    return dict.fromkeys(off) | window


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Body):
    """The fields that are passed to `SamplingParams` as they are."""

    n: int = 1
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    bad_words: list[str] = Field(default=[], fail_fast=True)
    seed: int | None = None
    stop: SkipValidation[str | list[str]] = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


class GenerationBody(SamplingFields):
    nested: ClassVar = fields.NESTED
    aliases: ClassVar = fields.ALIASES
    ignored: ClassVar = fields.IGNORED
    accepted_when_off: ClassVar = fields.ACCEPTED_WHEN_OFF
    advice: ClassVar = fields.ADVICE

    model: str | None = None
    max_tokens: int | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(_bias_by_token)] = Field(default={})
    prompt_logprobs: LogprobCount | None = None
    cache_salt: str | None = None
    priority: int = 0
    keep_alive: float | str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    no_stop_trim: bool = False  # SGLang's include_stop_str_in_output. Its router always sends it.
    repeat_last_n: int = -1  # llama.cpp's: the tokens that penalties count, or -1 for all
    # Each of these asks for structured outputs.
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: SkipValidation[str | dict[str, Any] | None] = None
    guided_regex: str = ""
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str = ""
    format: SkipValidation[str | dict[str, Any]] = ""  # Ollama's: "json" or a schema

    def _request(
        self, prompts: list[Prompt], echo: bool = False, use: ToolUse | None = None, **params: Any
    ) -> GenerationRequest:
        if not isinstance(self.stop, str | list):
            raise RequestError("stop must be a string or a list of strings", "stop")
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None
        settings = {name: getattr(self, name) for name in SamplingFields.model_fields}
        settings |= params | penalty_overrides(self.repeat_last_n, settings)
        settings["include_stop_str_in_output"] |= self.no_stop_trim
        if self.seed == _RANDOM_SEED:
            settings["seed"] = None
        if settings["max_tokens"] == _NO_LIMIT:
            settings["max_tokens"] = None
        kept = self.truncate_prompt_tokens
        return GenerationRequest(
            prompts,
            SamplingParams(
                **settings, logit_bias=logit_bias, structured_outputs=self._structured_outputs()
            ),
            self.model,
            self.cache_salt,
            echo,
            self.stream,
            self.return_token_ids,
            use,
            truncation=None if kept is None else Truncation(kept, self.truncation_side),
            priority=self.priority,
            keep_alive=parse_keep_alive(self.keep_alive),
            presets=stated_presets(self, self.repeat_last_n),
        )

    def _structured_outputs(self) -> Json | None:
        ollamas = {"json_object": True} if self.format == "json" else {"json": self.format}
        by_field: dict[str, Json | None] = {
            "response_format": conversations.structured_outputs(
                self.response_format, "response_format"
            ),
            "structured_outputs": self.structured_outputs,
            "guided_json": None if self.guided_json is None else {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex} if self.guided_regex else None,
            "guided_choice": None if self.guided_choice is None else {"choice": self.guided_choice},
            "guided_grammar": {"grammar": self.guided_grammar} if self.guided_grammar else None,
            "format": ollamas if self.format != "" else None,
        }
        given = {name: each for name, each in by_field.items() if each is not None}
        first = next(iter(given.values()), None)
        if any(each != first for each in given.values()):
            names = " and ".join(given)
            raise RequestError(f"{names} ask for different structures; give only one", min(given))
        return first


class CompletionBody(GenerationBody):
    aliases: ClassVar = fields.ALIASES | {"max_completion_tokens": "max_tokens"}

    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    suffix: str = ""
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
        if self.suffix and len(items) > 1:  # else a body could stand for 1,024 times its size
            raise RequestError("suffix needs a single prompt", "suffix")
        return [completion_prompt(item, self.suffix, self.add_special_tokens) for item in items]


def completion_prompt(given: str | list[Any], suffix: str, add_special_tokens: bool) -> Prompt:
    if not suffix:
        return (
            TextPrompt(given, add_special_tokens) if isinstance(given, str) else TokenPrompt(given)
        )
    if not isinstance(given, str):
        raise RequestError("suffix needs a prompt that is text, not token ids", "suffix")
    return InfillPrompt(given, suffix, (), add_special_tokens)


class ChatBody(GenerationBody, TemplateFields):
    messages: Objects
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit = getattr(self, name)
        if limit not in (None, _NO_LIMIT) and limit < 1:
            raise RequestError(f"{name} must be at least 1, not {limit}", name)
        tools, choice = self.offered_tools()
        is_parallel = self.parallel_tool_calls and not self.functions
        return self._request(
            [self.chat_prompt(self.messages, self.add_special_tokens)],
            use=conversations.tool_use(choice, bool(tools), is_parallel),
            max_tokens=limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )


class TokenizeBody(TemplateFields):
    aliases: ClassVar = {"add_special": "add_special_tokens"}
    ignored: ClassVar = fields.IGNORED
    accepted_when_off: ClassVar = fields.ACCEPTED_WHEN_OFF | {
        "with_pieces": False,
        "parse_special": True,
    }
    advice: ClassVar = {"chat_template": fields.ADVICE["chat_template"]}

    model: str | None = None
    prompt: str | None = None
    content: str | None = None  # llama.cpp's prompt
    messages: Objects | None = None
    add_special_tokens: bool | None = None  # true for `prompt` alone

    def to_prompt(self) -> Prompt:
        match self.prompt, self.content, self.messages:
            case str(text), None, None:
                return TextPrompt(text, self.add_special_tokens is not False)
            case None, str(text), None:
                return TextPrompt(text, bool(self.add_special_tokens))
            case None, None, list(messages):
                return self.chat_prompt(messages, bool(self.add_special_tokens))
        raise RequestError("give either prompt or messages", "prompt")


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds
