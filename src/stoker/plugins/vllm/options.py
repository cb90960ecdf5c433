"""vLLM's options: those that the plugin passes on, those it chooses, and those it refuses."""

from dataclasses import replace
from typing import Any

from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.plugins.runner import POOLING, engine_config, gguf_folder, open_source, read_config
from stoker.plugins.startup import (
    refuse,
    refuse_other_quantization,
    refuse_with_state,
    warn_of_unused,
)
from stoker.plugins.vllm.openvino_variables import read_vllm_settings

WORKER = "stoker.plugins.vllm.worker.StokerWorker"


def translate(config: Any) -> tuple[EngineConfig, int | None]:
    """Also gives the KV cache's size in bytes, if it was asked for in bytes."""
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    engine = engine_config(
        model.model,
        model.revision,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        gpu_memory_utilization=cache.gpu_memory_utilization or EngineConfig.gpu_memory_utilization,
        max_model_len=model.max_model_len if (model.original_max_model_len or 0) > 0 else None,
        enable_prefix_caching=bool(cache.enable_prefix_caching),
    )
    if lora := config.lora_config:
        limits = {"max_loras": lora.max_loras, "max_lora_rank": lora.max_lora_rank}
        engine = replace(engine, enable_lora=True, **limits)
    checkpoint = locate(engine.model, engine.revision, mmproj=False)
    settings = read_vllm_settings(checkpoint.is_exported)
    engine = replace(engine, **settings.engine)
    if cache.num_gpu_blocks_override:
        num_tokens = cache.num_gpu_blocks_override * cache.block_size
        return replace(engine, kv_cache_tokens=num_tokens), None
    return engine, cache.kv_cache_memory_bytes or settings.cache_bytes


def replace_gguf(args: Any) -> None:
    """`args` is vLLM's `EngineArgs`, before any config is made of them."""
    if (folder := gguf_folder(args.model, args.revision)) is None:
        return
    args.served_model_name = args.served_model_name or args.model
    if args.tokenizer == args.model:
        args.tokenizer = None
    args.model = folder
    if args.quantization == "gguf":
        args.quantization = None
    if args.load_format == "gguf":
        args.load_format = "auto"


def hide_quantization(model: Any) -> None:
    """Stands in for a check in which vLLM would look for GPU kernels to read the checkpoint."""
    if model.quantization:
        refuse_other_quantization(model.quantization, read_config(model.model, model.revision))
    model.quantization = model.model_arch_config.quantization_config = None
    for config in model.hf_config, model.hf_text_config:
        vars(config).pop("quantization_config", None)


def choose_options(config: Any) -> None:
    model, cache = config.model_config, config.cache_config
    _refuse_unsupported(config)
    source = open_source(translate(config)[0])
    size = source.page_size
    if not cache.user_specified_block_size:
        cache.block_size = size
    refuse(
        {
            f"--block-size other than a multiple of {size}": cache.block_size % size,
            "--prefix-match-unit": cache.prefix_match_unit not in (None, cache.block_size),
            "--gpu-memory-utilization on this back end (use --kv-cache-memory-bytes)": (
                cache.gpu_memory_utilization and source.backend != "torch"
            ),
        }
    )
    # For these two, the worker and the scheduler share objects.
    is_apart = config.parallel_config.distributed_executor_backend not in (None, "uni")
    refuse({"--distributed-executor-backend with --enable-lora": is_apart and config.lora_config})
    if source.is_recurrent:
        is_replaced = cache.enable_prefix_caching and config.scheduler_config.scheduler_cls
        refuse_with_state(
            {"--distributed-executor-backend": is_apart, "--scheduler-cls": is_replaced}
        )
    model.max_model_len = min(model.max_model_len, source.max_model_len)
    if model.original_max_model_len is None:
        model.original_max_model_len = -1  # vLLM then shortens the context to fit the cache
    config.parallel_config.worker_cls = WORKER
    # A step runs on the scheduler's own thread, so there is nothing to overlap.
    config.scheduler_config.async_scheduling = False


def _refuse_unsupported(config: Any) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    offload, lora = config.offload_config, config.lora_config
    warn_of_unused(
        {
            "--profiler-config": config.profiler_config.profiler,
            "--offload-group-size": offload.prefetch.offload_group_size,
        }
    )
    refuse(
        {
            "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
            "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            "--data-parallel-size (use `stoker route`)": parallel.data_parallel_size > 1,
            "--worker-cls": parallel.worker_cls != "auto",
            "--lora-target-modules": lora and lora.target_modules,
            "--enable-lora-embedding-modules": lora and lora.enable_embedding_modules,
            "--enable-tower-connector-lora": lora and lora.enable_tower_connector_lora,
            "--default-mm-loras": lora and lora.default_mm_loras,
            "--speculative-config": config.speculative_config,
            "--kv-transfer-config": config.kv_transfer_config,
            "--ec-transfer-config": config.ec_transfer_config,
            "--mm-encoder-only": config.is_mm_encoder_only,
            "--weight-transfer-config": config.weight_transfer_config,
            "--diffusion-config": config.diffusion_config,
            "--watermark-config": config.watermark_config,
            "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
            "--cpu-offload-gb": offload.uva.cpu_offload_gb,
            "--load-format": config.load_config.load_format not in ("auto", "hf", "safetensors"),
            "--download-dir (set HF_HOME)": config.load_config.download_dir,
            f"{POOLING} (--runner pooling)": model.runner_type != "generate",
            "--quantization-config (set STOKER_WEIGHTS)": model.quantization_config,
            "--model-impl": model.model_impl not in ("auto", "vllm"),
            "--model-class-overrides": model.model_class_overrides,
            "--hf-overrides": model.hf_overrides,
            "--hf-config-path": model.hf_config_path,
            "--disable-sliding-window": model.disable_sliding_window and model.get_sliding_window(),
            "--logits-processors": model.logits_processors,
            "--logprobs-mode": model.logprobs_mode != "raw_logprobs",
            "--masked-token-ids": model.masked_token_ids,
            "--return-sampling-mask": model.return_sampling_mask,
            "--enable-prompt-embeds": model.enable_prompt_embeds,
            "--kv-cache-dtype (set STOKER_KV_CACHE_DTYPE)": cache.cache_dtype != "auto",
            "--kv-offloading-size": cache.kv_offloading_size,
        }
    )
