"""A run's throughput and latency, as JSON and as a table."""

from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from stoker.tools.bench.load import Run
from stoker.tools.bench.workload import Workload

REPORT_VERSION = 1

_LATENCIES = {
    "ttft_ms": "Time to first token (ms)",
    "itl_ms": "Between chunks (ms)",
    "tpot_ms": "Per output token (ms)",
    "e2el_ms": "Whole request (ms)",
}
_STATISTICS = ("mean", "p50", "p90", "p99")


def summarize(run: Run, workload: Workload) -> dict[str, Any]:
    """Failed requests count toward the duration, and toward nothing else."""
    done = [timing for timing in run.timings if timing.error is None]
    input_tokens = sum(timing.prompt_tokens for timing in done)
    output_tokens = sum(timing.output_tokens for timing in done)
    seconds = {
        "ttft_ms": [t.chunk_times[0] - t.sent_at for t in done],
        "itl_ms": [after - before for t in done for before, after in pairwise(t.chunk_times)],
        "tpot_ms": [
            (t.chunk_times[-1] - t.chunk_times[0]) / (t.output_tokens - 1)
            for t in done
            if t.output_tokens > 1
        ],
        "e2el_ms": [t.chunk_times[-1] - t.sent_at for t in done],
    }
    return {
        "version": REPORT_VERSION,
        "model": run.model,
        "workload": asdict(workload),
        "completed": len(done),
        "failed": len(run.timings) - len(done),
        "errors": sorted({timing.error for timing in run.timings if timing.error}),
        "duration_s": run.seconds,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) / run.seconds,
        "input_throughput": input_tokens / run.seconds,
        "output_throughput": output_tokens / run.seconds,
        **{name: _statistics(values) for name, values in seconds.items()},
    }


def tables(report: dict[str, Any]) -> list[Table]:
    totals = Table("Completed", "Failed", "Seconds", "Requests/s", "Input tok/s", "Output tok/s")
    totals.title = Text(report["model"])  # as Text, brackets in a name are no markup
    rates = ("duration_s", "request_throughput", "input_throughput", "output_throughput")
    totals.add_row(
        str(report["completed"]), str(report["failed"]), *(f"{report[key]:.2f}" for key in rates)
    )
    latencies = Table("Latency", *_STATISTICS)
    for name, label in _LATENCIES.items():
        if report[name] is not None:
            latencies.add_row(label, *(f"{report[name][key]:.1f}" for key in _STATISTICS))
    return [totals, latencies]


def _statistics(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = [np.mean(seconds), *np.percentile(seconds, [50, 90, 99])]
    return {name: 1000 * float(value) for name, value in zip(_STATISTICS, values, strict=True)}
