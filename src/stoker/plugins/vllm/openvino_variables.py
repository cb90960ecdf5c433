"""vllm-openvino's variables, in Stoker's terms."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.plugins.settings import read_settings, read_switch
from stoker.protocol.errors import StokerError

_DEVICE = "VLLM_OPENVINO_DEVICE"
_SPACE = "VLLM_OPENVINO_KVCACHE_SPACE"
_QUANTIZED = "VLLM_OPENVINO_ENABLE_QUANTIZED_WEIGHTS"
# The second is the older name.
_PRECISIONS = ("VLLM_OPENVINO_KV_CACHE_PRECISION", "VLLM_OPENVINO_CPU_KV_CACHE_PRECISION")
VARIABLES = (_DEVICE, _SPACE, _QUANTIZED, *_PRECISIONS)

_CACHE_DTYPES = {name: name for name in ("u8", "f16", "bf16", "f32")}
_CACHE_DTYPES |= {"i8": "u8", "fp16": "f16", "fp32": "f32"}


class Settings(NamedTuple):
    engine: dict[str, Any]  # fields of EngineConfig
    cache_bytes: int | None = None


def read_vllm_settings(is_exported: bool, environment: Mapping[str, str] = os.environ) -> Settings:
    """They count only with STOKER_BACKEND=openvino, and Stoker's own variables win."""
    own = read_settings(environment)
    if own.get("backend") != "openvino":
        return Settings(own)
    given = {name: text for name in VARIABLES if (text := environment.get(name, "").strip())}
    theirs = {"device": given.get(_DEVICE, "auto")}
    # There too, an export keeps the weights that it has.
    if _QUANTIZED in given and not is_exported:
        theirs["weights"] = "int8" if read_switch(_QUANTIZED, given[_QUANTIZED]) else "float"
    for name in filter(given.__contains__, _PRECISIONS):
        if given[name] not in _CACHE_DTYPES:
            listed = ", ".join(_CACHE_DTYPES)
            raise StokerError(f"{name} must be one of {listed}, not {given[name]!r}")
        theirs.setdefault("kv_cache_dtype", _CACHE_DTYPES[given[name]])
    if not (space := given.get(_SPACE, "0")).isdecimal():
        raise StokerError(f"{_SPACE} must be a whole number of GiB, not {space!r}")
    cache_bytes = 0 if "kv_cache_tokens" in own else int(space) << 30
    return Settings(theirs | own, cache_bytes or None)
