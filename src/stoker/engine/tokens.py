"""A sequence's tokens. The choices of a prompt share it, and all that is derived from it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Self, overload

import numpy as np

from stoker.protocol.arrays import Ints


class SharedPrompt:
    def __init__(self, token_ids: list[int], cache_salt: str | None = None) -> None:
        """`token_ids` is not copied, and must not change."""
        self.token_ids = token_ids
        self.cache_salt = cache_salt
        self.block_hashes: list[bytes] = []  # of its full blocks, as far as they have been needed

    @cached_property
    def distinct_ids(self) -> Ints:
        """Ascending."""
        return np.unique(np.array(self.token_ids, np.int32))


class TokenIds:
    """A prompt and an output, read as one list. Only the output grows."""

    __slots__ = ("_prompt", "output")

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        self.output: list[int] = []

    def __len__(self) -> int:
        return len(self._prompt) + len(self.output)

    def __iter__(self) -> Iterator[int]:
        return chain(self._prompt, self.output)

    @overload
    def __getitem__(self, at: int) -> int: ...

    @overload
    def __getitem__(self, at: slice) -> list[int]: ...

    def __getitem__(self, at: int | slice) -> int | list[int]:
        """A slice has no step."""
        split = len(self._prompt)
        if isinstance(at, slice):
            start, stop, _ = at.indices(len(self))
            generated = self.output[max(start - split, 0) : max(stop - split, 0)]
            return self._prompt[start:stop] + generated
        index = range(len(self))[at]
        return self._prompt[index] if index < split else self.output[index - split]

    def __iadd__(self, token_ids: Iterable[int]) -> Self:
        self.output += token_ids
        return self

    def append(self, token_id: int) -> None:
        self.output.append(token_id)
