"""A language model's metrics."""

import time
from collections.abc import Callable

from stoker.engine.engine import Engine
from stoker.protocol.outputs import Delta
from stoker.runtime.generation.llm_engine import Outcome
from stoker.runtime.generation.output_processor import OutputProcessor
from stoker.runtime.metric_families import HISTOGRAMS, ModelSeries, RunningTotals


class EngineMetrics:
    """Written by the model thread. Each choice counts as a request, as in vLLM."""

    def __init__(
        self, series: ModelSeries, engine: Engine, num_arriving: Callable[[], int]
    ) -> None:
        """`num_arriving` counts the sequences that the engine has yet to be told of."""
        self._stats = stats = engine.stats
        self._prompt_tokens = series.counter("prompt_tokens")
        self._generation_tokens = series.counter("generation_tokens")
        self._histograms = {name: series.histogram(name) for name in HISTOGRAMS}
        self._finished = series.endings("stop", "length", "abort", "error")
        geometry = {
            "block_size": engine.limits.block_size,
            "num_gpu_blocks": engine.limits.num_blocks.full,
            "enable_prefix_caching": engine.limits.enable_prefix_caching,
            "engine": 0,
        }
        series.info("cache_config_info", "The KV cache.", geometry)
        series.gauge("num_requests_running", lambda: stats().num_running)
        series.gauge("num_requests_waiting", lambda: stats().num_waiting + num_arriving())
        series.gauge("kv_cache_usage_perc", lambda: stats().kv_cache_usage)
        if (connector := engine.connector) is not None:
            series.gauge("kv_disk_cache_bytes", lambda: connector.stats().num_bytes)
        self._totals = RunningTotals(series)
        self._num_computed = 0
        self._record_totals()

    def record_step(self, outcomes: list[tuple[OutputProcessor, Outcome]]) -> None:
        self._record_totals()
        deltas = [(choice, delta) for choice, delta in outcomes if isinstance(delta, Delta)]
        if len(deltas) < len(outcomes):
            self.record_end("error", len(outcomes) - len(deltas))
        now = time.monotonic()
        self._generation_tokens.inc(sum(len(delta.token_ids) for _, delta in deltas))
        for choice, delta in deltas:
            if choice.first_token_at is None:
                choice.first_token_at = now
                self._histograms["time_to_first_token_seconds"].observe(now - choice.arrived_at)
                self._prompt_tokens.inc(choice.sequence.num_prompt_tokens)
            else:
                self._histograms["inter_token_latency_seconds"].observe(now - choice.last_token_at)
            choice.last_token_at = now
            if delta.finish_reason:
                self.record_end("length" if delta.finish_reason == "length" else "stop")
                self._record_request(choice, choice.first_token_at, now)

    def record_end(self, reason: str, count: int = 1) -> None:
        self._finished[reason].inc(count)

    def _record_totals(self) -> None:
        stats = self._stats()
        counters = stats.scheduler
        totals = {
            "num_preemptions": counters.preemptions,
            "prefix_cache_queries": counters.queried_tokens,
            "prefix_cache_hits": counters.hit_tokens,
            "external_prefix_cache_hits": counters.loaded_tokens,
            "spec_decode_num_drafts": counters.drafts,
            "spec_decode_num_draft_tokens": counters.drafted_tokens,
            "spec_decode_num_accepted_tokens": counters.accepted_tokens,
            **stats.backend._asdict(),
        }
        if stats.connector is not None:
            totals["kv_disk_cache_unreadable"] = stats.connector.num_failed_loads
        if stats.num_encoded_tiles is not None:
            totals["encoded_image_tiles"] = stats.num_encoded_tiles
        self._totals.update(totals)
        if num_tokens := counters.computed_tokens - self._num_computed:
            self._histograms["iteration_tokens_total"].observe(num_tokens)
            self._num_computed = counters.computed_tokens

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
