"""A study as a table and as a plot."""

from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from stoker.core.errors import StokerError, first_line
from stoker.simulation.study import Study


def _title(study: Study) -> str:
    return (
        f"Simulated: {study.num_workers} workers of {study.hardware.cache_tokens:,} cached tokens"
    )


def table(study: Study) -> Table:
    caption = f"One pooled cache of the same total size hits {study.pooled_hit_rate:.1%}."
    result = Table(title=_title(study), caption=caption, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    result.add_column("Policy", no_wrap=True)
    for name in ("Hit rate", "Of pooled", "Load", "TTFT mean", "p50", "p90", "p99"):
        result.add_column(name, justify="right")
    for policy, figures in study.summary()["policies"].items():
        shares = (figures[key] for key in ("hit_rate", "share_of_pooled", "utilization"))
        result.add_row(
            policy,
            *("-" if share is None else f"{share:.1%}" for share in shares),
            *(f"{seconds:.2f}s" for seconds in figures["ttft_s"].values()),
        )
    return result


def save_plot(study: Study, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 3.4), layout="constrained")
    latency, hits = figure.subplots(1, 2, width_ratios=[3, 2])
    ranks = np.linspace(0, 100, 401)
    for policy, outcome in study.outcomes.items():
        (line,) = latency.plot(np.percentile(outcome.ttft_seconds, ranks), ranks, label=policy)
        rate = 100 * outcome.hit_tokens / study.num_prompt_tokens
        hits.bar_label(hits.bar(policy, rate, color=line.get_color()), fmt="%.1f")
    latency.set(xscale="log", xlabel="Time to first token (s)", ylabel="Requests (%)")
    latency.legend(frameon=False)
    pooled = 100 * study.pooled_hit_rate
    hits.axhline(pooled, color="grey", linestyle="--", label="one pooled cache")
    hits.set(ylabel="Prompt tokens cached (%)", ylim=(0, 1.3 * pooled + 1))
    hits.legend(frameon=False, loc="upper right")
    figure.suptitle(_title(study))
    try:
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(path)
    except (OSError, ValueError) as error:
        raise StokerError(f"cannot write {path}: {first_line(error)}") from None
