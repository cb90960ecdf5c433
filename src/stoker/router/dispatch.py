"""Gives a request to a worker, and to another when that one fails.

Generation, pooling, tensors and the gateway all go through `Dispatch`. They differ only in the
selector that chooses among the eligible workers (selection.py), and in how the request is sent.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from stoker.protocol.errors import LoadError, OverloadedError, StokerError, UnavailableError
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import (
    WorkerBusyError,
    WorkerError,
    WorkerFullError,
    WorkerLoadError,
    WorkerUnreachableError,
)

# Failures after a worker began it: a request that crashes workers must not crash them all.
_MAX_RUNS = 4
# Failures before that: an overloaded fleet must not also be flooded with retries.
_MAX_TURNED_AWAY = 64


@dataclass(frozen=True)
class Placement:
    """A selector's choice. The request counts as the worker's load until `release` is called."""

    worker: Worker
    release: Callable[[], None]


P = TypeVar("P", bound=Placement)
T = TypeVar("T")

# Narrows the workers that could serve a request to those that should be tried next.
Shortlist = Callable[[Iterable[Worker]], list[Worker]]
# Chooses from the shortlist, or returns None if that is empty.
Selector = Callable[[Shortlist], Awaitable[P | None]]


class Dispatch:
    """One request's attempts: where it is now, and which workers have failed or refused it."""

    def __init__(self, metrics: RouterMetrics, tries_per_worker: int) -> None:
        self.metrics = metrics
        self.placement: Placement | None = None  # of the current attempt
        self.last_failure = ""  # a message; a full queue is no failure
        self._tries_per_worker = tries_per_worker
        self._failures: Counter[Worker] = Counter()
        self._refusals: dict[Worker, WorkerBusyError] = {}
        self._load_errors: dict[Worker, WorkerLoadError] = {}  # each is asked only once
        self._num_runs = self._num_turned_away = 0
        self._admission = 0  # the worker's `num_admissions` when the attempt began

    async def send(
        self, model: str, select: Selector[P], attempt: Callable[[P], Awaitable[T]]
    ) -> T:
        """Calls `attempt` on one worker after another, for as long as it raises WorkerError.

        The placement that succeeded is kept, so a stream that breaks later can `fail` and `send`
        again. Raises OverloadedError or UnavailableError when no worker is left.
        """
        while placement := await self.place(select):
            try:
                return await attempt(placement)
            except WorkerError as error:
                self.fail(error)
        raise self.final_error(self.last_failure or f"no worker for the model {model!r} is up")

    async def place(self, select: Selector[P], among: Collection[Worker] | None = None) -> P | None:
        """Begins an attempt. A gateway calls this alone, since it sends and retries by itself."""
        if placement := await select(partial(self._shortlist, among)):
            self.placement, self._admission = placement, placement.worker.num_admissions
        return placement

    def release(self) -> None:
        """Ends the current attempt, if there is one."""
        if (placement := self.placement) is not None:
            self.placement = None
            placement.release()

    def fail(self, error: WorkerError) -> None:
        """Ends the current attempt, and holds the error against its worker."""
        assert self.placement is not None
        worker = self.placement.worker
        self.release()
        if isinstance(error, WorkerBusyError | WorkerUnreachableError):
            self._num_turned_away += 1
        else:
            self._num_runs += 1
        if isinstance(error, WorkerBusyError):
            self._refusals[worker] = error
        if isinstance(error, WorkerFullError):
            return
        if isinstance(error, WorkerLoadError):
            self._load_errors[worker] = error
        self._failures[worker] += 1
        self.last_failure = f"worker {worker.url} failed: {error}"
        self.metrics.record_failure(worker.url)
        # An error from before the worker was readmitted must not eject it again.
        if isinstance(error, WorkerUnreachableError) and self._admission == worker.num_admissions:
            worker.eject(str(error))
        worker.check_soon()

    def forget_refusals(self) -> None:
        """Makes the workers that were busy or full eligible again, after time has passed."""
        self._refusals.clear()
        self._num_turned_away = 0

    def final_error(self, message: str) -> StokerError:
        """The client's error when no worker is left: a 429 for a full queue, or else a 503.

        If the only fault is that the model does not load, it is what a worker would answer.
        """
        for worker, refusal in self._refusals.items():
            if isinstance(refusal, WorkerFullError) and self._num_runs < _MAX_RUNS:
                return OverloadedError(
                    f"no worker has room for the request; as for {worker.url}, {refusal}"
                )
        if self._load_errors and self._load_errors.keys() == self._failures.keys():
            return LoadError(str(next(iter(self._load_errors.values()))))
        return UnavailableError(message)

    def _shortlist(
        self, among: Collection[Worker] | None, workers: Iterable[Worker]
    ) -> list[Worker]:
        """Prefers workers that answer their health checks, and then those that failed least."""
        if self._num_runs >= _MAX_RUNS or self._num_turned_away >= _MAX_TURNED_AWAY:
            return []
        eligible = [
            worker
            for worker in workers
            if (among is None or worker in among)
            and self._failures[worker] < self._tries_per_worker
            and worker not in self._refusals
            and worker not in self._load_errors
        ]
        return all_lowest(eligible, lambda worker: (worker.is_suspect, self._failures[worker]))


class Dispatcher:
    """Bounds one kind of request in the router, which holds even if workers queue without end."""

    def __init__(
        self, metrics: RouterMetrics, max_requests: int, tries_per_worker: int = 2
    ) -> None:
        """A broken connection may only have been stale, so a worker gets more than one try."""
        self._metrics = metrics
        self._max_requests = max_requests
        self._tries_per_worker = tries_per_worker
        self._num_requests = 0

    @contextmanager
    def admit(self) -> Iterator[Dispatch]:
        """Spans a request from its arrival to the end of its response."""
        if self._num_requests >= self._max_requests:
            raise OverloadedError(
                f"the router has its limit of {self._max_requests} such requests in flight"
            )
        self._num_requests += 1
        dispatch = Dispatch(self._metrics, self._tries_per_worker)
        try:
            yield dispatch
        finally:
            self._num_requests -= 1
            dispatch.release()


def all_lowest(items: list[T], key: Callable[[T], int | tuple[int, ...]]) -> list[T]:
    """Like `min`, but keeps every item that ties."""
    keys = list(map(key, items))
    lowest = min(keys, default=0)
    return [item for item, value in zip(items, keys, strict=True) if value == lowest]
