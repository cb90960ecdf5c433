"""Keeps one request's slow grammar bitmasks from delaying the other requests."""

import os
import sys
import threading
import time
from collections.abc import Callable

_SLOW_SECONDS = 0.004  # for one bitmask
_BURST_SECONDS = 0.010  # of quicker bitmasks in a row
_DECAY = 0.8  # for each bitmask, so that a grammar cannot hide slow ones between quick ones
_NICENESS = 10  # about a tenth of a core, where the model wants all of it


class MaskBudget:
    """Shared by a request's choices, and used by the model thread.

    Quick masks are computed on that thread, for up to half of its time. Once one is slow, the next
    are computed one at a time on a thread of low priority, while their sequences sit out steps.
    """

    def __init__(self) -> None:
        self._slowest = 0.0  # seconds, of the recent bitmasks
        self._owed_until = 0.0  # time.monotonic at which the time spent so far is paid off
        self._thread: threading.Thread | None = None

    @property
    def is_slow(self) -> bool:
        return self._slowest > _SLOW_SECONDS

    def start(self, compute: Callable[[], None]) -> bool:
        """Runs `compute`, here or on a thread. Returns False if the budget says to ask later."""
        if self._thread is not None and self._thread.is_alive():
            return False
        if self.is_slow:
            # Not a daemon, which the interpreter's exit would stop in the middle of Rust code.
            self._thread = threading.Thread(
                target=self._run_aside, args=(compute,), name="stoker-grammar", daemon=False
            )
            self._thread.start()
            return True
        now = time.monotonic()
        if self._owed_until > now + _BURST_SECONDS:
            return False
        self._owed_until = max(self._owed_until, now) + 2 * self._run(compute)
        return True

    def _run_aside(self, compute: Callable[[], None]) -> None:
        if sys.platform == "linux":  # elsewhere, it would slow the whole process
            os.nice(_NICENESS)
        self._run(compute)

    def _run(self, compute: Callable[[], None]) -> float:
        started_at = time.thread_time()
        compute()
        seconds = time.thread_time() - started_at
        self._slowest = max(seconds, self._slowest * _DECAY)
        return seconds
