"""What the workers have made of one request so far, and which of them may still be asked."""

from collections import Counter

from stoker.protocol.errors import OverloadedError, StokerError, UnavailableError
from stoker.router.fleet.worker import Worker
from stoker.router.metrics import RouterMetrics
from stoker.router.remotes.connection import (
    WorkerBusyError,
    WorkerError,
    WorkerFullError,
    WorkerUnreachableError,
)

# Counts the workers that ran the request, so that one that kills them cannot kill them all.
_MAX_RUNS = 4
# Counts those that did not, so that an overloaded fleet is not also flooded with retries.
_MAX_TURNED_AWAY = 64


class Attempts:
    """`begin` comes before each attempt, and `fail` after one that raised WorkerError."""

    def __init__(self, metrics: RouterMetrics, tries_each: int = 2) -> None:
        """A broken connection may be a stale one, so a worker is worth more than one try."""
        self.failures: Counter[Worker] = Counter()
        self.last_failure = ""
        self._metrics = metrics
        self._tries_each = tries_each
        self._refusals: dict[Worker, WorkerBusyError] = {}
        self._num_runs = self._num_turned_away = 0
        self._current: tuple[Worker, int] | None = None

    def allows(self, worker: Worker) -> bool:
        return (
            self._num_runs < _MAX_RUNS
            and self._num_turned_away < _MAX_TURNED_AWAY
            and self.failures[worker] < self._tries_each
            and worker not in self._refusals
        )

    def doubts(self, worker: Worker) -> tuple[bool, int]:
        """Lowest for the workers to ask first."""
        return worker.is_suspect, self.failures[worker]

    def begin(self, worker: Worker) -> None:
        self._current = worker, worker.num_admissions

    def fail(self, error: WorkerError) -> None:
        assert self._current is not None
        worker, admission = self._current
        if isinstance(error, WorkerBusyError | WorkerUnreachableError):
            self._num_turned_away += 1
        else:
            self._num_runs += 1
        if isinstance(error, WorkerBusyError):
            self._refusals[worker] = error
        if isinstance(error, WorkerFullError):
            return
        self.failures[worker] += 1
        self.last_failure = f"worker {worker.url} failed: {error}"
        self._metrics.record_failure(worker.url)
        # News from before a readmission must not undo it.
        if isinstance(error, WorkerUnreachableError) and admission == worker.num_admissions:
            worker.eject(str(error))
        worker.check_soon()

    def forget_refusals(self) -> None:
        """For another round, after a wait."""
        self._refusals.clear()
        self._num_turned_away = 0

    def verdict(self, problem: str) -> StokerError:
        """For when no worker is allowed. `problem` is used unless a full queue is the cause."""
        for worker, refusal in self._refusals.items():
            if isinstance(refusal, WorkerFullError) and self._num_runs < _MAX_RUNS:
                return OverloadedError(
                    f"no worker has room for the request; as for {worker.url}, {refusal}"
                )
        return UnavailableError(problem)
