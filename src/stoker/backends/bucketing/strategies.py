"""Chooses buckets for a model's limits, by Stoker's default or by Gaudi's settings."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self, get_args

from stoker.backends.bucketing import ranges
from stoker.backends.bucketing.files import MAX_BUCKETS, parse_buckets
from stoker.backends.bucketing.shapes import Bucket, Buckets, Limits
from stoker.config.engine import BucketStrategy
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_text

_RANGE_VARIABLE = re.compile(
    r"VLLM_(PROMPT_(?:BS|QUERY|SEQ|CTX)|DECODE_(?:BS|BLOCK))_BUCKET_"
    r"(MIN|STEP|MAX|LIMIT|PAD_MAX|PAD_PERCENT)"
)
_SWITCHES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_SHORT_QUERY, _SHORT_BATCH = 16, 4  # for drafts, and for turns whose prefix is cached


@dataclass(frozen=True)
class BucketSettings:
    """Read and checked before a model loads. The buckets follow once the cache is sized."""

    strategy: BucketStrategy = "compact"
    listed: tuple[Bucket, ...] = ()  # from a file, in place of the strategy's
    overrides: tuple[tuple[str, str, int], ...] = ()  # (dimension, parameter, value)

    @classmethod
    def read(
        cls, strategy: BucketStrategy | None, file: str | None, environment: Mapping[str, str]
    ) -> Self:
        """Stoker's own options win over Gaudi's variables."""
        variables = {name: text.strip() for name, text in environment.items() if text.strip()}
        overrides = []
        # In reverse, so that PROMPT_QUERY comes after its old name, PROMPT_SEQ.
        for name in sorted(variables, reverse=True):
            if match := _RANGE_VARIABLE.fullmatch(name):
                if not variables[name].isdecimal() or len(variables[name]) > 8:
                    raise StokerError(f"{name} must be a whole number, not {variables[name]!r}")
                overrides.append((match[1].replace("SEQ", "QUERY"), match[2], int(variables[name])))
        if file is None and strategy is None:
            file = variables.get("VLLM_BUCKETING_FROM_FILE")
        listed = () if file is None else parse_buckets(read_text(Path(file).expanduser()), file)
        chosen = strategy or _gaudi_strategy(variables) or ("exp" if overrides else "compact")
        return cls(chosen, tuple(listed), tuple(overrides))

    def buckets(self, limits: Limits) -> Buckets:
        """A file that lists only one kind, prompt or decode, gets the strategy's of the other."""
        prompt = [each for each in self.listed if each.query > 1]
        decode = [each for each in self.listed if each.query == 1]
        if not (prompt and decode):
            made = _compact(limits) if self.strategy == "compact" else self._gaudi(limits)
            prompt, decode = prompt or made[0], decode or made[1]
        return Buckets.covering(prompt, decode, limits)

    def _gaudi(self, limits: Limits) -> tuple[list[Bucket], list[Bucket]]:
        size, budget, seqs = limits.block_size, limits.max_num_batched_tokens, limits.max_num_seqs
        is_exp, length = self.strategy == "exp", limits.max_model_len
        context = max(length - size, 0) // size
        blocks = max(length * seqs // size, size)
        if is_exp:
            context = max(max(length - budget, 0) // size if length >= 8192 else context, 1)
            blocks = min(limits.sequence_blocks * seqs, 3 * limits.num_blocks)
        prompt = (
            self._sizes("PROMPT_BS", 1, 2 if is_exp else 1, 1, 1),
            self._sizes("PROMPT_QUERY", min(size, budget), size, budget, _log(budget)),
            self._sizes("PROMPT_CTX", 0, 1, context, max(_log(context) + 1, 2)),
        )
        decode = (
            self._sizes("DECODE_BS", 1, 2 if is_exp else 32, seqs, _log(seqs) + 1),
            [1],
            self._sizes("DECODE_BLOCK", 1, seqs if is_exp else size, blocks, _log(blocks) + 1),
        )
        if math.prod(map(len, prompt)) + math.prod(map(len, decode)) > MAX_BUCKETS:
            raise StokerError(f"{self.strategy} makes over {MAX_BUCKETS} buckets; raise a STEP")
        prompts, decodes = (list(map(Bucket._make, product(*axes))) for axes in (prompt, decode))
        return [each for each in prompts if each.batch and each.query > 1], decodes

    def _sizes(self, dimension: str, lowest: int, step: int, highest: int, limit: int) -> list[int]:
        given = {key: value for name, key, value in self.overrides if name == dimension}
        if "MAX" in given:
            limit, lowest = _log(given["MAX"]) + 1, min(lowest, given["MAX"])
        lowest, step = given.get("MIN", lowest), given.get("STEP", step)
        highest = given.get("MAX", max(highest, lowest))
        try:
            if self.strategy == "lin":
                return ranges.linear(lowest, step, highest)
            if self.strategy == "exp":
                return ranges.exponential(lowest, step, highest, given.get("LIMIT", limit))
            pad_max = given.get("PAD_MAX", -(-highest // 4))
            return ranges.padding_aware(
                lowest, step, highest, pad_max, given.get("PAD_PERCENT", 25)
            )
        except StokerError as error:
            raise StokerError(f"VLLM_{dimension}_BUCKET_*: {error}") from None


def bucketing_switch(environment: Mapping[str, str]) -> bool | None:
    return _switch(environment, "VLLM_ENABLE_BUCKETING")


def skips_warmup(environment: Mapping[str, str]) -> bool:
    return bool(_switch(environment, "VLLM_SKIP_WARMUP"))


def compact_contexts(most_blocks: int) -> list[int]:
    return ranges.powers(4, 4, most_blocks)


def _compact(limits: Limits) -> tuple[list[Bucket], list[Bucket]]:
    """Few and far apart, since each costs seconds at start."""
    queries = [(1, query) for query in ranges.powers(64, 4, limits.max_query)]
    if limits.max_batch > 1:
        queries.append((min(_SHORT_BATCH, limits.max_batch), _SHORT_QUERY))
    contexts = compact_contexts(limits.max_context)
    prompt = [Bucket(*pair, blocks) for pair in queries for blocks in contexts]
    decode: list[Bucket] = []
    for batch in ranges.powers(1, 4, limits.max_batch):
        most = min(batch * limits.sequence_blocks, limits.max_decode_blocks)
        decode += (Bucket(batch, 1, each) for each in ranges.powers(max(16, 4 * batch), 2, most))
    return prompt, decode


def _gaudi_strategy(variables: Mapping[str, str]) -> BucketStrategy | None:
    if (is_exp := _switch(variables, "VLLM_EXPONENTIAL_BUCKETING")) is not None:
        return "exp" if is_exp else "lin"
    name = variables.get("VLLM_BUCKETING_STRATEGY")
    strategies: tuple[BucketStrategy, ...] = get_args(BucketStrategy)
    if name is not None and name.lower() not in strategies:
        raise StokerError(f"VLLM_BUCKETING_STRATEGY must be exp, lin or pad, not {name!r}")
    return next((each for each in strategies if name and each == name.lower()), None)


def _switch(environment: Mapping[str, str], name: str) -> bool | None:
    text = environment.get(name, "").strip().lower()
    if text and text not in _SWITCHES:
        raise StokerError(f"{name} must be true or false, not {text!r}")
    return _SWITCHES.get(text)


def _log(size: int) -> int:
    return max(size - 1, 0).bit_length()
