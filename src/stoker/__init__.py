"""Stoker: a fast model server for the hardware you already have."""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.core.errors import RequestError, StokerError
from stoker.core.version import VERSION as __version__

if TYPE_CHECKING:
    from stoker.api.indexer import KVIndexer
    from stoker.api.llm import LLM, CompletionOutput, RequestOutput
    from stoker.api.tensor_models import ModelServer, register_model
    from stoker.core.sampling import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "KVIndexer",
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
    "LLM": "stoker.api.llm",
    "CompletionOutput": "stoker.api.llm",
    "KVIndexer": "stoker.api.indexer",
    "ModelServer": "stoker.api.tensor_models",
    "RequestOutput": "stoker.api.llm",
    "SamplingParams": "stoker.core.sampling",
    "register_model": "stoker.api.tensor_models",
}


def __getattr__(name: str) -> object:
    if name in ("LLM", "ModelServer", "register_model"):
        import_module("stoker.host").check_platform()
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")
