"""The bodies of /infill and /completion."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.protocol.request import GenerationRequest, InfillPrompt, Prompt, TextPrompt, TokenPrompt
from stoker.server.conversations import objects, string
from stoker.server.openai import fields
from stoker.server.openai.request import NO_PENALTIES, GenerationBody
from stoker.server.validation import Fields, Objects

MAX_RESPONSE_FIELDS = 64

# The samplers that Stoker lacks do nothing, since their settings are refused unless they are off.
Sampler = Literal[
    "penalties",
    "top_k",
    "top_p",
    "min_p",
    "temperature",
    "infill",
    "dry",
    "top_n_sigma",
    "typ_p",
    "xtc",
]
_WHEN_UNLISTED: dict[Sampler, Json] = {
    "penalties": NO_PENALTIES,
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
# llama.cpp's infill sampler keeps only the few tokens that rival the likeliest. This stands in.
_INFILL_MIN_P = 0.5


class LlamaCppBody(GenerationBody):
    aliases: ClassVar = fields.ALIASES | {"return_tokens": "return_token_ids"}

    samplers: Annotated[list[Sampler], Field(fail_fast=True)] | None = None
    n_indent: Annotated[int, Field(ge=0)] = 0
    t_max_predict_ms: float = 0
    response_fields: list[str] = Field(default=[], max_length=MAX_RESPONSE_FIELDS, fail_fast=True)

    def to_request(self) -> GenerationRequest:
        if self.prompt_logprobs is not None:
            raise RequestError("for prompt_logprobs, use /v1/completions", "prompt_logprobs")
        settings: Json = {}
        if self.samplers is not None:
            for name, off in _WHEN_UNLISTED.items():
                settings |= {} if name in self.samplers else off
            if "infill" in self.samplers:
                settings["min_p"] = max(settings.get("min_p", self.min_p) or 0, _INFILL_MIN_P)
        # 0 only fills the cache. Not every worker takes it, and the first token comes for free.
        limit = 1 if self.max_tokens == 0 else self.max_tokens
        return self._request([self._prompt()], max_tokens=limit, **settings)

    def _prompt(self) -> Prompt:
        raise NotImplementedError


class InfillBody(LlamaCppBody):
    nested: ClassVar = fields.NESTED | {
        "input_extra": Fields({"filename", "text"}, ignored={"time"})
    }

    input_prefix: str
    input_suffix: str
    input_extra: Objects = Field(default=[])
    prompt: str = ""  # the cursor's line, up to the cursor

    def _prompt(self) -> Prompt:
        files = [
            (string(each, "filename", at) if each.get("filename") else "", string(each, "text", at))
            for each, at in objects(self.input_extra, "input_extra")
        ]
        return InfillPrompt(self.input_prefix + self.prompt, self.input_suffix, files)


class NativeCompletionBody(LlamaCppBody):
    prompt: SkipValidation[str | list[int]]

    def _prompt(self) -> Prompt:
        if not isinstance(self.prompt, str | list):
            raise RequestError("prompt must be a string or token ids", "prompt")
        return TextPrompt(self.prompt) if isinstance(self.prompt, str) else TokenPrompt(self.prompt)
