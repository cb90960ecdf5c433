"""Stoker: a fast model server for the hardware you already have."""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.compat import install_aliases
from stoker.protocol.errors import RequestError, StokerError
from stoker.version import VERSION as __version__

if TYPE_CHECKING:
    from stoker.async_llm import AsyncLLM
    from stoker.indexer import KVIndexer
    from stoker.llm import (
        LLM,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        LoRARequest,
        RequestOutput,
    )
    from stoker.model_server import ModelServer
    from stoker.protocol.sampling_params import SamplingParams
    from stoker.tensor import register_model

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "KVIndexer",
    "LoRARequest",
    "ModelServer",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StokerError",
    "__version__",
    "register_model",
]

# Imported on first use, so that `import stoker` and `stoker --help` stay quick.
_LAZY = {
    "LLM": "stoker.llm",
    "AsyncLLM": "stoker.async_llm",
    "CompletionOutput": "stoker.llm",
    "EmbeddingOutput": "stoker.llm",
    "EmbeddingRequestOutput": "stoker.llm",
    "KVIndexer": "stoker.indexer",
    "LoRARequest": "stoker.llm",
    "ModelServer": "stoker.model_server",
    "RequestOutput": "stoker.llm",
    "SamplingParams": "stoker.protocol.sampling_params",
    "register_model": "stoker.tensor",
}

install_aliases()


def __getattr__(name: str) -> object:
    if name in ("LLM", "AsyncLLM", "ModelServer", "register_model"):
        import_module("stoker.utils.host").check_platform()
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")
