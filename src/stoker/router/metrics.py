"""The router's state, for `/workers` and for Prometheus."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from stoker.router.fleet.fleet import Fleet
from stoker.router.fleet.worker import Worker
from stoker.router.placement.lease import Lease
from stoker.router.placement.target import Target
from stoker.utils.units import SECONDS_BUCKETS

_LINGER_SECONDS = 300  # for the series of a worker that has left, so that their end is scraped

_COUNTERS = {
    "requests": "Requests that the worker accepted.",
    "failures": "Times that the worker failed a request, which was then tried again.",
}
_TOKEN_COUNTERS = {
    "prompt_tokens": "Prompt tokens of accepted requests.",
    "matched_tokens": "Those that the router expected to be cached.",
    "moved_tokens": "Those of the matched tokens that it was told to pull from other workers.",
    "cached_tokens": "Those that the worker then reported as cached.",
    "generation_tokens": "Tokens that the worker generated for this router.",
}
_GAUGES = {
    "healthy": "1 while the worker is given requests.",
    "requests_in_flight": "Requests that the worker has from this router.",
    "prefill_tokens": "Their prompt tokens that still wait to be computed.",
    "other_sequences": "Sequences that it has from elsewhere.",
    "requests_waiting": "Sequences in its queue, from any client, at the last check.",
    "kv_cache_usage": "Share of its KV blocks that running sequences held then, from 0 to 1.",
    "indexed_blocks": "Blocks that its events have announced.",
    "assumed_blocks": "Blocks that it is taken to hold without an event.",
}


def describe_workers(fleet: Fleet) -> list[dict[str, Any]]:
    entries = fleet.index.entries_by_cache()
    descriptions = []
    for worker in fleet:
        targets = worker.targets
        with_caches = [target for served in worker.served_models for target in served.targets]
        feeds = [target.feed for target in targets if target.feed is not None]
        descriptions.append(
            {
                "url": worker.url,
                "kind": worker.kind,
                "models": worker.model_names(),
                "unloaded_models": [card.name for card in worker.last_status.unloaded],
                "healthy": worker.is_up,
                "problem": worker.problem,
                "kv_events": _event_state(with_caches),
                "role": next((target.role for target in with_caches), "both"),
                "kv_identities": [t.transfer.identity[:12] for t in with_caches if t.transfer],
                "ranks": len({target.rank for target in targets}),
                "requests_in_flight": sum(target.load.num_requests for target in targets)
                + sum(each.num_requests for each in worker.in_flight.values()),
                "prefill_tokens": sum(target.load.prefill_tokens for target in targets),
                "other_sequences": round(sum(t.load.num_other_sequences for t in targets)),
                **_queue_and_cache_usage(worker),
                "indexed_blocks": sum(entries.get(feed.cache, 0) for feed in feeds),
                "assumed_blocks": sum(len(target.approximate_cache) for target in targets),
            }
        )
    return descriptions


def _queue_and_cache_usage(worker: Worker) -> dict[str, float | None]:
    """None for what the worker does not report. Of several models' caches, the fullest counts."""
    reports = worker.last_status.language_models if worker.is_up else []
    queues = [each.num_waiting for each in reports if each.num_waiting is not None]
    usages = [each.cache_usage for each in reports if each.cache_usage is not None]
    return {
        "requests_waiting": sum(queues) if queues else None,
        "kv_cache_usage": max(usages, default=None),
    }


def _event_state(targets: Sequence[Target]) -> str:
    if not any(target.feed and target.feed.is_connected for target in targets):
        return "none"
    return "exact" if all(target.is_exact for target in targets) else "partial"


class RouterMetrics(Collector):
    def __init__(self, registry: CollectorRegistry, fleet: Fleet) -> None:
        self._fleet = fleet
        self._seen_at: dict[str, float] = {}  # by URL, for each worker that has series
        self._counters = {
            name: Counter(f"stoker_router_{name}", text, ["worker"], registry=None)
            for name, text in (_COUNTERS | _TOKEN_COUNTERS).items()
        }
        self._first_token = Histogram(
            "stoker_router_time_to_first_token_seconds",
            "From arrival at the router to the first token.",
            ["worker"],
            registry=None,
            buckets=SECONDS_BUCKETS,
        )
        self._families = (*self._counters.values(), self._first_token)
        registry.register(self)

    def record_request(self, worker: str) -> None:
        if worker not in self._seen_at:
            self._seen_at[worker] = time.monotonic()
            self._follow_fleet()  # series must not pile up in a router that is never scraped
        self._counters["requests"].labels(worker).inc()

    def record_placement(self, worker: str, lease: Lease) -> None:
        self.record_request(worker)
        self._counters["prompt_tokens"].labels(worker).inc(lease.num_tokens)
        self._counters["matched_tokens"].labels(worker).inc(lease.matched)
        self._counters["moved_tokens"].labels(worker).inc((lease.prefill or lease).move.num_tokens)

    def record_cached(self, worker: str, num_tokens: int) -> None:
        self._counters["cached_tokens"].labels(worker).inc(max(num_tokens, 0))

    def record_failure(self, worker: str) -> None:
        self._counters["failures"].labels(worker).inc()

    def record_generated(self, worker: str, num_tokens: int) -> None:
        self._counters["generation_tokens"].labels(worker).inc(num_tokens)

    def record_first_token(self, seconds: float, worker: str) -> None:
        self._first_token.labels(worker).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        self._follow_fleet()
        for family in self._families:
            yield from family.collect()
        index = self._fleet.index
        descriptions = describe_workers(self._fleet)
        for name, text in _GAUGES.items():
            gauge = GaugeMetricFamily(f"stoker_router_{name}", text, labels=["worker"])
            for worker in descriptions:
                if worker[name] is not None:
                    gauge.add_metric([worker["url"]], worker[name])
            yield gauge
        yield GaugeMetricFamily("stoker_index_entries", "Blocks, per holder.", index.num_entries)
        yield CounterMetricFamily("stoker_index_events", "KV events read.", index.num_events)
        yield CounterMetricFamily(
            "stoker_index_trimmed_entries", "Entries dropped for room.", index.num_trimmed
        )
        skipped = CounterMetricFamily(
            "stoker_index_skipped_events", "KV events that were of no use.", labels=["reason"]
        )
        for reason, count in index.skipped.items():
            skipped.add_metric([reason], count)
        yield skipped

    def _follow_fleet(self) -> None:
        """Starts each worker's series at 0, as rate() needs, and drops those of former workers."""
        now = time.monotonic()
        for worker in self._fleet:
            self._seen_at[worker.url] = now
            for name in _COUNTERS | (_TOKEN_COUNTERS if worker.language_models else {}):
                self._counters[name].labels(worker.url)
            if worker.language_models:
                self._first_token.labels(worker.url)
        for url in [url for url, at in self._seen_at.items() if now - at > _LINGER_SECONDS]:
            del self._seen_at[url]
            for family in self._families:
                with suppress(KeyError):
                    family.remove(url)
