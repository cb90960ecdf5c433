"""A sequence's logits processors: `logit_bias`, `min_tokens`, `bad_words` and the penalties.

They are described here as arrays, and applied by the back end where the logits lie.
"""

import numpy as np

from stoker.backends.logits import LogitsProcessors
from stoker.engine.sequence import Sequence
from stoker.engine.tokens import TokenCounts
from stoker.protocol.arrays import Floats, Ints

# As `LogitsProcessors.repetition` and `LogitsProcessors.penalty`.
_Penalties = tuple[tuple[Ints, float] | None, tuple[Ints, Floats] | None]


def logits_processors(
    sequence: Sequence, row: int, drafted: list[int], allowed: Ints | None = None
) -> LogitsProcessors | None:
    """As if the drafted tokens had been generated. `allowed` is a grammar's bitmask."""
    bias = _bias(sequence, drafted)
    repetition, penalty = _penalties(sequence, drafted)
    if bias or repetition or penalty or allowed is not None:
        return LogitsProcessors(row, bias, repetition, penalty, allowed)
    return None


def _bias(sequence: Sequence, drafted: list[int]) -> tuple[Ints, Floats] | None:
    params, known = sequence.params, sequence.group.biases
    is_too_soon = sequence.num_generated + len(drafted) < params.min_tokens
    if is_too_soon not in known:
        stops = sequence.stop_token_ids if is_too_soon else ()
        given = {**params.logit_bias, **dict.fromkeys(stops, -np.inf)}
        known[is_too_soon] = np.fromiter(given, np.int32), np.fromiter(given.values(), np.float32)
    tokens, amounts = known[is_too_soon]
    if sequence.bad_words and (found := _completing_bad_words(sequence, drafted)):
        banned = np.fromiter({*found}, np.int32)
        kept = ~np.isin(tokens, banned)
        tokens = np.concatenate([tokens[kept], banned])
        amounts = np.concatenate([amounts[kept], np.full(len(banned), -np.inf, np.float32)])
    return (tokens, amounts) if len(tokens) else None


def _penalties(sequence: Sequence, drafted: list[int]) -> _Penalties:
    params = sequence.params
    factor = params.repetition_penalty or 1
    is_counted = params.frequency_penalty or params.presence_penalty
    if factor == 1 and not is_counted:
        return None, None
    if window := params.repeat_last_n:
        return _windowed_penalties(sequence, drafted, window)
    in_prompt = sequence.prompt.distinct_ids if factor != 1 else np.empty(0, np.int32)
    seen = sequence.counts = sequence.counts or TokenCounts()
    seen.add(sequence.token_ids.output[seen.num_counted :] + drafted, in_prompt)
    repetition = penalty = None
    if factor != 1:
        repetition = np.concatenate([in_prompt, np.array(seen.not_in_prompt, np.int32)]), factor
    if is_counted and seen.num_counted:
        amounts = params.frequency_penalty * np.array(seen.counts) + params.presence_penalty
        penalty = np.array(seen.token_ids, np.int32), -amounts.astype(np.float32)
    seen.take_back(drafted)
    return repetition, penalty


def _windowed_penalties(sequence: Sequence, drafted: list[int], window: int) -> _Penalties:
    params = sequence.params
    recent = np.array((sequence.token_ids[-window:] + drafted)[-window:], np.int32)
    generated = recent[max(len(recent) - sequence.num_generated - len(drafted), 0) :]
    repetition = penalty = None
    if (factor := params.repetition_penalty or 1) != 1:
        repetition = np.unique(recent), factor
    if len(generated) and (params.frequency_penalty or params.presence_penalty):
        tokens, counts = np.unique(generated, return_counts=True)
        amounts = params.frequency_penalty * counts + params.presence_penalty
        penalty = tokens, -amounts.astype(np.float32)
    return repetition, penalty


def _completing_bad_words(sequence: Sequence, drafted: list[int]) -> list[int]:
    """The tokens that would complete a bad word whose beginning was generated, not prompted."""
    tail = sequence.token_ids.output[-max(map(len, sequence.bad_words)) :] + drafted
    return [
        word[-1]
        for word in sequence.bad_words
        if len(word) == 1 or (tail and tail[-1] == word[-2] and tail[1 - len(word) :] == word[:-1])
    ]
