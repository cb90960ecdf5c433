"""Fitting the context length and the KV cache to the model and the memory."""

import logging
from dataclasses import dataclass

from stoker.core.backend import Backend
from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.core.units import format_bytes
from stoker.models.ops import Model

logger = logging.getLogger(__name__)

# Of the memory free after loading. The rest is for activations, requests and other programs.
HOST_CACHE_SHARE = 0.5


@dataclass(frozen=True)
class CacheSize:
    num_blocks: int
    max_model_len: int  # one sequence of this length fits


def context_length(config: EngineConfig, model: Model) -> int:
    if (config.max_model_len or 0) > model.max_len:
        raise StokerError(
            f"--max-model-len {config.max_model_len} is more than the {model.max_len} tokens "
            "that this model supports"
        )
    return config.max_model_len or model.default_len


def size_cache(
    config: EngineConfig, backend: Backend, max_model_len: int, memory_share: float = 1
) -> CacheSize:
    def blocks_for(num_tokens: int) -> int:
        return -(-num_tokens // backend.block_size)

    free = backend.free_memory()
    if config.kv_cache_tokens is not None:
        num_blocks = blocks_for(config.kv_cache_tokens)
    else:
        affordable = int(free * backend.cache_share * memory_share) // backend.block_bytes
        num_blocks = min(affordable, config.max_num_seqs * blocks_for(max_model_len))
        num_blocks = max(num_blocks, blocks_for(config.max_model_len or 1))
    capacity = num_blocks * backend.block_size
    num_bytes = num_blocks * backend.block_bytes
    if num_bytes > free:
        raise StokerError(
            f"a KV cache of {capacity} tokens needs {format_bytes(num_bytes)}, but "
            f"{format_bytes(free)} is free; lower --kv-cache-tokens or --max-model-len"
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
