"""The order in which cached blocks that no sequence holds are evicted."""

import heapq
import math
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# Most prompts are never continued, but one that has come back tends to come back again. So its
# blocks may stay idle this many times as long. From 6 to 12, Mooncake's traces hit about alike.
_REUSED_LIFETIME = 8


class _LastUse(NamedTuple):
    seconds: float  # by time.monotonic
    num_allocated: float  # blocks by then: the clock by which blocks age


_NEVER = _LastUse(-math.inf, -math.inf)


class IdleBlocks:
    """The least recently used goes first, but a block that has been reused ages more slowly.

    Of two that are added in turn, the first goes first, unless only it has been reused.
    """

    def __init__(self) -> None:
        self.num_allocated = 0  # by the pool, ever
        # The next to be evicted comes first in each.
        self._new: OrderedDict[int, _LastUse] = OrderedDict()
        self._reused: OrderedDict[int, _LastUse] = OrderedDict()

    def __len__(self) -> int:
        return len(self._new) + len(self._reused)

    def __contains__(self, block: int) -> bool:
        return block in self._new or block in self._reused

    @property
    def next_used_at(self) -> float:
        """When the next to be evicted was last used, by time.monotonic. inf if there is none."""
        return next(iter(self._next_queue().values())).seconds if self else math.inf

    def add(self, block: int, is_reused: bool) -> None:
        queue = self._reused if is_reused else self._new
        queue[block] = _LastUse(time.monotonic(), self.num_allocated)

    def add_first(self, block: int) -> None:
        """It goes before all others. It may be idle already."""
        self._reused.pop(block, None)
        self._new[block] = _NEVER
        self._new.move_to_end(block, last=False)

    def used_at(self, block: int) -> float:
        """By time.monotonic. -inf if it is not idle."""
        return self._new.get(block, self._reused.get(block, _NEVER)).seconds

    def backdate(self, times: Mapping[int, float]) -> None:
        """Moves blocks to where they would be, had they been added at those earlier times."""
        queues = self._new, self._reused
        others = sorted(use for each in queues for block, use in each.items() if block not in times)
        others.append(_LastUse(math.inf, self.num_allocated))
        for queue in queues:
            for block in times.keys() & queue.keys():
                later = others[bisect_left(others, (times[block],))]
                queue[block] = _LastUse(times[block], later.num_allocated)
            for block in sorted(queue, key=lambda block: queue[block].seconds):
                queue.move_to_end(block)

    def discard(self, block: int) -> None:
        if self._new.pop(block, None) is None:
            self._reused.pop(block, None)

    def pop(self) -> int:
        return self._next_queue().popitem(last=False)[0]

    def by_recency(self) -> Iterator[tuple[int, float]]:
        """Each with the time of its last use, the latest first."""
        queues = (reversed(queue.items()) for queue in (self._reused, self._new))
        merged = heapq.merge(*queues, key=lambda item: item[1], reverse=True)
        return ((block, use.seconds) for block, use in merged)

    def _next_queue(self) -> OrderedDict[int, _LastUse]:
        if not (self._new and self._reused):
            return self._new or self._reused
        new_age = self.num_allocated - next(iter(self._new.values())).num_allocated
        reused_age = self.num_allocated - next(iter(self._reused.values())).num_allocated
        return self._reused if reused_age > _REUSED_LIFETIME * new_age else self._new
