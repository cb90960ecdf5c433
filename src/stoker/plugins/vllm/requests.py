"""A request's state in the worker, and what vLLM's sampling parameters ask of the logits."""

from random import Random
from typing import Any

import numpy as np

from stoker.backends.base import Chunk
from stoker.backends.logits import Logits, LogitsProcessors, LogprobsQuery, RowLogprobs
from stoker.engine.logits_processors import logits_processors
from stoker.engine.sampler import sampling_seed
from stoker.engine.sequence import Sequence
from stoker.engine.tokens import SharedPrompt, TokenIds
from stoker.protocol.arrays import Ints
from stoker.protocol.errors import RequestError
from stoker.protocol.sampling_params import SamplingParams

# vLLM itself handles the rest of what Stoker knows: choices, lengths and stopping.
_SAME_MEANING = (
    *("temperature", "top_k", "top_p", "min_p", "min_tokens", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def sampling_params(given: Any) -> SamplingParams:
    if _scores_prompt(given) and not given.skip_reading_prefix_cache:
        name = "skip_reading_prefix_cache"
        raise RequestError(f"{name} cannot be false with prompt logprobs", name)
    return SamplingParams(**{name: getattr(given, name) for name in _SAME_MEANING})


class Request:
    """Made anew after a preemption, since vLLM then sends every token again."""

    def __init__(self, data: Any, vocab_size: int, reasoning: Any, random: Random) -> None:
        """`random` gives a seed to a request that brings none."""
        self._given = given = data.sampling_params
        self._vocab_size = vocab_size
        self._reasoning = reasoning
        self.adapter = data.lora_request and data.lora_request.adapter
        self.adapter_slot = 0  # in this step
        seed = random.getrandbits(63) if given.seed is None and given.temperature else given.seed
        self.sequence = sequence = Sequence(
            SharedPrompt(list(data.prefill_token_ids[: data.prompt_len])),
            sampling_params(given),
            given.max_tokens,
            frozenset(given.all_stop_token_ids),
            sampling_seed(seed, 0),
            # A tokenizer can have tokens that the model has no row for.
            bad_words=tuple(w for w in given.bad_words_token_ids or () if w[-1] < vocab_size),
            num_computed=data.num_computed_tokens,
            block_ids=list(data.block_ids[0]),
        )
        sequence.token_ids += data.prefill_token_ids[data.prompt_len :]
        self._allowed = given.allowed_token_ids and _bitmask(given.allowed_token_ids, vocab_size)

        # Each position scores the token after it. The scores go out with the first token.
        is_scored = _scores_prompt(given) and not sequence.num_generated
        self._scored = range(
            given.prompt_logprob_start or 0, data.prompt_len - 1 if is_scored else 0
        )
        self.prompt_logprobs: list[RowLogprobs] | None = None
        if is_scored and given.prompt_logprobs is not None:
            self.prompt_logprobs = []
        self.listed_logprobs: list[list[float]] = []  # for prompt_logprob_token_ids

    def chunk(self, num_tokens: int) -> Chunk:
        sequence = self.sequence
        start, end = sequence.num_computed, sequence.num_computed + num_tokens
        first_wanted = self._scored.start if self._scored else len(sequence.token_ids) - 1
        num_wanted = max(end - max(start, first_wanted), 0)
        tokens, pages = sequence.token_ids[start:end], sequence.block_ids
        state, slot = sequence.state_id, self.adapter_slot
        return Chunk(tokens, start, pages, num_wanted, state_id=state, adapter_slot=slot)

    def advance(self, chunk: Chunk, logits: Logits, first_row: int) -> None:
        """Past a chunk that has been run."""
        self.sequence.num_computed = end = chunk.past_len + len(chunk.token_ids)
        rows = enumerate(range(end - chunk.num_wanted, min(end, self._scored.stop)), first_row)
        if not (scored := list(rows)):
            return
        if self.prompt_logprobs is not None:
            num_top, tokens = self._count(self._given.prompt_logprobs), self.sequence.token_ids
            queries = [LogprobsQuery(row, tokens[at + 1], num_top) for row, at in scored]
            self.prompt_logprobs += logits.logprobs(queries)
        if (listed := self._given.prompt_logprob_token_ids) is not None:
            for row, at in scored:
                ids = listed[at - self._scored.start]  # padded with -1
                found = _logprobs(logits, row, np.maximum(ids, 0).tolist())
                self.listed_logprobs.append(np.where(ids < 0, -np.inf, found).tolist())

    def logits_processors(self, row: int, grammar: Ints | None) -> LogitsProcessors | None:
        allowed = self._allowed if grammar is None else grammar
        if grammar is not None and self._allowed is not None:
            allowed = grammar & self._allowed
        return logits_processors(self.sequence, row, [], allowed)

    def forced_token(self) -> int | None:
        """One that replaces the drawn token: from a replayed trace, or to end the reasoning."""
        sequence, trace = self.sequence, self._given.trace_decode_token_ids
        if trace and sequence.num_generated < len(trace):
            return int(trace[sequence.num_generated])
        if (budget := self._given.thinking_token_budget) is None:
            return None
        tokens, marks = sequence.token_ids, self._reasoning
        for end in range(len(tokens), 0, -1):
            if _ends_with(tokens, marks.natural_reasoning_end_token_ids, end):
                break
            if _ends_with(tokens, marks.reasoning_start_token_ids, end):
                if len(tokens) - end < budget:
                    break
                closing = marks.reasoning_end_token_ids
                said = max(n for n in range(len(closing)) if _ends_with(tokens, closing[:n]))
                return int(closing[said])
        return None

    def score(self, logits: Logits, row: int, token: int) -> RowLogprobs | None:
        """With `logprob_token_ids`, those tokens stand where the likeliest would."""
        if (count := self._given.num_logprobs) is None:
            return None
        ids = self._given.logprob_token_ids
        (score,) = logits.logprobs([LogprobsQuery(row, token, 0 if ids else self._count(count))])
        if ids:
            return score._replace(top=list(zip(ids, _logprobs(logits, row, ids), strict=True)))
        return score

    def _count(self, asked: int) -> int:
        return self._vocab_size if asked == -1 else asked


def _scores_prompt(given: Any) -> bool:
    return given.prompt_logprobs is not None or given.prompt_logprob_token_ids is not None


def _logprobs(logits: Logits, row: int, ids: list[int]) -> list[float]:
    return [score.logprob for score in logits.logprobs([LogprobsQuery(row, id_, 0) for id_ in ids])]


def _ends_with(tokens: TokenIds, ending: list[int], end: int | None = None) -> bool:
    end = len(tokens) if end is None else end
    return tokens[max(end - len(ending), 0) : end] == ending


def _bitmask(tokens: list[int], vocab_size: int) -> Ints:
    bits = np.zeros(-(-vocab_size // 32) * 32, np.uint8)
    # A tokenizer can have tokens that the model has no row for.
    bits[[token for token in tokens if token < vocab_size]] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)
