"""Sharing the cores among the models of one process."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLock:
    """One model steps at a time, on all cores: of those with work, the one that has run least.

    Steps differ a lot in length, so taking them in rotation would not be fair. A model therefore
    keeps its claim between its steps, until it rests.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._used: dict[object, float] = {}  # seconds, for those with work
        self._leads: dict[object, float] = {}  # how far ahead of the others each came to rest
        self._is_taken = False
        self._num_steps = 0

    @property
    def awaited_step(self) -> int | None:
        """The number of the step that must end next; None while every model rests."""
        return self._num_steps if self._used else None

    @contextmanager
    def take(self, model: object) -> Iterator[None]:
        used = self._used
        with self._changed:
            if model not in used:  # resting earns no credit, and pays off no debt
                lead = self._leads.pop(model, 0)
                used[model] = min(used.values()) + lead if used else 0
            self._changed.wait_for(lambda: not self._is_taken and used[model] <= min(used.values()))
            self._is_taken = True
        began_at = time.perf_counter()
        try:
            yield
        finally:
            with self._changed:
                used[model] += time.perf_counter() - began_at
                self._is_taken = False
                self._num_steps += 1
                self._changed.notify_all()

    def rest(self, model: object) -> None:
        """Must be called before its thread sleeps or ends, or the others would wait for it."""
        with self._changed:
            if (own := self._used.pop(model, None)) is not None:
                self._leads[model] = max(own - min(self._used.values(), default=own), 0)
                self._changed.notify_all()
