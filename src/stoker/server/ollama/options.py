"""A request's `options`."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.server.openai import fields
from stoker.server.openai.request import penalty_overrides
from stoker.server.validation import Body

# These say how Ollama is to load a model, which here is the operator's choice. A prompt is never
# cut to num_ctx, so it cannot make an answer wrong.
_LOAD_OPTIONS = {
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "numa",
    "low_vram",
    "f16_kv",
    "logits_all",
    "vocab_only",
    "use_mmap",
    "use_mlock",
    "embedding_only",
    "draft_num_predict",
}


def _whole(given: object) -> object:
    """Ollama reads every option as a float, so clients send 40.0 for 40."""
    return int(given) if isinstance(given, float) and given.is_integer() else given


Whole = Annotated[int, BeforeValidator(_whole)]


class Options(Body):
    aliases: ClassVar = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
    ignored: ClassVar = fields.IGNORED - {"keep_alive"} | _LOAD_OPTIONS
    accepted_when_off: ClassVar = fields.ACCEPTED_WHEN_OFF | {"penalize_newline": True}
    advice: ClassVar = {
        name: fields.ADVICE[name] for name in ("typical_p", "tfs_z", "mirostat")
    } | dict.fromkeys(("keep_alive", "format", "system", "think"), "give it beside options")

    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Whole = -1
    num_predict: Whole = -1
    stop: SkipValidation[str | list[str]] = Field(default=[])
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repeat_penalty: float | None = None
    repeat_last_n: Whole = -1

    def to_settings(self) -> Json:
        """Arguments for `SamplingParams`."""
        same = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
        settings = {name: getattr(self, name) for name in same} | {
            "stop": self.stop,
            "seed": None if self.seed == -1 else self.seed,
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "repetition_penalty": self.repeat_penalty,
        }
        return settings | penalty_overrides(self.repeat_last_n, settings)
