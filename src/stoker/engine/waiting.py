"""The waiting queue: sequences that hold no blocks, since they are new or were preempted."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterable

from stoker.engine.sequence import Sequence, SequenceGroup

Order = Callable[[SequenceGroup], tuple[int, ...]]


class WaitingQueue:
    """A queue for each request. The requests are kept sorted, since a batch can hold very many.

    Any thread may ask for its length.
    """

    def __init__(self, orders: Iterable[Order]) -> None:
        """Each order gives a request a key of its own, which only `send_back` changes."""
        self.by_group: dict[SequenceGroup, deque[Sequence]] = {}  # none is empty
        self._sorted: dict[Order, list[SequenceGroup]] = {order: [] for order in orders}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.by_group.get(sequence.group, ())

    def heads(self, count: int) -> list[Sequence]:
        """The next sequence of the first requests in each order, until `count` of them are idle."""
        heads = {}
        for groups in self._sorted.values():
            num_idle = 0
            for group in groups:
                heads[group] = self.by_group[group][0]
                if (num_idle := num_idle + (not group.num_running)) == count:
                    break
        return list(heads.values())

    def add(self, sequence: Sequence, is_next: bool = False) -> None:
        if sequence.group not in self.by_group:
            self._enter(sequence.group)
        queue = self.by_group.setdefault(sequence.group, deque())
        queue.insert(0 if is_next else len(queue), sequence)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        queue = self.by_group[sequence.group]
        queue.remove(sequence)
        self._length -= 1
        if not queue:
            del self.by_group[sequence.group]
            self._leave(sequence.group)

    def send_back(self, group: SequenceGroup, arrival: int) -> None:
        self._leave(group)
        group.arrival = arrival
        self._enter(group)

    def _enter(self, group: SequenceGroup) -> None:
        for order, groups in self._sorted.items():
            insort(groups, group, key=order)

    def _leave(self, group: SequenceGroup) -> None:
        for order, groups in self._sorted.items():
            del groups[bisect_left(groups, order(group), key=order)]
