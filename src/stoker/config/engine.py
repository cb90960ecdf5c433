"""The settings of a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from stoker.protocol.errors import StokerError

Dtype = Literal["auto", "float32", "bfloat16", "float16", "f32", "bf16", "f16", "float", "half"]
BucketStrategy = Literal["compact", "exp", "lin", "pad"]
WeightFormat = Literal["int8", "int6", "int5", "int4", "float"]
KVCacheDtype = Literal["auto", "u8", "f16", "bf16", "f32"]
Runner = Literal["auto", "generate", "pooling"]
SchedulingPolicy = Literal["fcfs", "priority"]
PolicyName = Literal["cache-aware", "round-robin", "least-loaded"]

BUILT_IN_BACKENDS = ("auto", "native", "openvino", "torch")
BACKEND_ENTRY_POINTS = "stoker.backends"
DEFAULT_MAX_INDEX_ENTRIES = 10_000_000  # about 2 GB when full
DEFAULT_MAX_LOCAL_PREFILL_TOKENS = 128
MAX_LORAS, MAX_LORA_RANK = 256, 512
DEFAULT_MAX_IMAGES = 100  # an agent sends all of its earlier screenshots again in each turn

_CHOICES = {
    "weights": WeightFormat,
    "kv_cache_dtype": KVCacheDtype,
    "dtype": Dtype,
    "runner": Runner,
    "scheduling_policy": SchedulingPolicy,
    "bucket_strategy": BucketStrategy,
}
_OPTIONAL = ("weights", "bucket_strategy")
_COUNTS = (
    *("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"),
    *("max_loras", "max_lora_rank", "max_cpu_loras"),
)
_DEFAULT_LORAS, _DEFAULT_LORA_RANK = 4, 16


class AdapterLimits(NamedTuple):
    slots: int  # 0: no adapters
    rank: int


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """A setting that is None is chosen from the checkpoint and the machine."""

    model: str = ""
    revision: str | None = None
    chat_template: str | None = None
    # These two take vLLM's parser names. None: the format is detected from the chat template.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    parse_special_tokens: bool = False  # a control token's text in a message becomes that token
    # These three are vLLM's, for models that take images.
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    language_model_only: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None
    mmproj: str | None = None  # a GGUF model's vision tower, as in llama.cpp
    runner: Runner = "auto"
    # These two make a reranker of a language model, as in vLLM.
    convert: Literal["auto", "classify"] = "auto"
    hf_overrides: Mapping[str, Any] | None = None
    auto_truncate: bool = False  # embedders and rerankers cut inputs that are too long
    seed: int | None = None  # for the requests that have none
    generation_config: str = "auto"  # the checkpoint's; "vllm" for no defaults; or a folder
    override_generation_config: Mapping[str, Any] | None = None
    quantization: str | None = None  # vLLM's name for the checkpoint's method
    backend: str = "auto"
    device: str = "auto"
    weights: WeightFormat | None = None  # None: int8, but float on PyTorch, or an export's own
    calibration: bool = True  # of the weights, on the native back end and OpenVINO
    weight_cache_size: float = 32  # GiB of packed weights under `cache_dir`; 0 keeps none
    kv_cache_dtype: KVCacheDtype = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 256
    scheduling_policy: SchedulingPolicy = "fcfs"
    kv_cache_tokens: int | None = None
    state_cache_slots: int | None = None  # for models with recurrent layers
    enable_prefix_caching: bool = True
    kv_disk_cache: str | None = None  # a folder
    kv_disk_cache_size: float = 10  # GiB
    speculation: bool = True  # on the back ends that suit it
    draft_model: str | None = None
    speculative_config: Mapping[str, Any] | None = None  # vLLM's
    cache_dir: str | None = None
    enable_lora: bool = False
    max_loras: int | None = None  # adapters in one step
    max_lora_rank: int | None = None
    max_cpu_loras: int = 64  # adapters in the host's memory
    # The rest are for PyTorch.
    dtype: Dtype = "auto"
    gpu_memory_utilization: float = 0.9
    static_shapes: bool | None = None
    bucket_strategy: BucketStrategy | None = None
    bucket_file: str | None = None
    skip_warmup: bool = False

    @property
    def adapter_limits(self) -> AdapterLimits:
        if not self.enable_lora:
            return AdapterLimits(0, 0)
        return AdapterLimits(
            self.max_loras or _DEFAULT_LORAS, self.max_lora_rank or _DEFAULT_LORA_RANK
        )

    @property
    def max_images(self) -> int:
        """In one prompt. With 0, the vision tower is not loaded."""
        limits = _media_limits(self.limit_mm_per_prompt)
        return 0 if self.language_model_only else limits.get("image", DEFAULT_MAX_IMAGES)

    @property
    def cache_folder(self) -> Path:
        """Holds what is slow to make at a start: packed weights and compiled graphs."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stoker"
        given = self.cache_dir or os.environ.get("STOKER_CACHE_DIR")
        try:
            return Path(given or default).expanduser().absolute()
        except RuntimeError:
            raise StokerError("there is no home folder for a cache; set STOKER_CACHE_DIR") from None

    def __post_init__(self) -> None:
        if self.backend not in BUILT_IN_BACKENDS:
            from importlib.metadata import entry_points

            installed = sorted(entry_points(group=BACKEND_ENTRY_POINTS).names)
            if self.backend not in installed:
                listed = ", ".join([*BUILT_IN_BACKENDS, *installed])
                raise StokerError(f"backend must be one of {listed}, not {self.backend!r}")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in get_args(choices) and (value is not None or name not in _OPTIONAL):
                listed = ", ".join(get_args(choices))
                raise StokerError(f"{name} must be one of {listed}, not {value!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise StokerError(f"{name} must be a positive integer, not {value!r}")
        for name, most in (("max_loras", MAX_LORAS), ("max_lora_rank", MAX_LORA_RANK)):
            if (value := getattr(self, name) or 0) > most:
                raise StokerError(f"{name} must be at most {most}, not {value}")
        if self.seed is not None and type(self.seed) is not int:
            raise StokerError(f"seed must be an integer, not {self.seed!r}")
        if not isinstance(self.override_generation_config, Mapping | None):
            raise StokerError("--override-generation-config must be a JSON object")
        _media_limits(self.limit_mm_per_prompt)
        if not isinstance(self.mm_processor_kwargs, Mapping | None):
            raise StokerError("--mm-processor-kwargs must be a JSON object")
        if not isinstance(self.hf_overrides, Mapping | None):
            raise StokerError("--hf-overrides must be a JSON object")
        if (self.hf_overrides or self.convert != "auto") and self.runner != "pooling":
            raise StokerError(
                "hf_overrides and convert make a reranker, which needs runner pooling"
            )
        if not isinstance(self.speculative_config, Mapping | None):
            raise StokerError("--speculative-config must be a JSON object")
        if (slots := self.state_cache_slots) is not None and (type(slots) is not int or slots < 2):
            raise StokerError(f"state_cache_slots must be at least 2, not {slots!r}")
        if not isinstance(size := self.kv_disk_cache_size, int | float) or not 0 < size < 2**30:
            raise StokerError(f"kv_disk_cache_size must be a positive number of GiB, not {size!r}")
        if not isinstance(size := self.weight_cache_size, int | float) or not 0 <= size < 2**30:
            raise StokerError(f"weight_cache_size must be 0 or more GiB, not {size!r}")
        if self.kv_disk_cache is not None and not self.kv_disk_cache.strip():
            raise StokerError("--kv-disk-cache must name a folder")
        if self.kv_disk_cache is not None and not self.enable_prefix_caching:
            raise StokerError("--kv-disk-cache needs prefix caching")
        if not isinstance(share := self.gpu_memory_utilization, int | float) or not 0 < share <= 1:
            raise StokerError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}"
            )


def _media_limits(given: object) -> dict[str, int]:
    """Video and audio are always refused, which keeps within any limit on them.

    vLLM also takes {"count": 4, "width": 512}, where the rest only guides its memory profiling.
    """
    if not isinstance(given, Mapping | None):
        raise StokerError('--limit-mm-per-prompt must be a JSON object, such as {"image": 4}')
    limits = {}
    for kind, value in (given or {}).items():
        if kind not in ("image", "video", "audio"):
            raise StokerError(f"--limit-mm-per-prompt takes image, video and audio, not {kind!r}")
        count = value.get("count", DEFAULT_MAX_IMAGES) if isinstance(value, Mapping) else value
        if type(count) is not int or count < 0:
            raise StokerError(f"--limit-mm-per-prompt: {kind} must be 0 or more, not {count!r}")
        limits[kind] = count
    return limits
