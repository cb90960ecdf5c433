"""Samples the next tokens of a step's sequences, and checks their drafts."""

import secrets
import struct
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from stoker.backends.logits import Logits, LogprobsQuery, RowLogprobs
from stoker.backends.sampling import NO_TOKEN, SamplingInput
from stoker.engine.logits_processors import logits_processors
from stoker.engine.sequence import Sequence
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError
from stoker.protocol.outputs import FinishReason

_LOWEST_TEMPERATURE = 1e-5  # below it, sampling is greedy
_LARGEST_TOP_K = 2**30


@dataclass(slots=True)
class EngineOutput:
    """What a step gave one sequence. A finished or failed sequence has left the engine."""

    sequence: Sequence
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[RowLogprobs] = field(default_factory=list)  # for each token, if asked for
    finish_reason: FinishReason | None = None
    failed: bool = False  # its logits held no token to sample
    error: StokerError | None = None  # why it failed, if for another reason
    hidden_states: Floats | None = None  # [tokens, hidden], of a pooling sequence


class NextToken(NamedTuple):
    """A sequence that is due a token, from `row` of the logits. Its draft's rows follow."""

    sequence: Sequence
    row: int
    draft: list[int]


def sample(logits: Logits, due: list[NextToken]) -> list[EngineOutput]:
    """Appends to each sequence its next token, and one more for each that was drafted right."""
    inputs, processors = [], []
    for sequence, row, draft in due:
        masks = sequence.grammar.masks(draft) if sequence.grammar else [None] * (len(draft) + 1)
        for count, mask in enumerate(masks):
            inputs.append(sampling_input(sequence, row + count, count))
            if found := logits_processors(sequence, row + count, draft[:count], mask):
                processors.append(found)
    tokens = logits.sample(inputs, processors)
    outputs, end = [], 0
    wanted: list[tuple[EngineOutput, LogprobsQuery]] = []
    for sequence, row, draft in due:
        start, end = end, end + 1 + len(draft)
        outputs.append(output := _accept(sequence, tokens[start:end], draft))
        if (num_top := sequence.params.logprobs) is not None:
            for at, token in enumerate(output.token_ids, row):
                wanted.append((output, LogprobsQuery(at, token, num_top)))
    if wanted:
        answers = logits.logprobs([query for _, query in wanted])
        for (output, _), logprobs in zip(wanted, answers, strict=True):
            output.logprobs.append(logprobs)
    return outputs


def prompt_logprobs(sequence: Sequence, logits: Logits, rows: range) -> list[RowLogprobs]:
    """The next of those that a prompt lacks. A row gives the logprob of the token after it."""
    first = len(sequence.prompt_logprobs or ()) + 1
    following = sequence.prompt.token_ids[first : first + len(rows)]
    num_top = sequence.params.prompt_logprobs or 0
    queries = [LogprobsQuery(*pair, num_top) for pair in zip(rows, following, strict=False)]
    return logits.logprobs(queries) if queries else []


def sampling_seed(seed: int | None, choice: int) -> int:
    return secrets.randbits(64) if seed is None else sampling_key(seed % 2**64, choice)


def sampling_input(sequence: Sequence, row: int, num_drafted: int = 0) -> SamplingInput:
    """For the token that follows the sequence and so many drafted tokens."""
    params = sequence.params
    temperature = 1.0 if params.temperature is None else params.temperature
    is_greedy = temperature < _LOWEST_TEMPERATURE or params.top_k == 1
    return SamplingInput(
        row,
        0.0 if is_greedy else temperature,
        min(max(params.top_k or 0, 0), _LARGEST_TOP_K),
        1.0 if params.top_p is None else params.top_p,
        params.min_p or 0.0,
        sampling_key(sequence.sampling_seed, len(sequence.token_ids) + num_drafted),
    )


def _accept(sequence: Sequence, tokens: list[int], draft: list[int]) -> EngineOutput:
    """Each of the tokens was sampled supposing that the draft was right up to it."""
    output = EngineOutput(sequence)
    for count, token in enumerate(tokens):
        output.failed = token == NO_TOKEN
        if output.failed:
            break
        if sequence.max_tokens:
            sequence.token_ids.append(token)
            output.token_ids.append(token)
        if output.token_ids and (
            token in sequence.stop_token_ids
            or (sequence.grammar and sequence.grammar.advance(token))
        ):
            output.finish_reason = "stop"
        elif sequence.num_generated >= sequence.max_tokens:
            output.finish_reason = "length"
        if output.finish_reason or count == len(draft) or token != draft[count]:
            break
    return output


def sampling_key(seed: int, counter: int) -> int:
    """A token is keyed by its position, so drafts, preemption and batching cannot shift it."""
    return int.from_bytes(blake2b(struct.pack("<QQ", seed, counter), digest_size=8).digest())
