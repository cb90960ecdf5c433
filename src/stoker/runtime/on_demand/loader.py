"""Loads and frees one model at a time, within the memory budget, while the others serve."""

import asyncio
import ctypes
import gc
import logging
import os
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from prometheus_client import Counter, Histogram

from stoker.backends.memory import free_host_memory
from stoker.checkpoint.hub import offline
from stoker.config.engine import EngineConfig
from stoker.config.on_demand import OnDemandConfig
from stoker.protocol.errors import StokerError, first_line
from stoker.runtime.footprint import Footprint, estimate_weights, footprint_of
from stoker.runtime.generation.loader import start_llm_engine
from stoker.runtime.loader import LLMWeights, load_llm, load_weights, size_caches, start_worker
from stoker.runtime.lora_modules import plan_lora_modules
from stoker.runtime.model_plan import LLMPlan, ModelPlan, PoolingPlan, plan_model
from stoker.runtime.on_demand.catalog import Entry
from stoker.runtime.on_demand.residency import AbandonedError, MakeRoom
from stoker.runtime.pooling.loader import start_pooling_model
from stoker.runtime.worker import ModelWorker, WorkerContext
from stoker.utils.units import SECONDS_BUCKETS, format_bytes

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BUDGET_SHARE = 0.9  # of the free memory. The rest is for tokenizers, activations and requests.
_ENOUGH_CONTEXT = 32768  # tokens, for which a cache may take more than its equal share
_COLLECT_PAUSES = (0.005, 0.02, 0.1, 0)  # seconds, for the last responses to let go of a model


def plan_entry(entry: Entry) -> ModelPlan:
    """From what is on disk: no request may start a download."""
    source = entry.config.model
    place = next(filter(os.path.lexists, (source, source.rpartition(":")[0])), None)
    if place and not entry.is_configured:
        raise StokerError(  # `locate` would open that, and the operator has not named it
            f"the server's working folder has its own {place}; start it in another folder, or "
            "name the model under `models` in the config file"
        )
    with offline():
        (plan,) = plan_lora_modules([plan_model(entry.config)], [[entry.name]], entry.adapters)
        plan.fetch_weights()
    return plan


