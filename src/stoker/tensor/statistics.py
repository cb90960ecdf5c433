"""One model version's counters, in the shape of Triton's statistics."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass

from stoker.protocol.predictor import Statistics

# Copying in and out is counted as part of the computation, and there is no response cache.
_UNUSED = ("compute_input", "compute_output")


@dataclass
class _Duration:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += int(seconds * 1e9)


class Counters:
    def __init__(self) -> None:
        self._fail = _Duration()
        self._num_successes = 0
        self._queue_seconds = self._compute_seconds = 0.0  # of those
        self._batches: dict[int, _Duration] = defaultdict(_Duration)  # by rows
        self.num_rejected = 0  # for a full queue
        self._num_rows = 0
        self._last_at = 0.0

    def record_success(self, num_rows: int, arrived_at: float, started_at: float) -> None:
        now = time.monotonic()
        self._num_rows += num_rows
        self._num_successes += 1
        self._queue_seconds += started_at - arrived_at
        self._compute_seconds += now - started_at
        self._last_at = time.time()

    def record_failure(self, seconds: float) -> None:
        self._fail.add(seconds)

    def record_batch(self, num_rows: int, seconds: float) -> None:
        self._batches[num_rows].add(seconds)

    def report(self, name: str, version: str) -> Statistics:
        def compute(duration: _Duration) -> Statistics:
            unused = {key: asdict(_Duration(duration.count)) for key in _UNUSED}
            return {"compute_infer": asdict(duration), **unused}

        queue, computation, success = (
            _Duration(self._num_successes, int(seconds * 1e9))
            for seconds in (
                self._queue_seconds,
                self._compute_seconds,
                self._queue_seconds + self._compute_seconds,
            )
        )
        return {
            "name": name,
            "version": version,
            "last_inference": int(self._last_at * 1000),
            "inference_count": self._num_rows,
            "execution_count": sum(batch.count for batch in self._batches.values()),
            "inference_stats": {
                "success": asdict(success),
                "fail": asdict(self._fail),
                "queue": asdict(queue),
                **compute(computation),
                "cache_hit": asdict(_Duration()),
                "cache_miss": asdict(_Duration()),
            },
            "batch_stats": [
                {"batch_size": rows, **compute(batch)}
                for rows, batch in sorted(self._batches.items())
            ],
        }
