"""Speculative decoding: the interface of whatever drafts tokens, and when a draft pays.

A draft only adds rows to a step. Tokens are sampled exactly as without it, and a row counts only
if the tokens before it were drafted right, so the output never changes.
"""

from typing import Protocol

from stoker.engine.sequence import Sequence

_LEARNING_RATE = 0.15
_COMPUTE_BOUND_TOKENS = 16  # a step with this many shows what a token costs
_CAUTION = 1.3  # a drafted token costs more than a prompt's: it needs logits and sampling


class Proposer(Protocol):
    """Called on the model thread. The engine cuts drafts to the grammar and to its budgets."""

    def propose(self, sequences: list[Sequence], min_chance: float) -> list[list[int]]:
        """A draft for each decoding sequence: its next tokens, as far as the chance that all of
        them are accepted is at least `min_chance`. A draft may be empty.
        """

    def release(self, sequence: Sequence) -> None:
        """Drops what it keeps for a sequence that has ended or was preempted, if anything."""


class StepCosts:
    """Learns from the clock how nearly compute-bound decoding is, on this machine and load."""

    def __init__(self) -> None:
        self._per_computed_token: float | None = None  # seconds
        self._per_generated_token: float | None = None

    def record(self, seconds: float, num_computed: int, num_generated: int | None) -> None:
        """`num_generated` is None for a step that held a prompt."""
        if num_computed >= _COMPUTE_BOUND_TOKENS:
            self._per_computed_token = blend(self._per_computed_token, seconds / num_computed)
        if num_generated:
            self._per_generated_token = blend(self._per_generated_token, seconds / num_generated)

    def min_chance(self, num_sequences: int) -> float:
        """A drafted token pays if its chance, times what a token costs now, is above its cost."""
        if self._per_computed_token is None or self._per_generated_token is None:
            return 0.4 * num_sequences
        return _CAUTION * self._per_computed_token / self._per_generated_token


def blend(average: float | None, sample: float) -> float:
    """An exponential moving average, after one more sample."""
    return sample if average is None else average + _LEARNING_RATE * (sample - average)
