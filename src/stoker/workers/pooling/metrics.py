"""An embedder's or a reranker's metrics, in the families that language models use."""

import time
from collections.abc import Callable

from prometheus_client import Counter, Gauge, Histogram

from stoker.core.backend import BackendCounters
from stoker.core.units import SECONDS_BUCKETS
from stoker.workers.llm.metrics import (
    BACKEND_COUNTERS,
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
    LABELS,
    rejection_counter,
)
from stoker.workers.metric_families import MetricFamilies
from stoker.workers.pooling.backlog import Job


class PoolingMetrics:
    """Each input counts as a request, as in vLLM."""

    def __init__(
        self, families: MetricFamilies, model_name: str, num_waiting: Callable[[], int]
    ) -> None:
        own = model_name, "0"
        self.rejections = rejection_counter(families, model_name)
        name = "num_requests_waiting"
        waiting = families.get(Gauge, f"vllm:{name}", GAUGES[name], LABELS).labels(*own)
        waiting.set_function(num_waiting)
        name = "prompt_tokens"
        self._tokens = families.get(Counter, f"vllm:{name}", COUNTERS[name], LABELS).labels(*own)
        name = "e2e_request_latency_seconds"
        self._latency = families.get(
            Histogram, f"vllm:{name}", HISTOGRAMS[name], LABELS, buckets=SECONDS_BUCKETS
        ).labels(*own)
        ended = families.get(
            Counter,
            "vllm:request_success",
            "Requests that ended, by reason.",
            (*LABELS, "finished_reason"),
        )
        self._ended = {reason: ended.labels(*own, reason) for reason in ("stop", "abort", "error")}
        self._backend = {
            name: families.get(Counter, f"stoker_{name}", text, LABELS).labels(*own)
            for name, text in BACKEND_COUNTERS.items()
        }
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
