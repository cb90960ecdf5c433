"""Builds a pooling model's engine around its loaded weights."""

import logging
from dataclasses import replace

import numpy as np

from stoker.backends.base import Backend, PerGroup
from stoker.backends.sizing import allocate_and_warm_up, longest_window, size_cache
from stoker.checkpoint.weights import Weight
from stoker.engine.engine import Engine
from stoker.engine.limits import SchedulerLimits
from stoker.models import describe_decoder
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
from stoker.models.encoder_heads import ClassifierHead
from stoker.models.loader import open_tensors, with_stored_head
from stoker.models.ops import Linear
from stoker.runtime.model_plan import PoolingPlan
from stoker.runtime.pooling.head import PoolerHead
from stoker.runtime.pooling.inputs import PoolingInputProcessor
from stoker.runtime.pooling.worker import PoolingModel

logger = logging.getLogger(__name__)

# Of a reranker with recurrent layers. Each is megabytes, and half of them may run.
_NUM_STATES = 16


def start_pooling_model(plan: PoolingPlan, backend: Backend) -> PoolingModel:
    model, recipe = plan.model, plan.recipe
    head = PoolerHead(recipe, model.output_size, plan.classes)
    if plan.scorer and plan.scorer.token_ids and isinstance(model, Decoder):
        _add_logit_score(head, plan, model, plan.scorer.token_ids)
    elif plan.classifier:
        _add_classifier(head, plan, plan.classifier)
    plan.checkpoint.release_tensors()
    has_segments = False
    if isinstance(model, Encoder):
        names = plan.renderer.tokenizer.config.get("model_input_names") or ["token_type_ids"]
        num_segments = model.segments.shape[0] if model.segments else 0
        has_segments = num_segments > 1 and "token_type_ids" in names
    limits, max_len = (_encoder_limits if model.is_encoder else _decoder_limits)(plan, backend)
    allocate_and_warm_up(plan.config, backend, limits.num_blocks)
    pooling = "+".join(recipe.pooling)
    logger.info("Task: %s, with %s pooling, up to %d tokens", plan.task, pooling, max_len)
    inputs = PoolingInputProcessor(
        plan.renderer, recipe, max_len, has_segments, plan.config.auto_truncate, plan.scorer
    )
    return PoolingModel(Engine(backend, limits), inputs, head)


def _add_classifier(head: PoolerHead, plan: PoolingPlan, classifier: ClassifierHead) -> None:
    tensors = open_tensors(plan.model, plan.checkpoint)
    for layer in classifier.layers:
        matrix = layer.linear.weight
        # Some decoders' `score` has a bias, though their config does not say so.
        if matrix.name == "score.weight" and "score.bias" in tensors:
            layer = layer._replace(linear=Linear(matrix, Weight("score.bias", matrix.shape[:1])))
        head.add_layer(tensors, layer)


def _add_logit_score(
    head: PoolerHead, plan: PoolingPlan, model: Decoder, token_ids: tuple[int, ...]
) -> None:
    """Only the rows of the LM head that make the score are read, and they are never quantised."""
    tensors = open_tensors(model, plan.checkpoint)
    whole = with_stored_head(describe_decoder(plan.checkpoint.config), plan.checkpoint)
    assert isinstance(whole, Decoder) and whole.head is not None
    tensors.check([whole.head])
    rows = np.concatenate([tensors.read(whole.head.rows(each, 1)) for each in token_ids])
    head.add_logit_score(rows, model.logit_scale, model.logit_cap)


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
    slots = config.state_cache_slots or _NUM_STATES
    automatic = replace(config, kv_cache_tokens=None, max_model_len=None, state_cache_slots=slots)
    affordable = size_cache(automatic, backend, plan.max_model_len)
    # No request reads another's blocks, so it needs only the longest input and a step of others.
    enough = plan.max_model_len + config.max_num_batched_tokens + config.max_num_seqs * size
    num_blocks = min(affordable.num_blocks.full, -(-enough // size))
    states = affordable.num_blocks.state
    limits = SchedulerLimits(
        block_size=size,
        num_blocks=PerGroup(num_blocks, num_blocks * bool(backend.block_bytes.window), states),
        max_num_seqs=min(config.max_num_seqs, states // 2) if states else config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        # Only a scorer's last token is read, and its inputs tend to begin with the same prompt.
        enable_prefix_caching=config.enable_prefix_caching and plan.scorer is not None,
        window=longest_window(plan.model),
    )
    return limits, affordable.max_model_len