class ModelLoader:
    """A Loader. It has one thread, so each load reuses the malloc arena of the one before."""

    def __init__(self, config: OnDemandConfig, context: WorkerContext, shares_events: bool) -> None:
        self.reserved_bytes = 0  # of the free memory, which the named models' caches may yet take
        self._config = config
        self._context = context
        self._shares_events = shares_events
        self._thread = ThreadPoolExecutor(1, "stoker-load")
        self._budget = 0
        get = context.metrics.get
        text = "Loading a model on demand, with any wait for another to make way."
        self._seconds = get(
            Histogram, "stoker_model_load_seconds", text, (), buckets=SECONDS_BUCKETS
        )
        self._failures = get(Counter, "stoker_model_load_failures", "Loads that failed.", ())

    async def load(self, entry: Entry, make_room: MakeRoom) -> ModelWorker:
        began_at = time.monotonic()
        try:
            worker = await self._load(entry, make_room)
        except Exception as error:
            self._failures.inc(not isinstance(error, AbandonedError))
            # After the traceback has let go of whatever was loaded by then.
            asyncio.get_running_loop().call_later(
                _COLLECT_PAUSES[-2], self._thread.submit, _collect
            )
            raise
        self._thread.submit(_trim)  # what reading the tokenizer and calibrating have left
        self._seconds.observe(seconds := time.monotonic() - began_at)
        size = format_bytes(sum(worker.footprint))
        logger.info("Loaded %s in %.1f s; it takes up to %s", entry.name, seconds, size)
        return worker

    async def unload(self, take: Callable[[], ModelWorker]) -> None:
        worker = take()
        await asyncio.wrap_future(self._context.thread.remove(worker))
        worker.remove_metrics()
        await asyncio.to_thread(worker.release)
        is_alive = weakref.ref(worker)
        del worker
        for pause in _COLLECT_PAUSES:
            await asyncio.to_thread(_collect)
            if is_alive() is None:
                return
            await asyncio.sleep(pause)

    async def _load(self, entry: Entry, make_room: MakeRoom) -> ModelWorker:
        """A model that cannot be planned, or can never fit, makes no other unload."""
        plan = await self._run(partial(plan_entry, entry))
        budget, estimate = self._current_budget(), estimate_weights(plan)
        is_accelerated = _may_use_accelerator(plan.config)
        if estimate >= budget and not is_accelerated:
            raise StokerError(
                f"its weights need about {format_bytes(estimate)}, but the memory budget is "
                f"{format_bytes(budget)}; see --memory-budget and --weights"
            )

        def fits(total: int, untaken: int, others: list[Footprint]) -> bool:
            if is_accelerated:  # its cache takes most of the device, as a named model's does
                return not any(each.accelerator_bytes for each in others)
            promised = sum(each.host_bytes for each in others)
            return promised + total <= budget and untaken <= free_host_memory()

        await make_room(partial(fits, estimate, estimate))
        if isinstance(plan, PoolingPlan):
            return await self._run(partial(self._start_pooling, entry, plan))
        assert isinstance(plan, LLMPlan)
        weights = await self._run(partial(load_llm, plan))
        if weights.backend.accelerator:
            return await self._run(partial(self._start_llm, entry, weights, 1, None))
        # From the budget and not from what is free, so that the context length does not depend on
        # which other models happen to be loaded.
        held = footprint_of(plan, weights.backend).host_bytes
        room = max(budget - held, 0)
        share = self._cache_share(weights, room)
        cache_bytes = size_caches(weights, share, free_bytes=room).num_bytes
        await make_room(partial(fits, held + cache_bytes, cache_bytes))
        if cache_bytes > (free := free_host_memory()):  # other programs have taken it since
            room = free
        return await self._run(partial(self._start_llm, entry, weights, share, room))

    def _current_budget(self) -> int:
        if (given := self._config.memory_budget) is not None:
            return int(given * 2**30)
        # It only grows, as when another program ends. What is loaded makes the free memory less.
        free = free_host_memory() - self.reserved_bytes
        self._budget = max(self._budget, int(free * _BUDGET_SHARE))
        return self._budget

    def _cache_share(self, weights: LLMWeights, room: int) -> float:
        """Of what a named model's cache would take: an equal part, or what one context needs."""
        backends = [weights.backend, *([weights.draft.backend] if weights.draft else [])]
        length = min(weights.plan.max_model_len, _ENOUGH_CONTEXT)
        needed = 0
        for backend in backends:
            full, window, state = backend.block_bytes
            # States take up to half of a cache.
            needed += (length // backend.block_size + 2) * (full + window) * (2 if state else 1)
        most = max(room * weights.backend.cache_share, 1)
        return min(max(needed / most, 1 / self._config.max_loaded_models), 1)

    def _start_pooling(self, entry: Entry, plan: PoolingPlan) -> ModelWorker:
        model = start_pooling_model(plan, load_weights(plan))
        return start_worker(plan, model, [entry.name], self._context)

    def _start_llm(
        self, entry: Entry, weights: LLMWeights, share: float, room: int | None
    ) -> ModelWorker:
        plan, backend, _, tower = weights
        cache, draft, _ = size_caches(weights, share, free_bytes=room)
        disk_share = 1 / self._config.max_loaded_models
        llm = start_llm_engine(plan, backend, cache, disk_share, draft, tower)
        return start_worker(plan, llm, [entry.name], self._context, None, self._shares_events)

    async def _run(self, work: Callable[[], T]) -> T:
        def run() -> T:
            try:
                with offline():
                    return work()
            except Exception:
                raise
            except BaseException as error:  # a panic in a Rust library, which would end the loop
                raise RuntimeError(first_line(error)) from error

        return await asyncio.wrap_future(self._thread.submit(run))


def _may_use_accelerator(config: EngineConfig) -> bool:
    device = config.device.lower()
    if device == "auto" and config.backend == "torch":
        from stoker.backends.torch.devices import visible_accelerator

        return visible_accelerator() is not None
    return device not in ("auto", "cpu")


def _collect() -> None:
    """An engine is full of cycles."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    _trim()


def _trim() -> None:
    """glibc keeps freed memory until it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
