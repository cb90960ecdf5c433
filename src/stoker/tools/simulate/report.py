"""A study as a table."""

from rich import box
from rich.table import Table

from stoker.tools.simulate.study import Study


def title(study: Study) -> str:
    return (
        f"Simulated: {study.num_workers} workers of {study.hardware.cache_tokens:,} cached tokens"
    )


def table(study: Study) -> Table:
    caption = f"One pooled cache of the same total size hits {study.pooled_hit_rate:.1%}."
    result = Table(title=title(study), caption=caption, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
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
