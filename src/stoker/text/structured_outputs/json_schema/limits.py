"""The errors and the deadline with which compiling a schema gives up."""

import time


class UnenforceableError(Exception):
    """No grammar of ours holds an answer to the schema. The message says why."""


class OutOfTimeError(Exception):
    """The deadline has passed. It is no UnenforceableError, which a lenient reader would ignore."""


class Deadline:
    """In this thread's CPU time, so that a busy machine refuses no more than an idle one."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.thread_time()

    def spend(self, seconds: float) -> None:
        """Counts time that another process took."""
        self._end -= seconds

    def check(self) -> None:
        if self.seconds_left < 0:
            raise OutOfTimeError
