"""The metrics that Python models make for themselves. Those with equal labels are one series."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from stoker.protocol.errors import RequestError

MAX_SERIES = 10_000

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_OWN_NAMES = re.compile(
    r"nv_inference_|stoker[_:]|vllm:|process_(cpu_seconds|start_time|\w+_fds|\w+_memory_bytes)"
)

_Labels = tuple[tuple[str, str], ...]


@dataclass(eq=False)
class Series:
    name: str
    labels: _Labels
    buckets: Sequence[float]  # a histogram's upper bounds, without infinity
    counts: list[int]  # of observations in each bucket alone, and then above the last
    value: float = 0  # for a histogram, the sum
    num_users: int = 0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.buckets, value)] += 1
        self.value += value


@dataclass
class _Family:
    kind: str
    description: str
    series: dict[_Labels, Series] = field(default_factory=dict)


class _PlainCounter:
    """Prints as the type `counter`, to whose name prometheus_client would otherwise add _total."""

    def __str__(self) -> str:
        return "counter"


class CustomMetrics:
    """Only for the event loop."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._num_series = 0

    def acquire(
        self,
        name: str,
        description: str,
        kind: str,
        labels: Mapping[str, str],
        buckets: Sequence[float],
    ) -> Series:
        """The series, which is shown until each of its users has released it."""
        _check_names(name, kind, labels)
        family = self._families.get(name) or _Family(kind, description)
        if family.kind != kind:
            raise RequestError(f"the metric {name!r} is a {family.kind} already")
        key = tuple(sorted(labels.items()))
        if (series := family.series.get(key)) is None:
            if self._num_series >= MAX_SERIES:
                raise RequestError(f"the models have their limit of {MAX_SERIES} metrics")
            bounds = [bound for bound in buckets if bound != math.inf]
            series = family.series[key] = Series(name, key, bounds, [0] * (len(bounds) + 1))
            self._families[name] = family
            self._num_series += 1
        series.num_users += 1
        return series

    def release(self, series: Series) -> None:
        series.num_users -= 1
        if not series.num_users:
            family = self._families[series.name]
            del family.series[series.labels]
            self._num_series -= 1
            if not family.series:
                del self._families[series.name]

    def collect(self) -> Iterator[Metric]:
        for name, family in self._families.items():
            metric: Any = Metric(name, family.description, family.kind)
            if family.kind == "counter":
                metric.type = _PlainCounter()
            for series in family.series.values():
                labels = dict(series.labels)
                if family.kind != "histogram":
                    metric.add_sample(name, labels, series.value)
                    continue
                bounds = map(floatToGoString, (*series.buckets, math.inf))
                for bound, count in zip(bounds, itertools.accumulate(series.counts), strict=True):
                    metric.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
                metric.add_sample(f"{name}_count", labels, sum(series.counts))
                metric.add_sample(f"{name}_sum", labels, series.value)
            yield metric


def _check_names(name: str, kind: str, labels: Mapping[str, str]) -> None:
    if not _NAME.fullmatch(name):
        raise RequestError(f"{name!r} cannot be a metric's name")
    if _OWN_NAMES.match(name):
        raise RequestError(f"the metric {name!r} begins like those of the server itself")
    for label in labels:
        if not _LABEL.fullmatch(label) or (label, kind) == ("le", "histogram"):
            raise RequestError(f"{label!r} cannot be a label of the metric {name!r}")
