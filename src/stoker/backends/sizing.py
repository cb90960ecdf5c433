"""Fitting the context length and the KV cache to the model and the memory."""

import logging
from dataclasses import dataclass
from operator import mul

from stoker.backends.base import Backend, PerGroup
from stoker.config.engine import EngineConfig
from stoker.models.ops import Model
from stoker.protocol.errors import StokerError
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)

_TOKENS_FOR_A_STATE = 256  # of --kv-cache-tokens
# Where no layer sees all tokens, full-attention blocks hold only names. So many for a window block.
_NAMES_FOR_A_WINDOW_BLOCK = 8


@dataclass(frozen=True)
class CacheSize:
    num_blocks: PerGroup
    max_model_len: int  # one sequence of this length fits


def context_length(config: EngineConfig, model: Model) -> int:
    if (config.max_model_len or 0) > model.max_len:
        raise StokerError(
            f"--max-model-len {config.max_model_len} is more than the {model.max_len} tokens "
            "that this model supports"
        )
    return config.max_model_len or model.default_len


def longest_window(model: Model) -> int:
    return max((spec.window or 0 for spec in model.cache_specs), default=0)


def cache_bytes(num_blocks: PerGroup, backend: Backend) -> int:
    return sum(map(mul, num_blocks, backend.block_bytes))


def size_cache(
    config: EngineConfig,
    backend: Backend,
    max_model_len: int,
    memory_share: float = 1,
    window: int = 0,
    promised_bytes: int = 0,
    free_bytes: int | None = None,
) -> CacheSize:
    """With no `window`, the caller frees no block early, so it gets as many of both groups.

    `promised_bytes` of the free memory are for other caches, which are yet to be allocated.
    `free_bytes` stands in for the free memory, where a budget sets it.
    """
    free = backend.free_memory() if free_bytes is None else free_bytes
    share = backend.cache_share * memory_share
    states = _count_states(config, backend, int(free * share))
    state_bytes = states * backend.block_bytes.state
    # Slots that were asked for may take more than the whole share.
    budget = int(
        (free - state_bytes) * share if config.state_cache_slots else free * share - state_bytes
    )
    num_blocks = PerGroup(*_count_blocks(config, backend, max_model_len, budget, window), states)
    capacity = num_blocks.full * backend.block_size
    if (num_bytes := cache_bytes(num_blocks, backend)) > (free := max(free - promised_bytes, 0)):
        flags = "--state-cache-slots, " * bool(states) + "--kv-cache-tokens or --max-model-len"
        raise StokerError(
            f"a KV cache of {capacity} tokens needs {format_bytes(num_bytes)}, but "
            f"{format_bytes(free)} is free; lower {flags}"
        )
    if capacity < max_model_len:
        if config.max_model_len is not None:
            raise StokerError(
                f"--max-model-len {max_model_len} does not fit in a KV cache of {capacity} tokens; "
                "lower it or raise --kv-cache-tokens"
            )
        logger.warning(
            "The context is limited to the KV cache's %d tokens; the model allows %d",
            capacity,
            max_model_len,
        )
    return CacheSize(num_blocks, min(max_model_len, capacity))


def allocate_and_warm_up(
    config: EngineConfig, backend: Backend, num_blocks: PerGroup, commit: bool = False
) -> None:
    try:
        backend.allocate_cache(num_blocks, commit=commit)
    except MemoryError:
        raise StokerError(f"ran out of memory while loading {config.model}") from None
    backend.warm_up()
    logger.info("Running %s", backend.description)


def _count_states(config: EngineConfig, backend: Backend, budget: int) -> int:
    if not backend.block_bytes.state:
        return 0
    if config.state_cache_slots is not None:
        return config.state_cache_slots
    most = min(budget // 2 // backend.block_bytes.state, max(4 * config.max_num_seqs, 64))
    if config.kv_cache_tokens is not None:
        most = min(most, max(config.kv_cache_tokens // _TOKENS_FOR_A_STATE, 8))
    return max(most, 2)


def _count_blocks(
    config: EngineConfig, backend: Backend, max_model_len: int, budget: int, window: int
) -> tuple[int, int]:
    """Full-attention blocks, and window blocks."""

    def blocks_for(num_tokens: int) -> int:
        return -(-num_tokens // backend.block_size)

    full_bytes, window_bytes, _ = backend.block_bytes
    context = blocks_for(max_model_len)
    most = config.max_num_seqs * context
    is_sliding = 0 < window < max_model_len
    one_window = blocks_for(window) + 2
    # For each sequence's window and as many cached ones, and for a step's new tokens.
    enough = 2 * config.max_num_seqs * one_window + blocks_for(config.max_num_batched_tokens)
    if config.kv_cache_tokens is not None:
        full = blocks_for(config.kv_cache_tokens)
        if not is_sliding:
            return full, full * bool(window_bytes)
        if not full_bytes:
            return min(full, max(most, enough)), min(full, enough)
        affordable = (budget - full * full_bytes) // window_bytes
        return full, min(full, enough, max(affordable, one_window))
    asked = blocks_for(config.max_model_len or 1)
    even = min(budget // max(full_bytes + window_bytes, 1), most)
    if not is_sliding or max(even, asked) < one_window:
        return max(even, asked), max(even, asked) * bool(window_bytes)
    # Up to half of the memory goes to one long context before windows have their share.
    reserved = max(min(context * full_bytes, budget // 2), asked * full_bytes)
    windows = max(min(even, enough, (budget - reserved) // window_bytes), one_window)
    if not full_bytes:
        return min(max(windows * _NAMES_FOR_A_WINDOW_BLOCK, context), most), windows
    return max(min((budget - windows * window_bytes) // full_bytes, most), asked), windows
