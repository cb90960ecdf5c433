"""An embedder's or a reranker's metrics, in the families that language models use."""

import time
from collections.abc import Callable

from stoker.backends.base import BackendCounters
from stoker.runtime.metric_families import MetricFamilies, ModelSeries
from stoker.runtime.pooling.backlog import Job


class PoolingMetrics:
    """Each input counts as a request, as in vLLM."""

    def __init__(
        self, families: MetricFamilies, model_name: str, num_waiting: Callable[[], int]
    ) -> None:
        series = ModelSeries(families, model_name)
        series.gauge("num_requests_waiting", num_waiting)
        self.rejections = series.counter("rejected_requests")
        self._tokens = series.counter("prompt_tokens")
        self._latency = series.histogram("e2e_request_latency_seconds")
        self._ended = series.endings("stop", "abort", "error")
        self._backend = {name: series.counter(name) for name in BackendCounters._fields}
        self._totals = BackendCounters()

    def record_backend(self, totals: BackendCounters) -> None:
        for name, total, before in zip(totals._fields, totals, self._totals, strict=True):
            self._backend[name].inc(total - before)
        self._totals = totals

    def record_end(self, job: Job, reason: str) -> None:
        self._ended[reason].inc(len(job.inputs))
        if reason == "stop":
            self._tokens.inc(sum(job.lengths))
            self._latency.observe(time.monotonic() - job.arrived_at)
