"""The tensor models that are loaded in this process, as a `Predictor`, and their metrics."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, UnknownMetricFamily
from prometheus_client.registry import Collector

from stoker.config.server import BUSY_STEP_FACTOR, ServerConfig
from stoker.protocol.errors import UnavailableError
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, ModelState, Statistics
from stoker.tensor.catalogue import Catalogue
from stoker.tensor.custom_metrics import CustomMetrics
from stoker.tensor.model import TensorModel
from stoker.tensor.nesting import Caller

_UNLOAD_GRACE_SECONDS = 30

# By version: the model, or why it is unavailable. An empty version stands for all.
Versions = Mapping[str, TensorModel | str]


_METRICS = {
    "request_success": "Requests that succeeded.",
    "request_failure": "Requests that failed.",
    "count": "Rows of the requests that succeeded.",
    "exec_count": "Batches that were run.",
    "request_duration_us": "Total time of the requests that succeeded.",
    "queue_duration_us": "Their time in the queue.",
    "compute_infer_duration_us": "Their time in the model.",
    "pending_request_count": "Requests that wait in the queue now.",
}


class TensorWorker(Collector):
    """Only for the event loop. Its metrics have Triton's names and labels, for its dashboards."""

    def __init__(self) -> None:
        self.is_loading = True
        self.stuck_timeout = ServerConfig.stuck_timeout  # a server sets its own
        self.custom_metrics = CustomMetrics()
        self._entries: dict[str, Versions] = {}
        self._models: dict[tuple[str, str], TensorModel] = {}
        self._catalogue = Catalogue()
        self._retiring: set[TensorModel] = set()

    async def install(self, name: str, versions: Versions) -> None:
        """Sets a model's versions, and waits for the replaced ones to finish their requests."""
        replaced = {model for key, model in self._models.items() if key[0] == name}
        self._entries[name] = versions
        states, self._models = [], {}
        for each_name, each in self._entries.items():
            for version, model in each.items():
                if isinstance(model, str):
                    states.append(ModelState(each_name, version, reason=model))
                else:
                    states.append(ModelState(each_name, version, model.info))
                    self._models[each_name, version] = model
        self._catalogue = Catalogue(states)
        self._retiring |= replaced
        await asyncio.gather(*(model.close(_UNLOAD_GRACE_SECONDS) for model in replaced))
        self._retiring -= replaced

    def abort(self) -> None:
        """Ends the requests in flight with an error."""
        for model in (*self._models.values(), *self._retiring):
            model.abort()

    async def aclose(self) -> None:
        await asyncio.gather(
            *(model.close(0) for model in (*self._models.values(), *self._retiring))
        )

    def check_alive(self) -> None:
        """A user's model shows no progress, so a batch gets as long as a busy engine step does."""
        for model in self._models.values():
            if (seconds := model.blocked_seconds) > BUSY_STEP_FACTOR * self.stuck_timeout:
                raise UnavailableError(
                    f"the model {model.info.name!r} is stuck: a batch has taken {seconds:.0f} s"
                )

    def check_health(self) -> None:
        self._check_loaded()
        self.check_alive()

    def states(self) -> list[ModelState]:
        return self._catalogue.states

    def info(self, name: str, version: str) -> ModelInfo:
        if info := self._catalogue.get(name, version):
            return info
        self._check_loaded()
        return self._catalogue.find(name, version)

    async def statistics(self, name: str, version: str) -> list[Statistics]:
        chosen = self._catalogue.select(name, version)
        return [self._models[info.name, info.version].statistics() for info in chosen]

    def infer(
        self, request: InferRequest, caller: Caller | None = None
    ) -> Coroutine[Any, Any, InferResponse]:
        return self._model(request).infer(request, caller)

    def stream(
        self, request: InferRequest, caller: Caller | None = None
    ) -> AsyncGenerator[InferResponse, None]:
        return self._model(request).stream(request, caller)

    def collect(self) -> Iterator[Metric]:
        # Untyped, since the library would add _total to a counter's name.
        families = {
            name: UnknownMetricFamily(f"nv_inference_{name}", text, labels=["model", "version"])
            for name, text in _METRICS.items()
        }
        rejected = CounterMetricFamily(
            "stoker_rejected_tensor_requests",
            "Requests that got 429 because the queue was full.",
            labels=["model", "version"],
        )
        for model in self._models.values():
            labels = [model.info.name, model.info.version]
            rejected.add_metric(labels, model.counters.num_rejected)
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
                families[name].add_metric(labels, value)
        yield from families.values()
        yield rejected
        yield from self.custom_metrics.collect()

    def _check_loaded(self) -> None:
        if self.is_loading:
            raise UnavailableError("the models are still loading")

    def _model(self, request: InferRequest) -> TensorModel:
        return self._models[request.model, self.info(request.model, request.version).version]
