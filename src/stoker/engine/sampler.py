"""Turns a sequence's sampling settings into what is asked of a step's logits."""

import secrets
import struct
from hashlib import blake2b

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.draw import Draw
from stoker.core.logits import Edit
from stoker.engine.sequence import Sequence

_LOWEST_TEMPERATURE = 1e-5  # below it, sampling is greedy
_LARGEST_TOP_K = 2**30


def noise_seed(seed: int | None, choice: int) -> int:
    return secrets.randbits(64) if seed is None else _mix(seed % 2**64, choice)


def prepare_draw(sequence: Sequence, row: int, num_drafted: int = 0) -> Draw:
    """For the token that follows the sequence and so many drafted tokens."""
    params = sequence.params
    temperature = 1.0 if params.temperature is None else params.temperature
    is_greedy = temperature < _LOWEST_TEMPERATURE or params.top_k == 1
    return Draw(
        row,
        0.0 if is_greedy else temperature,
        min(max(params.top_k or 0, 0), _LARGEST_TOP_K),
        1.0 if params.top_p is None else params.top_p,
        params.min_p or 0.0,
        # Keyed by position, so that drafts, preemption and the batch cannot shift the noise.
        _mix(sequence.noise_seed, len(sequence.token_ids) + num_drafted),
    )


def prepare_edit(
    sequence: Sequence, row: int, drafted: list[int], allowed: Ints | None = None
) -> Edit | None:
    """Bias, `min_tokens`, bad words and penalties, as if the drafted tokens had been generated."""
    params = sequence.params
    num_generated = sequence.num_generated + len(drafted)
    bias = repetition = penalty = None
    biases = params.logit_bias
    if num_generated < params.min_tokens:
        biases = {**biases, **dict.fromkeys(sequence.stop_token_ids, -np.inf)}
    if sequence.bad_words:
        biases = {**biases, **dict.fromkeys(_completing_bad_words(sequence, drafted), -np.inf)}
    if biases:
        bias = np.fromiter(biases, np.int32), np.fromiter(biases.values(), np.float32)
    if params.repetition_penalty is not None and params.repetition_penalty != 1:
        seen = np.fromiter({*sequence.token_ids, *drafted}, np.int32)
        repetition = seen, params.repetition_penalty
    if (params.frequency_penalty or params.presence_penalty) and num_generated:
        generated = np.array(sequence.token_ids[sequence.num_prompt_tokens :] + drafted, np.int32)
        seen, counts = np.unique(generated, return_counts=True)
        amounts = params.frequency_penalty * counts + params.presence_penalty
        penalty = seen, -amounts.astype(np.float32)
    if bias or repetition or penalty or allowed is not None:
        return Edit(row, bias, repetition, penalty, allowed)
    return None


def _completing_bad_words(sequence: Sequence, drafted: list[int]) -> list[int]:
    """The tokens that would complete one. Its beginning counts only if that was generated too."""
    start = len(sequence.token_ids) - max(map(len, sequence.bad_words))
    tail = sequence.token_ids[max(start, sequence.num_prompt_tokens) :] + drafted
    return [
        word[-1]
        for word in sequence.bad_words
        if len(word) == 1 or tail[1 - len(word) :] == word[:-1]
    ]


def _mix(seed: int, counter: int) -> int:
    return int.from_bytes(blake2b(struct.pack("<QQ", seed, counter), digest_size=8).digest())
