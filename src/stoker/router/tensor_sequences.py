"""Keeps each sequence of tensor requests on one worker, and in the order of arrival."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from stoker.protocol.errors import OverloadedError
from stoker.router.dispatch import all_lowest
from stoker.router.fleet.worker import Worker

MAX_SEQUENCES = 2**16

Key = tuple[str, str, int | str]  # a model, the version that the client names, and a sequence's id


@dataclass
class Sequence:
    model: str
    worker: Worker | None = None  # None unless it is open
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # its waiters are served in order
    num_requests: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    def __init__(self) -> None:
        self._known: dict[Key, Sequence] = {}
        self._num_open: Counter[tuple[Worker, str]] = Counter()  # by worker and model

    @asynccontextmanager
    async def turn(self, key: Key, keep_seconds: float) -> AsyncIterator[Sequence]:
        """Spans a request until its first response: connections to a worker keep no order."""
        if (sequence := self._known.get(key)) is None:
            if len(self._known) >= MAX_SEQUENCES:
                raise OverloadedError(f"the router has its limit of {MAX_SEQUENCES} sequences")
            sequence = self._known[key] = Sequence(key[0])
        if sequence.expiry is not None:
            sequence.expiry.cancel()
        sequence.num_requests += 1
        try:
            async with sequence.turn:
                yield sequence
        finally:
            sequence.num_requests -= 1
            if not sequence.num_requests and sequence.worker is None:
                self._forget(key)
            elif not sequence.num_requests:
                loop = asyncio.get_running_loop()
                sequence.expiry = loop.call_later(keep_seconds, self._forget, key)

    def move(self, sequence: Sequence, worker: Worker | None) -> None:
        if sequence.worker is not None:
            self._num_open -= Counter([(sequence.worker, sequence.model)])
        if worker is not None:
            self._num_open[worker, sequence.model] += 1
        sequence.worker = worker

    def emptiest(self, workers: Iterable[Worker], model: str) -> list[Worker]:
        """A sequence holds a slot between its requests, so open sequences count as the load."""
        return all_lowest(list(workers), lambda worker: self._num_open[worker, model])

    def _forget(self, key: Key) -> None:
        self.move(self._known.pop(key), None)
