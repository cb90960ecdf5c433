"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0  # seconds
        self._due: list[tuple[float, int, Callable[[], object]]] = []  # a heap
        self._order = itertools.count()

    def call_at(self, time: float, action: Callable[[], object]) -> None:
        """Actions that are due together run in the order of these calls."""
        heapq.heappush(self._due, (time, next(self._order), action))

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = time
