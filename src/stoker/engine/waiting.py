"""The sequences that hold no blocks."""

from collections import deque

from stoker.engine.sequence import Sequence, SequenceGroup


class WaitingQueue:
    """A queue for each request. Any thread may ask for the lengths."""

    def __init__(self) -> None:
        self.by_group: dict[SequenceGroup, deque[Sequence]] = {}  # none is empty
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.by_group.get(sequence.group, ())

    def heads(self) -> list[Sequence]:
        """The next of each request."""
        return [queue[0] for queue in self.by_group.values()]

    def add(self, sequence: Sequence, is_next: bool = False) -> None:
        queue = self.by_group.setdefault(sequence.group, deque())
        queue.insert(0 if is_next else len(queue), sequence)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        queue = self.by_group[sequence.group]
        queue.remove(sequence)
        self._length -= 1
        if not queue:
            del self.by_group[sequence.group]
