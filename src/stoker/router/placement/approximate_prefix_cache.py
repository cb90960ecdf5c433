"""The blocks that a worker is assumed to have cached, from the prompts that it was sent.

This covers workers without KV events, and for the others the time until their events arrive.
"""

from bisect import bisect_left
from collections import OrderedDict

from stoker.router.placement.kv_index.keys import PromptKeys

_LIFETIME_SECONDS = 600
_MIN_BLOCK_SIZE = 16  # finer blocks would cost much and tell little
UNKNOWN_CACHE_TOKENS = 2**20  # for a worker that does not report its cache's size


class ApproximatePrefixCache:
    """Evicts as a worker does: least recently used first, and a prompt's end before its start."""

    def __init__(self, block_size: int | None, cache_tokens: int | None) -> None:
        self._block_size = max(block_size or 0, _MIN_BLOCK_SIZE)
        cache_tokens = UNKNOWN_CACHE_TOKENS if cache_tokens is None else cache_tokens
        self._max_blocks = cache_tokens // self._block_size
        self._sent_at: OrderedDict[int, float] = OrderedDict()  # by key, the oldest first

    def __len__(self) -> int:
        return len(self._sent_at)

    def match(self, prompt: PromptKeys, num_indexed: int, now: float) -> int:
        """The length of the cached prefix, given that the KV index has the first `num_indexed`."""
        if not self._sent_at:
            return num_indexed
        keys = prompt.keys(self._block_size)
        sent_at, oldest = self._sent_at, now - _LIFETIME_SECONDS

        def is_missing(key: int) -> bool:
            return sent_at.get(key, oldest) <= oldest

        start = num_indexed // self._block_size
        if start >= len(keys) or is_missing(keys[start]):
            return num_indexed
        return bisect_left(keys, True, start, key=is_missing) * self._block_size

    def add(self, prompt: PromptKeys, num_indexed: int, now: float) -> None:
        sent_at = self._sent_at
        for key in reversed(prompt.keys(self._block_size)[num_indexed // self._block_size :]):
            sent_at[key] = now
            sent_at.move_to_end(key)
        while len(sent_at) > self._max_blocks:
            sent_at.popitem(last=False)

    def retract(self, prompt: PromptKeys, added_at: float, num_kept: int = 0) -> None:
        """Undoes an `add`, but for the first `num_kept` tokens and those added again since."""
        sent_at = self._sent_at
        for key in prompt.keys(self._block_size)[num_kept // self._block_size :]:
            if sent_at.get(key) == added_at:
                del sent_at[key]
