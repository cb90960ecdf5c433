"""Shortens SGLang's radix cache hits to where there is recurrent state to go on from."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from stoker.plugins.states import StateCache


def state_id(row: int) -> int:
    """A request keeps its row of the page table until it ends or is retracted. 0 is kept back."""
    return row - 1


def resume_from(states: StateCache) -> None:
    """In the scheduler's process, once the model has loaded."""

    def match(original: Callable[..., Any], request: Any, *args: Any, **options: Any) -> Any:
        result = original(request, *args, **options)
        if options.get("max_prefix_len") is None:  # it only ranks the queue
            return result
        salt = request.cache_salt, request.extra_key  # which holds the adapter's id
        start = states.find(salt, request.full_untruncated_fill_ids, request.prefix_len)
        request.stoker_start = start
        if start.length < request.prefix_len:
            result = original(request, *args, **options | {"max_prefix_len": start.length})
        return result

    def prepare(original: Callable[..., None], batch: Any) -> None:
        original(batch)
        for request, row in zip(batch.reqs, batch.req_pool_indices.tolist(), strict=True):
            if start := vars(request).pop("stoker_start", None):  # None for a later chunk
                states.begin(state_id(row), start)

    hooks: dict[str, Callable[..., Any]] = {
        "sglang.srt.mem_cache.common.match_kv_cache": match,
        "sglang.srt.managers.schedule_batch.ScheduleBatch.prepare_for_extend": prepare,
    }
    for name, hook in hooks.items():
        pkgutil.resolve_name(name)  # SGLang would only log a missing target
        HookRegistry.register(name, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
