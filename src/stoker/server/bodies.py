"""What the JSON bodies of several APIs share."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from stoker.protocol.request import ChatPrompt, GenerationRequest
from stoker.protocol.sampling_params import SamplingParams
from stoker.protocol.structured_outputs import ToolUse
from stoker.server.errors import one_error, validation_problems
from stoker.server.fields import ByType, Fields, Screening, unsupported_fields

Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]

# Bookkeeping that cannot change an answer.
_IGNORED = {
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "prediction",
    "request_id",
    "include_obfuscation",
}
# Features that Stoker lacks, with the value that asks for none of it.
_ACCEPTED_WHEN_OFF: dict[str, object] = {
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "suffix": "",
    "modalities": ["text"],
    "priority": 0,
    "bad_words": [],
    "functions": [],
    "echo": False,
    "return_token_ids": False,
    # SGLang's router adds these to every request.
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "stream_reasoning": True,
}


class Body(BaseModel):
    """The class variables are those of `Fields`, and the model's fields are the known ones.

    class Rerank(Body):
        aliases: ClassVar = {"texts": "documents"}
        ignored: ClassVar = Body.ignored | {"trace"}
        accepted_when_off: ClassVar = {"raw_scores": False}
        advice: ClassVar = {"raw_scores": "send use_activation: false"}
        nested: ClassVar = {"documents": Fields({"text"}, ignored={"id"})}
    """

    model_config = ConfigDict(extra="forbid", strict=True)
    nested: ClassVar[Mapping[str, Fields | ByType]] = {}
    aliases: ClassVar[dict[str, str]] = {}
    ignored: ClassVar[set[str]] = _IGNORED
    accepted_when_off: ClassVar[dict[str, object]] = _ACCEPTED_WHEN_OFF
    advice: ClassVar[dict[str, str]] = {}

    @classmethod
    @cache
    def rules(cls) -> Fields:
        """A field that is itself a Body brings its own."""
        bodies = {
            name: kind.rules()
            for name, info in cls.model_fields.items()
            if isinstance(kind := info.annotation, type) and issubclass(kind, Body)
        }
        nested = {name: each for name, each in cls.nested.items() if name in cls.model_fields}
        return Fields(
            set(cls.model_fields),
            bodies | nested,
            {alias: name for alias, name in cls.aliases.items() if name in cls.model_fields},
            cls.ignored,
            cls.accepted_when_off,
            cls.advice,
        )

    @model_validator(mode="wrap")
    @classmethod
    def _screen(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return validate(data)
        screening = Screening()
        kept = screening.clean(data, cls.rules())
        kept = {name: value for name, value in kept.items() if value is not None}
        takes_anything = cls.model_config.get("extra") == "ignore"
        with unsupported_fields("skip") if takes_anything else nullcontext():
            problems = screening.finish()
        if not problems:
            return validate(kept)
        try:
            validate(kept)
        except ValidationError as error:
            problems += validation_problems(error.errors())
        raise one_error(problems)


class ConversationBody(Body):
    """What the Responses and Messages APIs share, with the same additions."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    priority: int = 0
    chat_template_kwargs: dict[str, Any] = {}

    def _conversation(
        self, prompt: ChatPrompt, use: ToolUse | None, **params: Any
    ) -> GenerationRequest:
        params |= {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        sampling = SamplingParams(**params)
        return GenerationRequest(
            [prompt],
            sampling,
            self.model,
            self.cache_salt,
            stream=self.stream,
            tool_use=use,
            priority=self.priority,
        )
