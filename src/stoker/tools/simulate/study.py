"""Runs each policy on the same traffic, and reports the runs as JSON and as a table."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from stoker.config.engine import PolicyName
from stoker.protocol.errors import StokerError
from stoker.tools.simulate.fleet import Outcome, SimulatedFleet
from stoker.tools.simulate.network import Network
from stoker.tools.simulate.traffic import Arrival, TracedRequest, arrivals_of, ideal_hits
from stoker.tools.simulate.worker import Hardware

REPORT_VERSION = 1


@dataclass(frozen=True)
class Study:
    hardware: Hardware
    num_workers: int
    num_prompt_tokens: int
    seconds: float  # over which the requests arrive
    pooled_hit_rate: float  # of one ideal cache as large as all of the workers'
    outcomes: dict[PolicyName, Outcome]
    network: Network | None = None  # None: no blocks move

    def summary(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "simulated": True,
            "workers": self.num_workers,
            **asdict(self.hardware),
            "network": asdict(self.network) if self.network else None,
            "seconds": self.seconds,
            "pooled_hit_rate": self.pooled_hit_rate,
            "policies": {name: self._summary(each) for name, each in self.outcomes.items()},
        }

    def _summary(self, outcome: Outcome) -> dict[str, Any]:
        hit_rate = outcome.hit_tokens / self.num_prompt_tokens
        capacity = self.num_workers * self.hardware.prefill_speed * self.seconds
        link_speed = self.network.bytes_per_second if self.network else 0
        sendable = self.num_workers * link_speed * self.seconds
        ttft = np.array(outcome.ttft_seconds)
        return {
            "requests": len(ttft),
            "hit_rate": hit_rate,
            "share_of_pooled": hit_rate / self.pooled_hit_rate if self.pooled_hit_rate else None,
            "utilization": sum(outcome.computed_tokens) / capacity if capacity else None,
            "moved_tokens": outcome.moved_tokens,
            "moved_share": outcome.moved_tokens / self.num_prompt_tokens,
            "network_bytes": outcome.network_bytes,
            "network_utilization": outcome.network_bytes / sendable if sendable else None,
            "ttft_s": {
                "mean": float(ttft.mean()),
                **{f"p{rank}": float(np.percentile(ttft, rank)) for rank in (50, 90, 99)},
            },
        }


def run_study(
    trace: Sequence[TracedRequest],
    num_workers: int,
    hardware: Hardware,
    policies: Sequence[PolicyName],
    utilization: float | None,
    on_arrival: Callable[[], object] = lambda: None,
    network: Network | None = None,
) -> Study:
    """Time is stretched to give `utilization` under round-robin; None keeps the trace's own.

    That load is without transfer, so that runs with and without a `network` get the same arrivals.
    """
    size = hardware.block_size
    arrivals = arrivals_of(trace, size)
    longest = max(arrival.num_prompt_tokens + arrival.num_output_tokens for arrival in arrivals)
    if longest > hardware.cache_tokens // size * size:
        raise StokerError(
            f"the longest request has {longest} tokens, which do not fit in a cache of "
            f"{hardware.cache_tokens} in blocks of {size}; raise --kv-cache-tokens"
        )
    if utilization is not None and arrivals[-1].seconds:
        stretch = (
            _busy_seconds(arrivals, num_workers, hardware) / utilization / arrivals[-1].seconds
        )
        arrivals = [arrival._replace(seconds=arrival.seconds * stretch) for arrival in arrivals]
    num_prompt_tokens = sum(arrival.num_prompt_tokens for arrival in arrivals)
    pooled_hits = ideal_hits(arrivals, size, num_workers * hardware.cache_tokens)
    outcomes = {
        policy: SimulatedFleet(num_workers, hardware, policy, network).run(arrivals, on_arrival)
        for policy in policies
    }
    pooled_hit_rate = pooled_hits / num_prompt_tokens
    return Study(
        hardware,
        num_workers,
        num_prompt_tokens,
        arrivals[-1].seconds,
        pooled_hit_rate,
        outcomes,
        network,
    )


def title(study: Study) -> str:
    fleet = f"{study.num_workers} workers of {study.hardware.cache_tokens:,} cached tokens"
    return f"Simulated: {fleet}{', with KV transfer' if study.network else ''}"


def table(study: Study) -> Table:
    caption = f"One pooled cache of the same total size hits {study.pooled_hit_rate:.1%}."
    policies = study.summary()["policies"]
    for policy, figures in policies.items() if study.network else ():
        caption += f"\n{policy} moves {figures['moved_share']:.1%} of prompt tokens"
        use = figures["network_utilization"]
        caption += "." if use is None else f", on {use:.1%} of the network."
    result = Table(title=title(study), caption=caption, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    result.add_column("Policy", no_wrap=True)
    for name in ("Hit rate", "Of pooled", "Load", "TTFT mean", "p50", "p90", "p99"):
        result.add_column(name, justify="right")
    for policy, figures in policies.items():
        shares = (figures[key] for key in ("hit_rate", "share_of_pooled", "utilization"))
        result.add_row(
            policy,
            *("-" if share is None else f"{share:.1%}" for share in shares),
            *(f"{seconds:.2f}s" for seconds in figures["ttft_s"].values()),
        )
    return result


def _busy_seconds(arrivals: Sequence[Arrival], num_workers: int, hardware: Hardware) -> float:
    """A worker's seconds of compute under round-robin, whose hits hardly depend on timing."""
    num_tokens = sum(each.num_prompt_tokens + each.num_output_tokens - 1 for each in arrivals)
    for first in range(num_workers):
        share = arrivals[first::num_workers]
        num_tokens -= ideal_hits(share, hardware.block_size, hardware.cache_tokens)
    return num_tokens / num_workers / hardware.prefill_speed
