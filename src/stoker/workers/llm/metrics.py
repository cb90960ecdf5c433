"""Prometheus metrics under vLLM's names and labels, which dashboards and routers already read."""

import time
from collections.abc import Callable

from prometheus_client import Counter, Gauge, Histogram

from stoker.core.outputs import Delta
from stoker.core.units import SECONDS_BUCKETS
from stoker.engine.engine import Engine
from stoker.workers.llm.choice import Choice
from stoker.workers.metric_families import MetricFamilies

LABELS = ("model_name", "engine")
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

GAUGES = {
    "num_requests_running": "Sequences that hold KV blocks.",
    "num_requests_waiting": "Sequences in the queue.",
    "kv_cache_usage_perc": "Share of KV blocks that running sequences hold, from 0 to 1.",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Generated tokens.",
    "num_preemptions": "Times that a sequence gave up its blocks.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "external_prefix_cache_hits": "Prompt tokens read from the disk tier.",
    "spec_decode_num_drafts": "Drafts that were checked.",
    "spec_decode_num_draft_tokens": "Tokens in those drafts.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were right.",
}
BACKEND_COUNTERS = {
    "compilations": "Graphs that the back end has compiled or captured, warm-up included.",
    "padding_tokens": "Tokens computed only to fill a bucket.",
    "padding_attention_blocks": "KV blocks attended to only to fill a bucket.",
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


def rejection_counter(families: MetricFamilies, model_name: str) -> Counter:
    text = "Requests that got 429 because the queue was full."
    return families.get(Counter, "stoker_rejected_requests", text, LABELS).labels(model_name, "0")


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
        labels = (model_name, "0")
        gauges = {
            name: families.get(Gauge, f"vllm:{name}", text, LABELS).labels(*labels)
            for name, text in GAUGES.items()
        }
        self._counters = {
            name: families.get(Counter, f"vllm:{name}", text, LABELS).labels(*labels)
            for name, text in COUNTERS.items()
        } | {
            name: families.get(Counter, f"stoker_{name}", text, LABELS).labels(*labels)
            for name, text in BACKEND_COUNTERS.items()
        }
        self._histograms = {
            name: families.get(
                Histogram,
                f"vllm:{name}",
                text,
                LABELS,
                buckets=SECONDS_BUCKETS if name.endswith("_seconds") else _TOKENS,
            ).labels(*labels)
            for name, text in HISTOGRAMS.items()
        }
        finished = families.get(
            Counter,
            "vllm:request_success",
            "Requests that ended, by reason.",
            (*LABELS, "finished_reason"),
        )
        self._finished = {
            reason: finished.labels(*labels, reason)
            for reason in ("stop", "length", "abort", "error")
        }
        geometry = {
            "block_size": scheduler.limits.block_size,
            "num_gpu_blocks": scheduler.limits.num_blocks.full,
            "enable_prefix_caching": scheduler.limits.enable_prefix_caching,
            "engine": 0,
        }
        info = families.get(Gauge, "vllm:cache_config_info", "The KV cache.", geometry)
        info.labels(**geometry).set(1)

        # Read when scraped, so they are current in the middle of a long step too.
        gauges["num_requests_running"].set_function(lambda: len(scheduler.running))
        gauges["kv_cache_usage_perc"].set_function(lambda: scheduler.cache.usage)
        gauges["num_requests_waiting"].set_function(lambda: len(scheduler.waiting) + num_arriving())
        if (disk := scheduler.cache.disk) is not None:
            size = families.get(
                Gauge, "stoker_kv_disk_cache_bytes", "The disk tier's size.", LABELS
            )
            size.labels(*labels).set_function(lambda: disk.num_bytes)
            name, text = "kv_disk_cache_unreadable", "Entries on disk that were damaged or gone."
            self._counters[name] = families.get(Counter, f"stoker_{name}", text, LABELS).labels(
                *labels
            )
        self._totals = self._read_totals()
        self._counters["compilations"].inc(self._totals["compilations"])

    def record_step(self, deltas: list[tuple[Choice, Delta]]) -> None:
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

    def _record_request(self, choice: Choice, first_token_at: float, now: float) -> None:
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
