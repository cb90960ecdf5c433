"""Shortens vLLM's prefix cache hits to where there is recurrent state to go on from."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from stoker.plugins.states import Progress, StateCache


def scheduler_for(states: StateCache, starts: dict[str, Progress]) -> type:
    """Each step leaves its new requests' `starts` for the worker, which is in the same process."""

    class StateAwareScheduler(Scheduler):
        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            starts.clear()
            return super().schedule(*args, **kwargs)

        def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            blocks, num_cached, *rest = super()._get_local_prefix_cache_hit(
                request, *args, **kwargs
            )
            salt = request.cache_salt, request.lora_request and request.lora_request.lora_path
            start = starts[request.request_id] = states.find(
                salt, request.all_token_ids, num_cached
            )
            blocks = self.kv_cache_manager.truncate_computed_blocks(blocks, start.length)
            return blocks, start.length, *rest

    return StateAwareScheduler
