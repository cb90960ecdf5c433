"""Prometheus metrics under Triton's names and labels, which its dashboards read."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, UnknownMetricFamily
from prometheus_client.registry import Collector

from stoker.tensor.worker import TensorWorker

_HELP = {
    "request_success": "Requests that succeeded.",
    "request_failure": "Requests that failed.",
    "count": "Rows of the requests that succeeded.",
    "exec_count": "Batches that were run.",
    "request_duration_us": "Total time of the requests that succeeded.",
    "queue_duration_us": "Their time in the queue.",
    "compute_infer_duration_us": "Their time in the model.",
    "pending_request_count": "Requests that wait in the queue now.",
}


class TensorMetrics(Collector):
    def __init__(self, worker: TensorWorker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        # Untyped, since the library would add _total to a counter's name.
        families = {
            name: UnknownMetricFamily(f"nv_inference_{name}", text, labels=["model", "version"])
            for name, text in _HELP.items()
        }
        rejected = CounterMetricFamily(
            "stoker_rejected_tensor_requests",
            "Requests that got 429 because the queue was full.",
            labels=["model", "version"],
        )
        for model in self._worker.models():
            rejected.add_metric([model.info.name, model.info.version], model.num_rejected)
            report = model.statistics()
            times = report["inference_stats"]
            values = {
                "request_success": times["success"]["count"],
                "request_failure": times["fail"]["count"],
                "count": report["inference_count"],
                "exec_count": report["execution_count"],
                "request_duration_us": times["success"]["ns"] // 1000,
                "queue_duration_us": times["queue"]["ns"] // 1000,
                "compute_infer_duration_us": times["compute_infer"]["ns"] // 1000,
                "pending_request_count": model.num_waiting,
            }
            for name, value in values.items():
                families[name].add_metric([model.info.name, model.info.version], value)
        yield from families.values()
        yield rejected
