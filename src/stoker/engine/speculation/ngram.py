"""The n-gram proposer (prompt lookup): drafts what followed the last few tokens earlier on."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.engine.sequence import Sequence
from stoker.engine.speculation.proposer import Computed, DraftCosts, blend
from stoker.engine.tokens import TokenIds

_TOKEN_BYTES = array("i").itemsize
_SEARCH_WINDOW = 32_768  # tokens; bounds the time and the memory that a lookup takes
_MAX_MISALIGNED = 16  # matches that start inside a token, before the search is given up


class NgramProposer:
    def __init__(self, short_match: int = 2, long_match: int = 5) -> None:
        """The last so many tokens are looked up, and the longer match wins."""
        self._matchers: dict[Sequence, NgramMatcher] = defaultdict(
            lambda: NgramMatcher(short_match, long_match)
        )

    def propose(self, sequences: list[Sequence], costs: DraftCosts) -> list[list[int]]:
        return [self._matchers[each].draft(each.token_ids, costs.min_chances) for each in sequences]

    def observe(self, computed: Iterable[Computed]) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)


@dataclass(slots=True)
class NgramMatcher:
    """One sequence's guesses. They are checked even when not drafted, so backing off is free."""

    short_match: int = 2
    long_match: int = 5
    _text: bytearray = field(default_factory=bytearray)  # the latest tokens
    _num_seen: int = 0
    # By whether the match was long: how often the token after it was right.
    _accuracy: list[float] = field(default_factory=lambda: [0.25, 0.65])
    _guess: list[int] = field(default_factory=list)
    _match_len: int = 0

    def draft(self, token_ids: TokenIds | list[int], min_chances: list[float]) -> list[int]:
        """As far as each token is at least that likely to be accepted."""
        new_tokens = token_ids[max(self._num_seen, len(token_ids) - _SEARCH_WINDOW) :]
        self._num_seen = len(token_ids)
        self._text += array("i", new_tokens).tobytes()
        del self._text[: -_SEARCH_WINDOW * _TOKEN_BYTES]
        self._check_guess(new_tokens)
        self._guess = []
        for length in (self.short_match, self.long_match):
            start = self._after_latest_match(length)
            if start is None:
                break
            # A match that runs into the end is a loop, and is guessed to go round again.
            most = len(min_chances)
            self._guess = (token_ids[start : start + most] * most)[:most]
            self._match_len = length
        chance = 1.0
        for count in range(len(self._guess)):
            chance *= self._accuracy[self._is_long(count)]
            if chance < min_chances[count]:
                return self._guess[:count]
        return self._guess

    def _is_long(self, num_right: int) -> bool:
        return self._match_len + num_right >= self.long_match

    def _check_guess(self, new_tokens: list[int]) -> None:
        for count, (guessed, actual) in enumerate(zip(self._guess, new_tokens, strict=False)):
            is_long = self._is_long(count)
            self._accuracy[is_long] = blend(self._accuracy[is_long], guessed == actual)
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
