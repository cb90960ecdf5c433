"""SGLang's options: those that the plugin chooses, those it refuses, and those it passes on."""

from typing import Any

from stoker.config.engine import EngineConfig
from stoker.plugins.adapters import read_adapter
from stoker.plugins.runner import (
    POOLING,
    Source,
    engine_config,
    gguf_folder,
    open_source,
    refuse_other_models,
)
from stoker.plugins.settings import read_settings
from stoker.plugins.sglang.config import PARSER
from stoker.plugins.sglang.lora import check_targets
from stoker.plugins.startup import (
    refuse,
    refuse_other_quantization,
    refuse_with_state,
    warn_of_unused,
)
from stoker.runtime.generation.adapters import fit_adapter_limits

_CHUNK_TOKENS = 512  # SGLang's default suits a GPU; on a CPU it would stall decoding for seconds

# The values that each option may have. The first is SGLang's default.
_ALLOWED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tp_size", "pp_size", "dp_size", "attn_cp_size", "dcp_size", "nnodes"), (1,)),
    "attention_backend": (None, "torch_native"),
    "cpu_offload_gb": (0,),
    "device": (None, "cpu"),
    "disaggregation_mode": ("null",),
    "json_model_override_args": ("{}",),
    "kv_cache_dtype": ("auto",),
    "load_format": ("auto", "safetensors"),
    "model_checksum": (None,),  # given without a value, it is an empty string
    "model_config_parser": ("auto", "hf"),
    "model_impl": ("auto", "sglang"),
    "sampling_backend": (None, "pytorch"),
}
_UNSUPPORTED = (
    *("enable_lora_overlap_loading", "speculative_algorithm", "dllm_algorithm"),
    *("is_embedding", "enable_multimodal", "enable_mis", "enable_torch_compile", "download_dir"),
    *("enable_return_hidden_states", "return_hidden_states_mode", "enable_return_routed_experts"),
    *("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv", "enable_hisparse"),
    *("enable_unified_memory", "enable_page_major_kv_layout", "enable_memory_saver"),
    *("enable_watermark", "enable_deterministic_inference", "rl_on_policy_target"),
    *("prefill_attention_backend", "decode_attention_backend"),
    # SGLang acts on these as it loads or runs layers of its own, so it would pass over them.
    *("modelopt_quant", "modelopt_checkpoint_restore_path", "modelopt_checkpoint_save_path"),
    *("modelopt_export_path", "quantize_and_serve", "quantization_param_path"),
    *("decrypted_config_file", "training_free_loop"),
    *("enable_return_aux_hidden_states", "enable_return_indexer_topk", "encoder_only"),
)
# These change no answer, so they are put back to their defaults with a warning.
_UNUSED: dict[str, object] = {
    "debug_tensor_dump_output_folder": None,
    "device_lora_eviction_policy": "lru",
    "enable_eplb": False,
    "enable_mfu_metrics": False,  # it would count the one small layer that SGLang is told of
    "enable_paged_experts": False,
    "expert_distribution_recorder_mode": None,
    "forward_hooks": None,
    "kt_weight_path": None,
    "kv_canary": "none",
    "msprobe_dump_config": None,
    "offload_group_size": -1,
    "weight_cache_mode": "off",
}
_INSTEAD = {
    "download_dir": " (set HF_HOME)",
    "is_embedding": f" ({POOLING})",
    "dp_size": " (use `stoker route`)",
    "device": " (set STOKER_DEVICE)",
    "modelopt_quant": " (set STOKER_WEIGHTS)",
    "kv_cache_dtype": " (set STOKER_KV_CACHE_DTYPE)",
}
# Each lets a request start from another's pages, without asking whether there is state for that.
_REUSING = ("radix_cache_backend", "enable_session_radix_cache", "enable_streaming_session")


def _clear_unused(args: Any) -> None:
    given = [name for name, default in _UNUSED.items() if getattr(args, name, default) != default]
    warn_of_unused(dict.fromkeys(map(_flag, given), True))
    for name in given:
        setattr(args, name, _UNUSED[name])


def _refuse_unsupported(args: Any) -> None:
    used = {name: getattr(args, name, None) for name in _UNSUPPORTED}
    used |= {name: getattr(args, name, fine[0]) not in fine for name, fine in _ALLOWED.items()}
    refuse({_flag(name): used[name] for name in used})


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}{_INSTEAD.get(name, '')}"


