"""The checkpoint's stop tokens and default sampling."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.sampling_params import SamplingParams, changed_settings
from stoker.utils.files import read_json

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
PRESETS_KEY = "stoker_presets"
_FILE = "generation_config.json"


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int]
    sampling: dict[str, Any]
    max_tokens: int | None
    suppressed_ids: tuple[int, ...] = ()  # such as the marks of images, which Gemma 4 12B lets slip
    # More of SamplingParams, which only a Modelfile of Ollama's has defaults for.
    presets: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoint: Checkpoint, vocab_size: int, tokenizer_eos: int | None) -> Self:
        path, config = checkpoint.folder / _FILE, checkpoint.config
        values = Config(read_json(path, optional=True))
        listed = values.get("eos_token_id", config.language_model().get("eos_token_id", []))
        eos = listed if isinstance(listed, list) else [listed]
        if any(type(token) is not int for token in eos):
            file = "config.json" if values.get("eos_token_id") is None else path
            raise StokerError(f"{file}: eos_token_id must be token ids, not {listed!r}")
        # Fine-tunes often change only the tokenizer's end token.
        if tokenizer_eos is not None:
            eos = [*eos, tokenizer_eos]
        sampling, max_tokens = _sampling(values, path)
        suppressed = values.get("suppress_tokens", [])
        if not isinstance(suppressed, list) or any(type(token) is not int for token in suppressed):
            raise StokerError(f"{path}: suppress_tokens must be token ids, not {suppressed!r}")
        eos, suppressed = ([n for n in ids if 0 <= n < vocab_size] for ids in (eos, suppressed))
        presets = values.section(PRESETS_KEY).values if checkpoint.is_gguf else {}
        return cls(frozenset(eos), sampling, max_tokens, tuple(suppressed), dict(presets))

    def with_choices(self, source: str, overrides: Mapping[str, Any]) -> Self:
        """As --generation-config and --override-generation-config say. Stop tokens stay."""
        sampling, max_tokens = self.sampling, self.max_tokens
        if source == "vllm":
            sampling, max_tokens = {}, None
        elif source != "auto":
            path = Path(source, _FILE)
            sampling, max_tokens = _sampling(Config(read_json(path)), path)
        flag, known = "--override-generation-config", (*_SAMPLING_KEYS, "max_new_tokens")
        if unknown := overrides.keys() - {*known, "do_sample"}:
            raise StokerError(f"{flag} takes {', '.join(known)}; not {', '.join(sorted(unknown))}")
        changed, limit = _sampling(Config(overrides), flag)
        presets = self.presets if source == "auto" else {}
        return replace(
            self, sampling=sampling | changed, max_tokens=limit or max_tokens, presets=presets
        )

    def fill(self, params: SamplingParams, presets: Mapping[str, Any] = {}) -> SamplingParams:
        """`params`, with the checkpoint's value wherever the request gave none.

        `presets` are the request's, which replace the checkpoint's.
        """
        unset = {key: value for key, value in self.sampling.items() if getattr(params, key) is None}
        if presets := {**self.presets, **presets}:
            given = changed_settings(params)
            unset |= {k: v for k, v in presets.items() if k not in given and v is not None}
        if self.suppressed_ids:
            unset["logit_bias"] = {**dict.fromkeys(self.suppressed_ids, -100), **params.logit_bias}
        return replace(params, **unset) if unset else params


def _sampling(values: Config, origin: Path | str) -> tuple[dict[str, Any], int | None]:
    """Also returns the most new tokens."""
    sampling = {key: values.get(key) for key in _SAMPLING_KEYS if values.get(key) is not None}
    do_sample = values.get("do_sample", True)
    if not isinstance(do_sample, bool):
        raise StokerError(f"{origin}: do_sample must be true or false, not {do_sample!r}")
    if not do_sample:
        sampling["temperature"] = 0.0
    max_tokens = values.get("max_new_tokens")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise StokerError(
            f"{origin}: max_new_tokens must be a positive integer, not {max_tokens!r}"
        )
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise StokerError(f"{origin}: {error}") from None
    return sampling, max_tokens
