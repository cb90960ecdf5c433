"""Builds an embedder's or a reranker's engine around its loaded weights."""

import logging
from dataclasses import replace

from stoker.backends.base import Backend, PerGroup
from stoker.backends.sizing import allocate_and_warm_up, longest_window, size_cache
from stoker.engine.engine import Engine
from stoker.engine.limits import SchedulerLimits
from stoker.models.encoder import Encoder
from stoker.models.loader import open_tensors
from stoker.runtime.model_plan import PoolingPlan
from stoker.runtime.pooling.head import PoolerHead
from stoker.runtime.pooling.inputs import PoolingInputProcessor
from stoker.runtime.pooling.worker import PoolingModel

logger = logging.getLogger(__name__)


def start_pooling_model(plan: PoolingPlan, backend: Backend) -> PoolingModel:
    model, recipe = plan.model, plan.recipe
    head = PoolerHead(recipe, model.output_size)
    has_segments = False
    if isinstance(model, Encoder):
        if plan.task == "rerank":
            tensors = open_tensors(model, plan.checkpoint)
            head.add_layer(tensors, model.classifier[0], "Tanh")
            head.add_layer(tensors, model.classifier[1], "Identity")
            plan.checkpoint.release_tensors()
        names = plan.renderer.tokenizer.config.get("model_input_names") or ["token_type_ids"]
        has_segments = model.segments.shape[0] > 1 and "token_type_ids" in names
    limits, max_len = (_encoder_limits if model.is_encoder else _decoder_limits)(plan, backend)
    allocate_and_warm_up(plan.config, backend, limits.num_blocks)
    pooling = "+".join(recipe.pooling)
    logger.info("Task: %s, with %s pooling, up to %d tokens", plan.task, pooling, max_len)
    auto_truncate = plan.config.auto_truncate
    inputs = PoolingInputProcessor(plan.renderer, recipe, max_len, has_segments, auto_truncate)
    return PoolingModel(Engine(backend, limits), inputs, head)


def _encoder_limits(plan: PoolingPlan, backend: Backend) -> tuple[SchedulerLimits, int]:
    """An encoder has no cache. Each sequence of a step holds one block, which has no bytes."""
    limits = SchedulerLimits(
        block_size=plan.max_model_len + 1,
        num_blocks=PerGroup(backend.step_tokens),
        max_num_seqs=backend.step_tokens,
        max_num_batched_tokens=backend.step_tokens,
        enable_prefix_caching=False,
        enable_chunked_prefill=False,
    )
    return limits, plan.max_model_len


def _decoder_limits(plan: PoolingPlan, backend: Backend) -> tuple[SchedulerLimits, int]:
    """Also returns the longest input that fits in the cache."""
    config, size = plan.config, backend.block_size
    automatic = replace(config, kv_cache_tokens=None, max_model_len=None)
    affordable = size_cache(automatic, backend, plan.max_model_len)
    # Nothing stays cached, so it needs room for the longest input and a step of short ones.
    enough = plan.max_model_len + config.max_num_batched_tokens + config.max_num_seqs * size
    num_blocks = min(affordable.num_blocks.full, -(-enough // size))
    limits = SchedulerLimits(
        block_size=size,
        num_blocks=PerGroup(num_blocks, num_blocks * bool(backend.block_bytes.window)),
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        enable_prefix_caching=False,
        window=longest_window(plan.model),
    )
    return limits, affordable.max_model_len
