"""The settings of one served model, and the names that flags choose among."""

from dataclasses import dataclass
from typing import Literal, get_args

from stoker.core.errors import StokerError

BackendName = Literal["auto", "native", "openvino"]
WeightFormat = Literal["int8", "int4", "float"]
KVCacheDtype = Literal["auto", "u8", "f16", "bf16", "f32"]
PolicyName = Literal["cache-aware", "round-robin", "least-loaded"]

DEFAULT_MAX_INDEX_ENTRIES = 10_000_000  # about 2 GB when full

_CHOICES = {"backend": BackendName, "weights": WeightFormat, "kv_cache_dtype": KVCacheDtype}
_COUNTS = ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None means: decide from the checkpoint and the machine."""

    model: str
    revision: str | None = None
    chat_template: str | None = None
    backend: BackendName = "auto"
    device: str = "auto"
    weights: WeightFormat | None = None  # int8, or an exported folder's own
    kv_cache_dtype: KVCacheDtype = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 256
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    speculation: bool = True  # where it cannot change the output

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in get_args(choices) and (name, value) != ("weights", None):
                listed = ", ".join(get_args(choices))
                raise StokerError(f"{name} must be one of {listed}, not {value!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise StokerError(f"{name} must be a positive integer, not {value!r}")
