"""How to choose tokens, and when to stop."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from stoker.protocol.errors import RequestError
from stoker.protocol.structured_outputs import checked_structure

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 128
MAX_PENALTY_WINDOW = 4096  # tokens, which each step goes through
MAX_LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids

# name: (type, lowest, highest), both ends included
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_CHOICES),
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "repeat_last_n": (Integral, 1, MAX_PENALTY_WINDOW),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
_NEVER_NONE = {"n", "min_tokens", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Sampling settings, under vLLM's names.

    `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty` and `max_tokens` take the
    checkpoint's defaults (`generation_config.json`) when they are None.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None  # llama.cpp's: the penalties count only so many last tokens
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # One of: json (a schema), json_object (true), regex, choice (strings), grammar (Lark or GBNF).
    structured_outputs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name in _NEVER_NONE:
                object.__setattr__(self, name, _number(name, value, *bounds))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})",
                "min_tokens",
            )
        # Copies, so that the caller's later edits cannot reach a running request.
        stop = (self.stop,) if isinstance(self.stop, str) else _items("stop", self.stop)
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", _items("stop_token_ids", self.stop_token_ids))
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))

        if self.structured_outputs is not None:
            object.__setattr__(
                self, "structured_outputs", checked_structure(self.structured_outputs)
            )
            if self.min_tokens:
                raise RequestError("min_tokens cannot be kept in a structured answer", "min_tokens")

        _check_count("stop", len(stop), MAX_STOP_STRINGS)
        for text in stop:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_STRING_LENGTH:
                raise RequestError(
                    f"each stop string must have 1 to {MAX_STOP_STRING_LENGTH} characters", "stop"
                )
        _check_count("stop_token_ids", len(self.stop_token_ids), MAX_LISTED_TOKENS)
        _check_count("logit_bias", len(self.logit_bias), MAX_LISTED_TOKENS)
        for bias in self.logit_bias.values():
            _number("logit_bias", bias, Real, -100, 100)
        object.__setattr__(self, "bad_words", _bad_words(self.bad_words))
        if self.bad_words and self.structured_outputs is not None:  # they could leave no token
            raise RequestError("bad_words cannot be kept out of a structured answer", "bad_words")


def _bad_words(given: object) -> tuple[str, ...]:
    words = (given,) if isinstance(given, str) else _items("bad_words", given)
    _check_count("bad_words", len(words), MAX_BAD_WORDS)
    for word in words:
        if not (isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_LENGTH):
            raise RequestError(
                f"each of bad_words must have 1 to {MAX_BAD_WORD_LENGTH} characters, "
                "not only whitespace",
                "bad_words",
            )
    return words


def _number(name: str, value: Any, kind: type, lowest: float, highest: float) -> float:
    """Checks a number and makes it a built-in one: NumPy's integers overflow as seeds."""
    if issubclass(type(value), kind) and type(value) is not bool and lowest <= value <= highest:
        return int(value) if kind is Integral else float(value)
    noun = "an integer" if kind is Integral else "a number"
    bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
    raise RequestError(f"{name} must be {noun} {bounds}, not {reprlib.repr(value)}", name)


def _items(name: str, given: object) -> tuple[Any, ...]:
    if given is None:
        return ()
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise RequestError(f"{name} must be a list, not {reprlib.repr(given)}", name)
    return tuple(given)


def _check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"{name} has {count} entries; the limit is {limit}", name)


_DEFAULTS = vars(SamplingParams())


def changed_settings(params: SamplingParams) -> dict[str, Any]:
    """The parameters that differ from their defaults, by name."""
    return {name: value for name, value in vars(params).items() if value != _DEFAULTS[name]}
