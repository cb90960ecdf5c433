"""The metrics of language models, embedders and rerankers, each model under its own labels.

Names and labels are vLLM's, which dashboards and routers already read. Those that vLLM lacks have
the prefix `stoker_`.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics import MetricWrapperBase

from stoker.utils.units import SECONDS_BUCKETS

Family = TypeVar("Family", bound=MetricWrapperBase)

_Series = tuple[MetricWrapperBase, tuple[str, ...]]  # a family, and the values of its labels

_LABELS = ("model_name", "engine")
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

_GAUGES = {
    "num_requests_running": "Sequences that hold KV blocks.",
    "num_requests_waiting": "Sequences in the queue.",
    "kv_cache_usage_perc": "Share of KV blocks that running sequences hold, from 0 to 1.",
}
_OWN_GAUGES = {"kv_disk_cache_bytes": "The disk tier's size."}
COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Generated tokens.",
    "num_preemptions": "Times that a sequence gave up its blocks.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "external_prefix_cache_hits": "Prompt tokens loaded from the disk tier or from other workers.",
    "spec_decode_num_drafts": "Drafts that were checked.",
    "spec_decode_num_draft_tokens": "Tokens in those drafts.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were right.",
}
_OWN_COUNTERS = {
    "compilations": "Graphs that the back end has compiled or captured, warm-up included.",
    "padding_tokens": "Tokens computed only to fill a bucket.",
    "padding_attention_blocks": "KV blocks attended to only to fill a bucket.",
    "encoded_image_tiles": "Tiles of images that the vision tower has read, not being cached.",
    "rejected_requests": "Requests that got 429 because the queue was full.",
    "kv_disk_cache_unreadable": "Entries on disk that were damaged or gone.",
    "kv_transfer_sent_bytes": "KV blocks sent to other workers.",
    "kv_transfer_received_bytes": "KV blocks pulled from other workers.",
    "kv_transfer_failures": "Calls to other workers that failed or were late. Each is only a miss.",
    "remote_prefills": "Requests whose prompts a prefill worker computed for this one.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between one output of a sequence and the next.",
    "request_time_per_output_token_seconds": "A request's mean time per token after its first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to admission.",
    "request_prefill_time_seconds": "From admission to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From admission to the last token.",
    "request_prompt_tokens": "Prompt tokens of a finished request.",
    "request_generation_tokens": "Generated tokens of a finished request.",
    "request_max_num_generation_tokens": "Generated tokens of a finished request.",
    "request_params_max_tokens": "The output limit of a finished request.",
    "request_params_n": "The choices that a finished request asked for.",
    "iteration_tokens_total": "Tokens computed in one step.",
}


class LoRARequestsInfo:
    """vLLM's gauge whose labels list the adapters in use, and whose value is the time.

    vLLM keeps every series that there has been, and gateways take the newest. This has only that.
    """

    def __init__(self) -> None:
        self.readers: list[Callable[[], dict[str, str]]] = []  # of each model's labels

    def collect(self) -> Iterator[GaugeMetricFamily]:
        text = "Its labels list the LoRA adapters that requests use. Its value is the time."
        family = GaugeMetricFamily("vllm:lora_requests_info", text)
        for read in self.readers:
            family.add_sample(family.name, read(), time.time())
        if family.samples:
            yield family


class MetricFamilies:
    """A registry takes each name once, so the first model to ask for one makes it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._made: dict[str, MetricWrapperBase] = {}
        # Models can share a series whose labels do not name them.
        self.holders: dict[_Series, set[ModelSeries]] = {}
        self.lora_requests = LoRARequestsInfo()
        registry.register(self.lora_requests)

    def get(
        self, kind: type[Family], name: str, text: str, labels: Iterable[str], **options: Any
    ) -> Family:
        if name not in self._made:
            self._made[name] = kind(name, text, labels, registry=self._registry, **options)
        return cast(Family, self._made[name])


class ModelSeries:
    """One model's series, by their names without a prefix. Each is reported once asked for."""

    def __init__(self, families: MetricFamilies, model_name: str) -> None:
        self._families = families
        self._labels = model_name, "0"
        self._read_loras: Callable[[], dict[str, str]] | None = None

    def gauge(self, name: str, read: Callable[[], float]) -> None:
        """Read when scraped, so it is current in the middle of a long step too."""
        self._get(Gauge, name, _GAUGES, _OWN_GAUGES).set_function(read)

    def counter(self, name: str) -> Counter:
        return self._get(Counter, name, COUNTERS, _OWN_COUNTERS)

    def histogram(self, name: str) -> Histogram:
        buckets = SECONDS_BUCKETS if name.endswith("_seconds") else _TOKENS
        return self._get(Histogram, name, HISTOGRAMS, {}, buckets=buckets)

    def endings(self, *reasons: str) -> dict[str, Counter]:
        text, labels = "Requests that ended, by reason.", (*_LABELS, "finished_reason")
        family = self._families.get(Counter, "vllm:request_success", text, labels)
        return {reason: self._hold(family, *self._labels, reason) for reason in reasons}

    def info(self, name: str, text: str, labels: Mapping[str, object]) -> None:
        """A gauge of 1, whose labels are the information."""
        family = self._families.get(Gauge, f"vllm:{name}", text, labels)
        self._hold(family, *map(str, labels.values())).set(1)

    def lora_requests(self, read_labels: Callable[[], dict[str, str]]) -> None:
        self._read_loras = read_labels
        self._families.lora_requests.readers.append(read_labels)

    def remove(self) -> None:
        """All of its series, whose gauges would keep an unloaded model in memory."""
        if self._read_loras is not None:
            self._families.lora_requests.readers.remove(self._read_loras)
        for (family, labels), holders in list(self._families.holders.items()):
            if holders == {self}:
                del self._families.holders[family, labels]
                family.remove(*labels)
            holders.discard(self)

    def _hold(self, family: Family, *labels: str) -> Family:
        self._families.holders.setdefault((family, labels), set()).add(self)
        return family.labels(*labels)

    def _get(
        self, kind: type[Family], name: str, vllm: dict[str, str], own: dict[str, str], **more: Any
    ) -> Family:
        full, text = (f"stoker_{name}", own[name]) if name in own else (f"vllm:{name}", vllm[name])
        return self._hold(self._families.get(kind, full, text, _LABELS, **more), *self._labels)


class RunningTotals:
    """Counters that follow totals which the engine keeps."""

    def __init__(self, series: ModelSeries) -> None:
        self._series = series
        self._counters: dict[str, tuple[Counter, int]] = {}

    def update(self, totals: Mapping[str, int]) -> None:
        for name, total in totals.items():
            counter, before = self._counters.get(name) or (self._series.counter(name), 0)
            if total != before:
                counter.inc(total - before)
            self._counters[name] = counter, total
