"""Prompt lookup: guesses that the text goes on as it did when its last tokens appeared before.

A draft only adds rows to a step. Tokens are sampled exactly as without it, and a row counts only
if the tokens before it were guessed right, so the output never changes.
"""

from array import array
from dataclasses import dataclass, field

from stoker.engine.tokens import TokenIds

MAX_DRAFT = 12

_TOKEN_BYTES = array("i").itemsize
_SHORT_MATCH, _LONG_MATCH = 2, 5  # tokens
_SEARCH_WINDOW = 32_768  # tokens; bounds the time and the memory that a lookup takes
_MAX_MISALIGNED = 16  # matches that start inside a token, before the search is given up
_LEARNING_RATE = 0.15
_COMPUTE_BOUND_TOKENS = 16  # a step with this many shows what a token costs
_CAUTION = 1.3  # a drafted token costs more than a prompt's: it needs logits and a draw


@dataclass(slots=True)
class Lookup:
    """One sequence's guesses. They are scored even when not drafted, so backing off is free."""

    _text: bytearray = field(default_factory=bytearray)  # the latest tokens
    _num_seen: int = 0
    # By the length of the match: how often the token after it was right.
    _accuracy: dict[int, float] = field(
        default_factory=lambda: {_SHORT_MATCH: 0.25, _LONG_MATCH: 0.65}
    )
    _guess: list[int] = field(default_factory=list)
    _match_len: int = 0

    def draft(self, token_ids: TokenIds | list[int], min_chance: float) -> list[int]:
        """The tokens that are at least that likely to be accepted."""
        new_tokens = token_ids[max(self._num_seen, len(token_ids) - _SEARCH_WINDOW) :]
        self._num_seen = len(token_ids)
        self._text += array("i", new_tokens).tobytes()
        del self._text[: -_SEARCH_WINDOW * _TOKEN_BYTES]
        self._score(new_tokens)
        self._guess = []
        for length in (_SHORT_MATCH, _LONG_MATCH):
            start = self._after_latest_match(length)
            if start is None:
                break
            # A match that runs into the end is a loop, and is guessed to go round again.
            self._guess = (token_ids[start : start + MAX_DRAFT] * MAX_DRAFT)[:MAX_DRAFT]
            self._match_len = length
        chance = 1.0
        for count in range(len(self._guess)):
            chance *= self._accuracy[self._kind(count)]
            if chance < min_chance:
                return self._guess[:count]
        return self._guess

    def _kind(self, num_right: int) -> int:
        return _LONG_MATCH if self._match_len + num_right >= _LONG_MATCH else _SHORT_MATCH

    def _score(self, new_tokens: list[int]) -> None:
        for count, (guessed, actual) in enumerate(zip(self._guess, new_tokens, strict=False)):
            kind = self._kind(count)
            self._accuracy[kind] += _LEARNING_RATE * ((guessed == actual) - self._accuracy[kind])
            if guessed != actual:
                return

    def _after_latest_match(self, length: int) -> int | None:
        ending = self._text[-length * _TOKEN_BYTES :]
        end = len(self._text) - _TOKEN_BYTES
        for _ in range(_MAX_MISALIGNED):
            if (found := self._text.rfind(ending, 0, end)) < 0:
                break
            if not found % _TOKEN_BYTES:
                return self._num_seen - (len(self._text) - found) // _TOKEN_BYTES + length
            end = found + len(ending) - 1
        return None


class StepCosts:
    """Learns from the clock how nearly compute-bound decoding is, on this machine and load."""

    def __init__(self) -> None:
        self._per_computed_token: float | None = None  # seconds
        self._per_generated_token: float | None = None

    def record(self, seconds: float, num_computed: int, num_generated: int | None) -> None:
        """`num_generated` is None for a step that held a prompt."""
        if num_computed >= _COMPUTE_BOUND_TOKENS:
            self._per_computed_token = _blend(self._per_computed_token, seconds / num_computed)
        if num_generated:
            self._per_generated_token = _blend(self._per_generated_token, seconds / num_generated)

    def min_chance(self, num_sequences: int) -> float:
        """A drafted token pays if its chance, times what a token costs now, is above its cost."""
        if self._per_computed_token is None or self._per_generated_token is None:
            return 0.4 * num_sequences
        return _CAUTION * self._per_computed_token / self._per_generated_token


def _blend(average: float | None, sample: float) -> float:
    return sample if average is None else average + _LEARNING_RATE * (sample - average)