def _replace_gguf(args: Any) -> None:
    """SGLang's own reading of GGUF knows fewer families, and makes other tokens for some."""
    if (folder := gguf_folder(args.model_path, args.revision)) is None:
        return
    # SGLang takes what follows a colon in a request's model for an adapter's name.
    args.served_model_name = args.served_model_name or args.model_path.replace(":", "-")
    if args.tokenizer_path in (None, args.model_path):
        args.tokenizer_path = folder
    args.model_path = folder
    if args.quantization == "gguf":
        args.quantization = None
    if args.load_format == "gguf":
        args.load_format = "auto"


def choose_options(args: Any) -> None:
    """`args` is what the user asked for, before SGLang has filled anything in."""
    refuse_other_models(args.model_path, args.revision)
    _replace_gguf(args)
    _clear_unused(args)
    _refuse_unsupported(args)
    args.device = "cpu"  # where SGLang's own tensors are, whatever runs the model
    args.attention_backend = "torch_native"  # never called, but it needs no kernels
    args.load_format = "dummy"  # SGLang reads no weights; the model has no parameters to fill
    args.disable_overlap_schedule = True  # a step runs on the scheduler's own thread
    args.model_config_parser = PARSER
    args.sleep_on_idle = True  # or the scheduler spins on a core
    args.chunked_prefill_size = args.chunked_prefill_size or max(_CHUNK_TOKENS, args.page_size or 0)
    args.max_running_requests = args.max_running_requests or EngineConfig.max_num_seqs
    if args.enable_lora is None and args.lora_paths:
        args.enable_lora = True
    source = open_source(translate(args))
    size = source.page_size
    args.page_size = args.page_size or size
    refuse(
        {
            f"--page-size other than a multiple of {size}": args.page_size % size,
            "--mem-fraction-static on this back end (use --max-total-tokens)": (
                args.mem_fraction_static and source.backend != "torch"
            ),
        }
    )
    if args.quantization:
        refuse_other_quantization(args.quantization, source.checkpoint.config)
        args.quantization = None
    if source.is_recurrent:
        refuse_with_state({_flag(name): getattr(args, name, None) for name in _REUSING})
    if args.enable_lora:
        _fit_adapters(args, source)
    args.mem_fraction_static = args.mem_fraction_static or EngineConfig.gpu_memory_utilization
    args.context_length = source.max_model_len


def _fit_adapters(args: Any, source: Source) -> None:
    """Reads those that are given, since the back end's slots are sized before SGLang loads any."""
    given, config = args.lora_paths or [], translate(args)
    pairs = given.items() if isinstance(given, dict) else map(_name_and_path, given)
    adapters = [read_adapter(name, path, config, source.model) for name, path in pairs]
    args.max_lora_rank = fit_adapter_limits(config, source.checkpoint, adapters).max_lora_rank
    args.lora_target_modules = args.lora_target_modules or ["all"]  # SGLang insists on some
    for adapter in adapters:
        check_targets(adapter, args.lora_target_modules)


def _name_and_path(given: Any) -> tuple[str, str]:
    if isinstance(given, str):
        name, _, path = given.partition("=")
        return name, path or name
    if isinstance(given, dict):
        return given["lora_name"], given["lora_path"]
    return given.lora_name, given.lora_path


def translate(args: Any) -> EngineConfig:
    settings = read_settings() | {"max_model_len": args.context_length}
    if args.mem_fraction_static:
        settings["gpu_memory_utilization"] = args.mem_fraction_static
    if args.max_total_tokens:
        settings["kv_cache_tokens"] = args.max_total_tokens
    if (most := args.chunked_prefill_size) <= 0:
        # Unchunked, a prompt is admitted whole even if it is past the budget.
        most = max(args.max_prefill_tokens, args.context_length or 0)
    if args.enable_lora:
        settings |= {"max_loras": args.max_device_loras, "max_lora_rank": args.max_lora_rank}
    settings["enable_lora"] = bool(args.enable_lora)
    settings["enable_prefix_caching"] = not args.disable_radix_cache
    settings["max_num_seqs"] = args.max_running_requests
    settings["max_num_batched_tokens"] = max(most, args.max_running_requests)
    return engine_config(args.model_path, args.revision, **settings)
