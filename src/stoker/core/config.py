"""The settings of a model and of a server."""

from dataclasses import dataclass
from typing import Literal, get_args

from stoker.core.errors import StokerError

BackendName = Literal["auto", "native", "openvino", "torch"]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "f32", "bf16", "f16", "float", "half"]
BucketStrategy = Literal["compact", "exp", "lin", "pad"]
WeightFormat = Literal["int8", "int4", "float"]
KVCacheDtype = Literal["auto", "u8", "f16", "bf16", "f32"]
PolicyName = Literal["cache-aware", "round-robin", "least-loaded"]

DEFAULT_MAX_INDEX_ENTRIES = 10_000_000  # about 2 GB when full

_CHOICES = {
    "backend": BackendName,
    "weights": WeightFormat,
    "kv_cache_dtype": KVCacheDtype,
    "dtype": Dtype,
    "bucket_strategy": BucketStrategy,
}
_OPTIONAL = ("weights", "bucket_strategy")
_COUNTS = ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None means: decide from the checkpoint and the machine."""

    model: str = ""
    revision: str | None = None
    chat_template: str | None = None
    backend: BackendName = "auto"
    device: str = "auto"
    weights: WeightFormat | None = None  # int8; float on PyTorch; an exported folder's own
    kv_cache_dtype: KVCacheDtype = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 256
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    speculation: bool = True  # on the back ends that suit it
    # The rest are for PyTorch.
    dtype: Dtype = "auto"
    gpu_memory_utilization: float = 0.9
    static_shapes: bool | None = None
    bucket_strategy: BucketStrategy | None = None
    bucket_file: str | None = None
    skip_warmup: bool = False
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in get_args(choices) and (value is not None or name not in _OPTIONAL):
                listed = ", ".join(get_args(choices))
                raise StokerError(f"{name} must be one of {listed}, not {value!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise StokerError(f"{name} must be a positive integer, not {value!r}")
        if not isinstance(share := self.gpu_memory_utilization, int | float) or not 0 < share <= 1:
            raise StokerError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}"
            )


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    api_keys: tuple[str, ...] = ()
    # A worker joins `router` with the admin key. A router admits the workers that have it.
    router: str | None = None
    admin_key: str | None = None
    advertise_url: str | None = None

    def __post_init__(self) -> None:
        # HTTP strips a header's outer whitespace, so a key that kept it could never match.
        object.__setattr__(self, "api_keys", tuple(key.strip() for key in self.api_keys))
        if not self.host.strip() or not all(self.api_keys):
            raise StokerError("--host, --api-key and STOKER_API_KEY must not be empty")
        for port in (self.port, self.grpc_port or 0):
            if not isinstance(port, int) or not 0 <= port <= 65535:
                raise StokerError(f"a port must be from 0 to 65535, not {port!r}")
        if self.admin_key is not None:
            object.__setattr__(self, "admin_key", key := self.admin_key.strip())
            if not (key and key.isascii() and key.isprintable()):
                raise StokerError("the admin key must be printable ASCII, and not empty")
        elif self.router is not None:
            raise StokerError("joining a router needs its admin key; set STOKER_ADMIN_KEY")
