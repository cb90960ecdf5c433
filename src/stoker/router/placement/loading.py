"""Chooses the one worker that is to load a model which no eligible worker has loaded."""

import time
from collections.abc import Sequence
from zlib import crc32

from stoker.router.fleet.worker import Worker

# For which a choice stands on the router's own word, until the worker's status shows the load.
_CLAIM_SECONDS = 5


def prefer_loaded(workers: Sequence[Worker], model: str) -> list[Worker]:
    """Those that have the model loaded, or else the one that is to load it."""
    loaded = [worker for worker in workers if worker.has_loaded(model)]
    return loaded if loaded or not workers else [choose_to_load(workers, model)]


def choose_to_load(workers: Sequence[Worker], model: str) -> Worker:
    """One that is loading it already, then one that need unload nothing, then the least busy.

    Equal workers are ranked by a hash, so that several routers agree.
    """
    now = time.monotonic()

    def cost(worker: Worker) -> tuple[float, ...]:
        status = worker.last_status.on_demand
        claims = {name for name, at in worker.claimed_at.items() if now - at < _CLAIM_SECONDS}
        awaited = {*claims, *(status.awaited if status else ())}
        others = [name for name in awaited if name != model and not worker.has_loaded(name)]
        num_free = (status.num_free_slots if status else 0) - len(others)
        loads = [target.load for target in worker.targets]
        work = sum(each.num_sequences + each.num_other_sequences for each in loads)
        work += sum(each.num_requests for each in worker.in_flight.values())
        claimed_at = worker.claimed_at[model] if model in claims else 0
        rank = crc32(f"{worker.url} {model}".encode())
        return model not in awaited, -claimed_at, num_free <= 0, len(others), work, -num_free, rank

    chosen = min(workers, key=cost)
    chosen.claimed_at[model] = now
    return chosen
