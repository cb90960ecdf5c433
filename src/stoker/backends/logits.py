"""A step's logits, wherever they are, and what the engine asks of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stoker.backends.sampling import SamplingInput, sample_tokens
from stoker.protocol.arrays import Floats, Ints

_MAX_LOGPROB_VALUES = 2**23


def max_logprob_rows(vocab_size: int) -> int:
    """Of prompts in one step, which bounds the memory that their logprobs take."""
    return max(_MAX_LOGPROB_VALUES // vocab_size, 1)


class LogitsProcessors(NamedTuple):
    """Changes to one row before a token is drawn from it, in this order.

    No token is listed twice within a field.
    """

    row: int
    bias: tuple[Ints, Floats] | None = None  # added to these tokens; -inf rules one out
    repetition: tuple[Ints, float] | None = None  # divides a positive logit, multiplies the others
    penalty: tuple[Ints, Floats] | None = None  # added
    allowed: Ints | None = None  # bit `t % 32` of word `t // 32` is set if token `t` may be drawn


class LogprobsQuery(NamedTuple):
    row: int
    token_id: int
    num_top: int


class RowLogprobs(NamedTuple):
    """Log-probabilities at one position."""

    token_id: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


class Logits(Protocol):
    """`[wanted rows, vocabulary]`, valid until the back end's next step."""

    def sample(
        self, inputs: Sequence[SamplingInput], processors: Sequence[LogitsProcessors] = ()
    ) -> list[int]:
        """At most once. `sampling.sample_tokens` defines which tokens."""

    def logprobs(self, queries: Sequence[LogprobsQuery]) -> list[RowLogprobs]:
        """Under the model itself, before any logits processor."""

    def to_array(self) -> Floats:
        """All of them, in host memory, for a caller that samples by itself."""


SampleTokens = Callable[[Floats, Sequence[SamplingInput]], list[int]]


def fastest_sampler() -> SampleTokens:
    """For contiguous logits: the native sampler if it was built, or else NumPy's."""
    try:
        from stoker.backends.native import _kernels
    except ImportError:
        return sample_tokens
    plan = _kernels.Plan(_kernels.instruction_sets()[0], threads=1)
    return lambda logits, inputs: plan.sample(
        logits, logits.shape[1], logits.shape[1], tuple(inputs)
    )


class HostLogits:
    def __init__(self, values: Floats, sampler: SampleTokens = sample_tokens) -> None:
        self._values = values
        self._sampler = sampler
        self._unprocessed: dict[int, Floats] = {}  # by row

    def sample(
        self, inputs: Sequence[SamplingInput], processors: Sequence[LogitsProcessors] = ()
    ) -> list[int]:
        for each in processors:
            self._unprocessed[each.row] = self._values[each.row].copy()
            apply_processors(self._values[each.row], each)
        return self._sampler(self._values, inputs) if inputs else []

    def logprobs(self, queries: Sequence[LogprobsQuery]) -> list[RowLogprobs]:
        return [
            _row_logprobs(self._unprocessed.get(row, self._values[row]), token_id, num_top)
            for row, token_id, num_top in queries
        ]

    def to_array(self) -> Floats:
        return self._values


def apply_processors(row: Floats, given: LogitsProcessors) -> None:
    if given.bias is not None:
        row[given.bias[0]] += given.bias[1]
    if given.repetition is not None:
        seen, penalty = given.repetition[0], np.float32(given.repetition[1])
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if given.penalty is not None:
        row[given.penalty[0]] += given.penalty[1]
    if given.allowed is not None:
        bits = np.unpackbits(given.allowed.view(np.uint8), count=len(row), bitorder="little")
        np.putmask(row, bits == 0, -np.inf)


def _row_logprobs(logits: Floats, token_id: int, num_top: int) -> RowLogprobs:
    highest = logits.max()
    log_total = float(highest) + float(np.log(np.exp(logits - highest).sum()))
    top = []
    if num_top := min(num_top, len(logits)):
        tokens = np.flatnonzero(logits >= np.partition(logits, -num_top)[-num_top])
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:num_top]]
        top = [(int(token), float(logits[token]) - log_total) for token in tokens]
    rank = int(np.count_nonzero(logits > logits[token_id])) + 1
    return RowLogprobs(token_id, float(logits[token_id]) - log_total, rank, top)
