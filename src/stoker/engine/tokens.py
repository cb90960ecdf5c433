"""A sequence's tokens. The choices of a prompt share it, and all that is derived from it."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Self, overload

import numpy as np

from stoker.engine.adapters import Adapter
from stoker.engine.images import PromptImages
from stoker.protocol.arrays import Ints
from stoker.protocol.block_hash import block_extras


class SharedPrompt:
    def __init__(
        self,
        token_ids: Sequence[int],
        cache_salt: str | None = None,
        adapter: Adapter | None = None,
        images: PromptImages | None = None,
    ) -> None:
        """`token_ids` is not copied, and must not change."""
        self.token_ids = token_ids
        self.cache_salt = cache_salt
        self.adapter = adapter
        self.images = images
        self.block_hashes: list[bytes] = []  # of its full blocks, as far as they have been needed

    def block_extra(self, index: int, block_size: int) -> bytes:
        """What that block's hash covers besides its tokens."""
        return block_extras(self.images.keys, block_size).get(index, b"") if self.images else b""

    @cached_property
    def distinct_ids(self) -> Ints:
        """In ascending order, for the repetition penalty."""
        return np.unique(np.array(self.token_ids, np.int32))


class TokenIds:
    """A prompt and an output, read as one list. Only the output grows."""

    __slots__ = ("_prompt", "output")

    def __init__(self, prompt: Sequence[int]) -> None:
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
        """Slices with a step are not supported."""
        split = len(self._prompt)
        if isinstance(at, slice):
            start, stop, _ = at.indices(len(self))
            generated = self.output[max(start - split, 0) : max(stop - split, 0)]
            return [*self._prompt[start:stop], *generated]
        index = range(len(self))[at]
        return self._prompt[index] if index < split else self.output[index - split]

    def __iadd__(self, token_ids: Iterable[int]) -> Self:
        self.output += token_ids
        return self

    def append(self, token_id: int) -> None:
        self.output.append(token_id)


class TokenCounts:
    """How often each token is in an output, kept up to date for the penalties."""

    def __init__(self) -> None:
        self.num_counted = 0
        self.token_ids = array("i")
        self.counts = array("i")  # in the same order
        self.not_in_prompt = array("i")
        self._index: dict[int, int] = {}

    def add(self, token_ids: Iterable[int], in_prompt: Ints) -> None:
        """`in_prompt` is the prompt's distinct tokens, in ascending order."""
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
