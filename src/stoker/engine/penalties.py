"""What the penalties need to know of a sequence, kept up to date token by token."""

from array import array
from collections.abc import Iterable

from stoker.protocol.arrays import Ints


class TokenCounts:
    """The distinct tokens of an output."""

    def __init__(self) -> None:
        self.num_counted = 0
        self.token_ids = array("i")
        self.counts = array("i")  # in the same order
        self.not_in_prompt = array("i")
        self._index: dict[int, int] = {}

    def add(self, token_ids: Iterable[int], in_prompt: Ints) -> None:
        """`in_prompt` is ascending."""
        for token in token_ids:
            self.num_counted += 1
            index = self._index.setdefault(token, len(self._index))
            if index == len(self.counts):
                self.token_ids.append(token)
                self.counts.append(0)
                at = in_prompt.searchsorted(in_prompt.dtype.type(token))
                if at == len(in_prompt) or in_prompt[at] != token:
                    self.not_in_prompt.append(token)
            self.counts[index] += 1

    def take_back(self, token_ids: list[int]) -> None:
        """Undoes the latest `add`."""
        for token in reversed(token_ids):
            self.num_counted -= 1
            self.counts[self._index[token]] -= 1
            if not self.counts[-1]:
                del self._index[self.token_ids.pop()], self.counts[-1]
                if self.not_in_prompt and self.not_in_prompt[-1] == token:
                    self.not_in_prompt.pop()
