"""Runs every bucket once, on nothing but padding, so that no request meets a new shape."""

import logging
import time
from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.shapes import Buckets
from stoker.backends.sampling import sample_tokens
from stoker.backends.torch.device_logits import DeviceLogits
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.runner import Runner
from stoker.protocol.errors import StokerError, first_line
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

EMPTY = StepBatch.from_chunks([])

Piece = tuple[str, Callable[[], object]]


def run_pieces(work: list[Piece], device: Device) -> None:
    started_at, free = time.monotonic(), device.free_memory()
    with tqdm(work, "Warming up", unit="bucket", leave=False, disable=None) as bar:
        for number, (name, run) in enumerate(bar, 1):
            began_at = time.monotonic()
            run_piece(name, run, device)
            seconds, left = time.monotonic() - began_at, format_bytes(device.free_memory())
            bar.set_postfix_str(f"{name}, {left} free")
            if bar.disable:
                logger.info("Warmed %s in %.1f s (%d of %d)", name, seconds, number, len(work))
    logger.info(
        "Warmed up %d buckets in %.1f s: %d compilations, %s of memory",
        len(work),
        time.monotonic() - started_at,
        device.compilations(),
        format_bytes(max(free - device.free_memory(), 0)),
    )


def pieces(runner: Runner, buckets: Buckets, device: Device) -> list[Piece]:
    """The largest of each kind first: it fails soonest, and the rest reuse its memory."""

    def run_head(num_rows: int) -> None:
        logits = runner.run_head(EMPTY, num_rows)
        if not device.is_host:
            DeviceLogits(logits, num_rows, None if device.has_int64 else sample_tokens).exercise()

    work: list[Piece] = [
        (f"the bucket of {count} tokens", partial(runner.run_body, EMPTY, count))
        for count in reversed(buckets.tokens)
    ]
    for kind in () if device.has_kernels else ("prompt", "decode"):
        for bucket in reversed(getattr(buckets, kind)):
            run = partial(runner.run_body, EMPTY, buckets.tokens[0], bucket)
            work.append((f"the {kind} bucket {tuple(bucket)}", run))
    if spare := runner.pools.spare_blocks.state:
        work.append(("a copy of state", partial(runner.pools.copy_state, spare, spare)))
    rows = reversed(buckets.rows)
    return work + [(f"the bucket of {count} rows", partial(run_head, count)) for count in rows]


def run_piece(name: str, run: Callable[[], object], device: Device) -> None:
    try:
        with device.computing():
            run()
            device.synchronize()
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise StokerError(
                f"{device.name} ran out of memory in {name}; lower --kv-cache-tokens, "
                "--gpu-memory-utilization, --max-num-batched-tokens or --max-model-len"
            ) from None
        raise StokerError(f"cannot run {name} on {device.name}: {first_line(error)}") from None


def is_out_of_memory(error: BaseException) -> bool:
    """Each device words it in its own way."""
    text = str(error).lower()
    phrases = ("out of memory", "can't allocate memory", "allocation failed")
    return isinstance(error, MemoryError) or any(phrase in text for phrase in phrases)
