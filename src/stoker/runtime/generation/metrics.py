"""A language model's metrics."""

import time
from collections.abc import Callable

from prometheus_client import Gauge

from stoker.backends.base import BackendCounters
from stoker.engine.engine import Engine
from stoker.protocol.outputs import Delta
from stoker.runtime.generation.output_processor import OutputProcessor
from stoker.runtime.metric_families import COUNTERS, HISTOGRAMS, MetricFamilies, ModelSeries


class EngineMetrics:
    """Written by the engine's thread. Each choice counts as a request, as in vLLM."""

    def __init__(
        self,
        families: MetricFamilies,
        model_name: str,
        engine: Engine,
        num_arriving: Callable[[], int],
    ) -> None:
        """`num_arriving` counts the sequences that the scheduler has yet to be told of."""
        self._scheduler = scheduler = engine.scheduler
        self._backend = engine.backend
        series = ModelSeries(families, model_name)
        self._counters = {
            name: series.counter(name) for name in (*COUNTERS, *BackendCounters._fields)
        }
        self._histograms = {name: series.histogram(name) for name in HISTOGRAMS}
        self._finished = series.endings("stop", "length", "abort", "error")
        geometry = {
            "block_size": scheduler.limits.block_size,
            "num_gpu_blocks": scheduler.limits.num_blocks.full,
            "enable_prefix_caching": scheduler.limits.enable_prefix_caching,
            "engine": 0,
        }
        info = families.get(Gauge, "vllm:cache_config_info", "The KV cache.", geometry)
        info.labels(**geometry).set(1)

        series.gauge("num_requests_running", lambda: len(scheduler.running))
        series.gauge("num_requests_waiting", lambda: len(scheduler.waiting) + num_arriving())
        series.gauge("kv_cache_usage_perc", lambda: scheduler.cache.usage)
        if (disk := scheduler.cache.disk) is not None:
            series.gauge("kv_disk_cache_bytes", lambda: disk.num_bytes)
            self._counters["kv_disk_cache_unreadable"] = series.counter("kv_disk_cache_unreadable")

        self._totals = self._read_totals()
        self._counters["compilations"].inc(self._totals["compilations"])

    def record_step(self, deltas: list[tuple[OutputProcessor, Delta]]) -> None:
        totals = self._read_totals()
        for name, total in totals.items():
            if growth := total - self._totals[name]:
                if name in self._counters:
                    self._counters[name].inc(growth)
                else:
                    self._histograms[name].observe(growth)
        self._totals = totals

        now = time.monotonic()
        self._counters["generation_tokens"].inc(sum(len(delta.token_ids) for _, delta in deltas))
        for choice, delta in deltas:
            if choice.first_token_at is None:
                choice.first_token_at = now
                self._histograms["time_to_first_token_seconds"].observe(now - choice.arrived_at)
                self._counters["prompt_tokens"].inc(choice.sequence.num_prompt_tokens)
            else:
                self._histograms["inter_token_latency_seconds"].observe(now - choice.last_token_at)
            choice.last_token_at = now
            if delta.finish_reason:
                self.record_end("length" if delta.finish_reason == "length" else "stop")
                self._record_request(choice, choice.first_token_at, now)

    def record_end(self, reason: str, count: int = 1) -> None:
        self._finished[reason].inc(count)

    def _read_totals(self) -> dict[str, int]:
        counters, disk = self._scheduler.counters, self._scheduler.cache.disk
        return {
            "num_preemptions": counters.preemptions,
            "prefix_cache_queries": counters.queried_tokens,
            "prefix_cache_hits": counters.hit_tokens,
            "external_prefix_cache_hits": self._scheduler.cache.prefixes.restored_tokens,
            "spec_decode_num_drafts": counters.drafts,
            "spec_decode_num_draft_tokens": counters.drafted_tokens,
            "spec_decode_num_accepted_tokens": counters.accepted_tokens,
            "iteration_tokens_total": counters.computed_tokens,
            "kv_disk_cache_unreadable": 0 if disk is None else disk.num_unreadable,
            **self._backend.counters()._asdict(),
        }

    def _record_request(self, choice: OutputProcessor, first_token_at: float, now: float) -> None:
        sequence = choice.sequence
        admitted_at = sequence.admitted_at or choice.arrived_at
        values = {
            "e2e_request_latency_seconds": now - choice.arrived_at,
            "request_queue_time_seconds": admitted_at - choice.arrived_at,
            "request_prefill_time_seconds": first_token_at - admitted_at,
            "request_decode_time_seconds": now - first_token_at,
            "request_inference_time_seconds": now - admitted_at,
            "request_prompt_tokens": sequence.num_prompt_tokens,
            "request_generation_tokens": choice.num_output_tokens,
            "request_max_num_generation_tokens": choice.num_output_tokens,
            "request_params_max_tokens": sequence.max_tokens,
            "request_params_n": sequence.params.n,
        }
        if choice.num_output_tokens > 1:
            per_token = (now - first_token_at) / (choice.num_output_tokens - 1)
            values["request_time_per_output_token_seconds"] = per_token
        for name, value in values.items():
            self._histograms[name].observe(value)
