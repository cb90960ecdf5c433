"""What drafts tokens, from `--draft-model` or from vLLM's `--speculative-config`."""

import logging
from dataclasses import dataclass
from typing import Any, Literal, Self

from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

MAX_SPECULATIVE_TOKENS = 32

Method = Literal["ngram", "draft_model", "mtp"]

_METHODS: dict[str, Method] = {
    **dict.fromkeys(("ngram", "[ngram]", "ngram_gpu"), "ngram"),
    **dict.fromkeys(("mtp", "qwen3_5_mtp", "qwen3_next_mtp"), "mtp"),
    "draft_model": "draft_model",
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: Method = "ngram"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 12  # the most in a draft
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5
    disable_by_batch_size: int | None = None  # no drafts beside so many sequences or more

    @classmethod
    def of(cls, config: EngineConfig) -> Self | None:
        """None if nothing is to draft."""
        given = {k: v for k, v in (config.speculative_config or {}).items() if v is not None}
        if config.draft_model is not None:
            if not config.speculation:
                raise StokerError("--draft-model and --no-speculation contradict each other")
            asked = given.get("method", "draft_model"), given.get("model", config.draft_model)
            if asked != ("draft_model", config.draft_model):
                raise StokerError("--draft-model and --speculative-config name different drafts")
            given["model"] = config.draft_model
        if not config.speculation:
            return None
        model, name = _text(given, "model"), _text(given, "method")
        if name is None:
            name = "ngram" if model is None else model if model in _METHODS else "draft_model"
        if name not in _METHODS:
            logger.warning(
                "Drafting by n-gram lookup, since the method %r of --speculative-config is not "
                "supported; ngram, draft_model and mtp are",
                name,
            )
            return cls()
        if (method := _METHODS[name]) == "draft_model" and model is None:
            raise StokerError("--speculative-config needs a model for the method draft_model")
        counts = {key: _count(given, key) for key in list(given) if key in _COUNTS}
        shortest, longest = counts.get("prompt_lookup_min"), counts.get("prompt_lookup_max")
        counts["prompt_lookup_min"] = shortest or min(cls.prompt_lookup_min, longest or 2)
        counts["prompt_lookup_max"] = longest or max(cls.prompt_lookup_max, shortest or 0)
        if counts["prompt_lookup_min"] > counts["prompt_lookup_max"]:
            raise StokerError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
        revision = _text(given, "revision")
        if given:
            idle = ", ".join(map(repr, given))
            logger.info("These keys of --speculative-config have no effect here: %s", idle)
        return cls(method=method, model=model, revision=revision, **counts)


# With the most that each can use.
_COUNTS = {
    "num_speculative_tokens": MAX_SPECULATIVE_TOKENS,
    "prompt_lookup_min": 1024,
    "prompt_lookup_max": 1024,
    "disable_by_batch_size": 2**30,
}


def _text(given: dict[str, Any], key: str) -> str | None:
    """Takes the key out."""
    value = given.pop(key, None)
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise StokerError(f"the draft's {key} must be a name, not {value!r}")
    return value


def _count(given: dict[str, Any], key: str) -> int:
    """Takes the key out."""
    if type(value := given.pop(key)) is not int or value < 1:
        raise StokerError(f"--speculative-config: {key} must be a positive integer, not {value!r}")
    if value > _COUNTS[key]:
        logger.warning("--speculative-config: %s is lowered to %d", key, _COUNTS[key])
    return min(value, _COUNTS[key])
