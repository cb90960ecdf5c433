"""The sequences that wait for a model, over all requests."""

import time
from bisect import bisect_right
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from stoker.protocol.arrays import Floats
from stoker.runtime.pooling.inputs import Input


class Job:
    """One request. Cancelling `result` drops what has not begun."""

    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs
        self.lengths = [len(each.token_ids) for each in inputs]
        self.waiting = sorted(range(len(inputs)), key=self.lengths.__getitem__)  # shortest first
        self.pooled: dict[int, Floats] = {}
        self.result: Future[list[Floats]] = Future()
        self.arrived_at = time.monotonic()


class Item(NamedTuple):
    job: Job
    number: int

    @property
    def input(self) -> Input:
        return self.job.inputs[self.number]


class Backlog:
    """Requests take turns, so a query is not held up by a bulk upload."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Job) -> None:
        self._jobs.append(job)

    def take(self, budget: int) -> list[Item]:
        """The longest sequence of the request whose turn it is, and those nearest below it.

        Only their attention is padded. That is within `budget` too, if the first alone is.
        """
        self._jobs = deque(job for job in self._jobs if not job.result.done())
        if not self._jobs:
            return []
        first = self._jobs[0]
        self._jobs.rotate(-1)
        items = [Item(first, first.waiting.pop())]
        longest = first.lengths[items[0].number]
        count = budget // longest - 1
        candidates = []
        for job in self._jobs if count > 0 else ():
            end = bisect_right(job.waiting, longest, key=job.lengths.__getitem__)
            candidates += [Item(job, number) for number in job.waiting[max(end - count, 0) : end]]
        candidates.sort(key=lambda item: -item.job.lengths[item.number])
        for item in candidates[:count]:
            item.job.waiting.remove(item.number)
            items.append(item)
        self._jobs = deque(job for job in self._jobs if job.waiting)
        return items
