"""Triton's custom metrics, as a model sees them. The server holds the values."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from itertools import pairwise
from typing import Any

from stoker.tensor.repository.python_backend import link, messages
from stoker.tensor.repository.python_backend.errors import TritonModelException


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """Shown for as long as the model keeps this object."""

    def __init__(self, kind: MetricKind, number: int) -> None:
        self._kind = kind
        self._number = number
        self._postponed = link.server.postponed
        self._removal = messages.ChangeMetric(number, "remove")

    def __del__(self) -> None:
        self._postponed.append(self._removal)

    def increment(self, value: float) -> None:
        self._require("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if self._kind is MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter cannot be incremented by {value}")
        link.server.write(messages.ChangeMetric(self._number, "increment", float(value)))

    def set(self, value: float) -> None:
        self._require("set", MetricKind.GAUGE)
        link.server.write(messages.ChangeMetric(self._number, "set", float(value)))

    def observe(self, value: float) -> None:
        self._require("observe", MetricKind.HISTOGRAM)
        link.server.write(messages.ChangeMetric(self._number, "observe", float(value)))

    def value(self) -> float:
        self._require("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(ask(lambda number: messages.ReadMetric(number, self._number)))

    def _require(self, method: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind.value} does not support {method}")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name, self._description, self._kind = str(name), str(description), MetricKind(kind)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> Metric:
        given = dict(labels or {})
        if not all(isinstance(text, str) for pair in given.items() for text in pair):
            raise TritonModelException(f"the labels of {self._name!r} must be strings")
        if (buckets is None) == (self._kind is MetricKind.HISTOGRAM):
            raise TritonModelException("a histogram needs buckets, and no other metric takes them")
        bounds = [] if buckets is None else list(map(float, buckets))
        if not all(low < high for low, high in pairwise([-math.inf, *bounds])):
            raise TritonModelException(f"the buckets of {self._name!r} must ascend")
        fields = self._name, self._description, self._kind.value, given, bounds
        return Metric(self._kind, ask(lambda number: messages.AddMetric(number, *fields)))


def ask(message: Callable[[int], object]) -> Any:
    """Makes a call whose answer is one value."""
    answers = link.server.call(message)
    answer, _ = answers.take()
    if answer.failure is not None:
        raise TritonModelException(answer.failure.message)
    return answer.parameters["value"]
