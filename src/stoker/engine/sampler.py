"""Applies a sequence's sampling settings to a row of logits."""

import secrets
import struct
from hashlib import blake2b

import numpy as np

from stoker.core.arrays import Floats
from stoker.core.draw import Draw
from stoker.engine.sequence import Score, Sequence

_LOWEST_TEMPERATURE = 1e-5  # below it, sampling is greedy


def noise_seed(seed: int | None, choice: int) -> int:
    return secrets.randbits(64) if seed is None else _mix(seed % 2**64, choice)


def prepare_draws(logits: Floats, sequence: Sequence, row: int, draft: list[int]) -> list[Draw]:
    """For the sequence's next token at `row`, and for the one after each drafted token."""
    params = sequence.params
    temperature = 1.0 if params.temperature is None else params.temperature
    is_greedy = temperature < _LOWEST_TEMPERATURE or params.top_k == 1
    settings = (
        0.0 if is_greedy else temperature,
        min(max(params.top_k or 0, 0), logits.shape[1]),
        1.0 if params.top_p is None else params.top_p,
        params.min_p or 0.0,
    )
    draws = []
    for count in range(len(draft) + 1):
        _edit_logits(logits, row + count, sequence, draft[:count])
        # Keyed by position, so that drafts, preemption and the batch cannot shift the noise.
        key = _mix(sequence.noise_seed, len(sequence.token_ids) + count)
        draws.append(Draw(row + count, *settings, key))
    return draws


def _edit_logits(logits: Floats, row: int, sequence: Sequence, drafted: list[int]) -> None:
    """Bias, `min_tokens` and penalties, as if the drafted tokens had been generated."""
    params = sequence.params
    num_generated = sequence.num_generated + len(drafted)
    if params.logit_bias:
        logits[row, list(params.logit_bias)] += np.fromiter(params.logit_bias.values(), np.float32)
    if num_generated < params.min_tokens:
        logits[row, list(sequence.stop_token_ids)] = -np.inf
    if params.repetition_penalty not in (None, 1):
        seen = np.array(sequence.token_ids + drafted)
        values, penalty = logits[row, seen], np.float32(params.repetition_penalty)
        logits[row, seen] = np.where(values > 0, values / penalty, values * penalty)
    if (params.frequency_penalty or params.presence_penalty) and num_generated:
        generated = sequence.token_ids[sequence.num_prompt_tokens :] + drafted
        seen, counts = np.unique(generated, return_counts=True)
        logits[row, seen] -= params.frequency_penalty * counts + params.presence_penalty


def score(logits: Floats, token_id: int, num_top: int) -> Score:
    """A token's log-probability and rank in one row, with the `num_top` likeliest tokens."""
    highest = logits.max()
    log_total = float(highest) + float(np.log(np.exp(logits - highest).sum()))
    top = []
    if num_top := min(num_top, len(logits)):
        tokens = np.flatnonzero(logits >= np.partition(logits, -num_top)[-num_top])
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:num_top]]
        top = [(int(token), float(logits[token]) - log_total) for token in tokens]
    rank = int(np.count_nonzero(logits > logits[token_id])) + 1
    return Score(token_id, float(logits[token_id]) - log_total, rank, top)


def _mix(seed: int, counter: int) -> int:
    return int.from_bytes(blake2b(struct.pack("<QQ", seed, counter), digest_size=8).digest())
