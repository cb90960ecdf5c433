"""What the JSON bodies of several APIs share.

An unknown parameter is refused, since ignoring it could change the answer unnoticed.
"""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from stoker.core.request import ChatPrompt, GenerationRequest
from stoker.core.sampling import SamplingParams
from stoker.core.structure import ToolUse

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
    model_config = ConfigDict(extra="forbid", strict=True)
    ignored: ClassVar[set[str]] = _IGNORED
    accepted_when_off: ClassVar[dict[str, object]] = _ACCEPTED_WHEN_OFF

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if value is not None
            and (
                key in cls.model_fields
                or (key not in cls.ignored and cls.accepted_when_off.get(key) != value)
            )
        }


class ConversationBody(Body):
    """What the Responses and Messages APIs share, with the same additions."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def _conversation(
        self, prompt: ChatPrompt, use: ToolUse | None, **params: Any
    ) -> GenerationRequest:
        params |= {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        sampling = SamplingParams(**params)
        return GenerationRequest(
            [prompt], sampling, self.model, self.cache_salt, stream=self.stream, tool_use=use
        )
