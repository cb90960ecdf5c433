"""Units of size for messages, and of time for the latency histograms."""

SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
