"""The checkpoint's stop tokens and default sampling."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from stoker.checkpoint.config import Config
from stoker.core.errors import RequestError, StokerError
from stoker.core.files import read_json
from stoker.core.sampling import SamplingParams

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int]
    sampling: dict[str, Any]
    max_tokens: int | None
    suppressed_ids: tuple[int, ...] = ()  # such as the marks of images, which Gemma 4 12B lets slip

    @classmethod
    def read(cls, folder: Path, config: Config, vocab_size: int, tokenizer_eos: int | None) -> Self:
        path = folder / "generation_config.json"
        values = Config(read_json(path, optional=True))
        listed = values.get("eos_token_id", config.language_model().get("eos_token_id", []))
        eos = listed if isinstance(listed, list) else [listed]
        if any(type(token) is not int for token in eos):
            file = "config.json" if values.get("eos_token_id") is None else path
            raise StokerError(f"{file}: eos_token_id must be token ids, not {listed!r}")
        # Fine-tunes often change only the tokenizer's end token.
        if tokenizer_eos is not None:
            eos = [*eos, tokenizer_eos]
        sampling = {key: values.get(key) for key in _SAMPLING_KEYS if values.get(key) is not None}
        do_sample = values.get("do_sample", True)
        if not isinstance(do_sample, bool):
            raise StokerError(f"{path}: do_sample must be true or false, not {do_sample!r}")
        if not do_sample:
            sampling["temperature"] = 0.0
        max_tokens = values.get("max_new_tokens")
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise StokerError(
                f"{path}: max_new_tokens must be a positive integer, not {max_tokens!r}"
            )
        suppressed = values.get("suppress_tokens", [])
        if not isinstance(suppressed, list) or any(type(token) is not int for token in suppressed):
            raise StokerError(f"{path}: suppress_tokens must be token ids, not {suppressed!r}")
        try:
            SamplingParams(**sampling)
        except RequestError as error:
            raise StokerError(f"{path}: {error}") from None
        eos, suppressed = ([n for n in ids if 0 <= n < vocab_size] for ids in (eos, suppressed))
        return cls(frozenset(eos), sampling, max_tokens, tuple(suppressed))

    def fill(self, params: SamplingParams) -> SamplingParams:
        """`params`, with the checkpoint's value wherever the request gave none."""
        unset = {key: value for key, value in self.sampling.items() if getattr(params, key) is None}
        if self.suppressed_ids:
            unset["logit_bias"] = {**dict.fromkeys(self.suppressed_ids, -100), **params.logit_bias}
        return replace(params, **unset) if unset else params
