"""Models to start with, and whether each fits this machine."""

import os
import shutil
from typing import NamedTuple

from stoker.checkpoint.hub import cache_root

CONTEXT_TOKENS = 4096  # of the KV cache that a model must have room for

_INT8_BITS, _FOUR_BIT_FILE_BITS = 8.5, 5.5  # that the native back end holds a weight in
_PROCESS_BYTES = 400 * 2**20  # Python, the tokenizer, and a step's activations


class Suggestion(NamedTuple):
    name: str
    use: str
    download_bytes: float
    num_parameters: float
    kv_values: int = 0  # layers x KV heads x head size; an encoder has no cache

    @property
    def memory_bytes(self) -> int:
        """An estimate for a server with the default settings, on a CPU."""
        bits = _FOUR_BIT_FILE_BITS if ":Q4" in self.name else _INT8_BITS
        cache = CONTEXT_TOKENS * self.kv_values * 2 * 2  # keys and values, of 16 bits
        return int(self.num_parameters * bits / 8) + cache + _PROCESS_BYTES

    def lacks(self, free_memory: int, free_disk: float) -> list[str]:
        """Of "memory" and "disk", those that are too small for it."""
        spare = {"memory": free_memory - self.memory_bytes, "disk": free_disk - self.download_bytes}
        return [name for name, count in spare.items() if count < 0]


# None is gated, and all have the Apache 2.0 licence.
SUGGESTIONS = (
    Suggestion("HuggingFaceTB/SmolLM2-360M-Instruct", "chat", 0.727e9, 0.362e9, 32 * 5 * 64),
    Suggestion("ibm-granite/granite-4.0-350m", "chat, tools", 0.712e9, 0.352e9, 28 * 4 * 64),
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", "chat", 3.43e9, 1.71e9, 24 * 32 * 64),
    Suggestion("HuggingFaceTB/SmolLM3-3B", "chat, tools, reasoning", 6.17e9, 3.08e9, 36 * 4 * 128),
    Suggestion(
        "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", "chat, tools", 2.5e9, 4.0e9, 36 * 8 * 128
    ),
    Suggestion("Qwen/Qwen3-8B-GGUF:Q4_K_M", "chat, tools, reasoning", 5.0e9, 8.2e9, 36 * 8 * 128),
    Suggestion(
        "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M",
        "chat, tools",
        18.6e9,
        30.5e9,
        48 * 4 * 128,
    ),
    Suggestion("HuggingFaceTB/SmolVLM-256M-Instruct", "images", 0.517e9, 0.256e9, 30 * 3 * 64),
    Suggestion("sentence-transformers/all-MiniLM-L6-v2", "embeddings", 0.091e9, 0.023e9),
    Suggestion("cross-encoder/ms-marco-MiniLM-L6-v2", "reranking", 0.092e9, 0.023e9),
)


def free_disk() -> int:
    """In bytes, where the Hub's cache is, or will be made."""
    root = cache_root().absolute()
    # os.path, because Path's method raises for a folder that is locked.
    return shutil.disk_usage(next(filter(os.path.exists, (root, *root.parents)))).free
