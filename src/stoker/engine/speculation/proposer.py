"""Speculative decoding: the interface of whatever drafts tokens, and when a draft pays.

A draft only adds rows to a step. Tokens are sampled exactly as without it, and a row counts only
if the tokens before it were drafted right, so the output never changes.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from stoker.engine.sequence import Sequence

_LEARNING_RATE = 0.15
_COMPUTE_BOUND_TOKENS = 16  # a step with this many shows what a token costs
_CAUTION = 1.3  # a drafted token costs more than a prompt's: it needs logits and sampling
# While a step waits for its weights, a few rows' arithmetic costs only a share of its usual time.
_MAX_HIDDEN_ROWS, _HIDDEN_SHARE = 8, 0.3
_HIDING = 0.8  # of a step's time can hide arithmetic


class DraftCosts(NamedTuple):
    """What a step costs now, on this machine and load."""

    # For a draft's first token, its second and so on: checking it pays only if the chance that it
    # and all before it are right is at least this. A draft can be no longer than the list.
    min_chances: list[float]
    token_seconds: float  # that a generated token takes, and so that a right guess saves
    step_seconds: float


class Computed(NamedTuple):
    """Tokens of a sequence that a step has put into the cache for good."""

    sequence: Sequence
    position: int  # of the first
    rows: range  # among the step's tokens


class Proposer(Protocol):
    """Called on the model thread. The engine cuts drafts to the grammar and to its budgets."""

    def propose(self, sequences: list[Sequence], costs: DraftCosts) -> list[list[int]]:
        """A draft for each decoding sequence: its next tokens, as far as they pay. Or none."""

    def observe(self, computed: Iterable[Computed]) -> None:
        """After every step, for a proposer that reads the back end's hidden states."""

    def release(self, sequence: Sequence) -> None:
        """Drops what it keeps for a sequence that has ended or was preempted, if anything."""


class StepCosts:
    """Learns from the clock how nearly compute-bound decoding is."""

    def __init__(self) -> None:
        self._per_computed_token: float | None = None  # seconds
        self._per_generated_token: float | None = None
        self._per_decoding_step: float | None = None

    def record(
        self, seconds: float, num_computed: int, num_generated: int | None, drafting: float = 0
    ) -> None:
        """`num_generated` is None for a step that held a prompt. `drafting` is more seconds."""
        if num_computed >= _COMPUTE_BOUND_TOKENS:
            self._per_computed_token = blend(self._per_computed_token, seconds / num_computed)
        if num_generated:
            each = (seconds + drafting) / num_generated
            self._per_generated_token = blend(self._per_generated_token, each)
            self._per_decoding_step = blend(self._per_decoding_step, seconds)

    def min_chance(self, num_sequences: int, num_drafted: int = 1) -> float:
        """A drafted token pays if its chance, times what a token costs now, is above its cost."""
        row, token = self._per_computed_token, self._per_generated_token
        if row is None or token is None:
            return 0.4 * num_sequences
        num_hidden = min(_HIDING * (self._per_decoding_step or 0) / row, _MAX_HIDDEN_ROWS)
        is_hidden = num_sequences * (1 + num_drafted) <= num_hidden
        return (_HIDDEN_SHARE if is_hidden else _CAUTION) * row / token

    def for_drafts(self, num_sequences: int, max_tokens: int) -> DraftCosts | None:
        """None if not even a certain token would pay."""
        if self.min_chance(num_sequences) >= 1:
            return None
        chances = [self.min_chance(num_sequences, count + 1) for count in range(max_tokens)]
        return DraftCosts(chances, self._per_generated_token or 0, self._per_decoding_step or 0)


def blend(average: float | None, sample: float, rate: float = _LEARNING_RATE) -> float:
    """An exponential moving average, after one more sample."""
    return sample if average is None else average + rate * (sample - average)
