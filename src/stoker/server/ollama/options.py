"""A request's `options` and `keep_alive`."""

import math
import re
import reprlib
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SkipValidation

from stoker.protocol.client_json import Json
from stoker.protocol.errors import RequestError
from stoker.server.openai import fields
from stoker.server.openai.request import penalty_overrides
from stoker.server.validation import Body

FOREVER_SECONDS = 2**63 / 1e9  # the longest duration that Ollama has, about 292 years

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
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_UNIT_SECONDS |= {"s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(f"([+-]?)(?:({_NUMBER})|(?:{_TERM.pattern})+)")
_MAX_DURATION_LENGTH = 64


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


def keep_alive_seconds(given: object) -> float | None:
    """Reads a number of seconds, or a duration as Go writes one. -1 is for no limit."""
    if given is None or given == "":
        return None
    seconds = _parse_duration(given.strip()) if isinstance(given, str) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise RequestError(
            "keep_alive must be a number of seconds, or a duration such as 10m or 1h30m, not "
            + reprlib.repr(given),
            "keep_alive",
        )
    return float(seconds) if 0 <= seconds < FOREVER_SECONDS else -1


def _parse_duration(text: str) -> float | None:
    if len(text) > _MAX_DURATION_LENGTH or not (found := _DURATION.fullmatch(text)):
        return None
    sign, plain = found.group(1, 2)
    terms = [(plain, "s")] if plain else _TERM.findall(text)
    seconds = math.fsum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)
    return -seconds if sign == "-" else seconds
