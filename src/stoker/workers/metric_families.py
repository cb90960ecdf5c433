"""Metrics that several models of one process report, each under its own labels."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from prometheus_client import CollectorRegistry
from prometheus_client.metrics import MetricWrapperBase

Family = TypeVar("Family", bound=MetricWrapperBase)


class MetricFamilies:
    """A registry takes each name once, so the first model to ask for one makes it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._made: dict[str, MetricWrapperBase] = {}

    def get(
        self, kind: type[Family], name: str, text: str, labels: Iterable[str], **options: Any
    ) -> Family:
        if name not in self._made:
            self._made[name] = kind(name, text, labels, registry=self._registry, **options)
        return cast(Family, self._made[name])
