"""From a config to a warm embedder or reranker."""

import logging
from dataclasses import dataclass, replace

from stoker.backends.base import Backend, PerGroup
from stoker.backends.choice import (
    load_backend,
    settle_backend,
)
from stoker.backends.sizing import size_cache
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.sentence_files import Recipe, read_recipe
from stoker.config.engine import EngineConfig
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
from stoker.models.loader import open_tensors
from stoker.models.pooling import describe_pooled_model
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task
from stoker.runtime.pooling.head import Head
from stoker.runtime.pooling.inputs import InputReader
from stoker.runtime.pooling.steppers import DecoderStepper, EncoderStepper
from stoker.runtime.pooling.worker import PoolingModel
from stoker.runtime.weight_checks import (
    check_local_weights,
    fetch_checked_weights,
    follow_quantization,
)
from stoker.text.renderer import Renderer
from stoker.utils import host

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolingPlan:
    """A model that has passed every check that needs no download of its weights."""

    config: EngineConfig
    checkpoint: Checkpoint
    task: Task
    model: Encoder | Decoder
    recipe: Recipe
    renderer: Renderer
    max_len: int

    def fetch_weights(self) -> None:
        for dense in self.recipe.dense:
            dense.fetch_weights()
        fetch_checked_weights(self.checkpoint, self.model)


def plan_pooling_model(config: EngineConfig, checkpoint: Checkpoint, task: Task) -> PoolingPlan:
    if checkpoint.is_exported:
        raise StokerError(f"{config.model}: embedders and rerankers are read from safetensors only")
    model_config = checkpoint.config
    model = describe_pooled_model(model_config, task)
    recipe = _completed(read_recipe(checkpoint), model, task)
    renderer = Renderer.load(checkpoint.tokenizer_folder, model.vocab_size)
    # Files that state no limit have a huge number here.
    stated = recipe.max_len or renderer.tokenizer.config.get("model_max_length")
    limits = (stated, model.max_len, config.max_model_len)
    max_len = min(limit for limit in limits if type(limit) is int and limit > 0)
    config = settle_backend(follow_quantization(config, model_config), checkpoint, model.is_encoder)
    check_local_weights(checkpoint, model)
    return PoolingPlan(config, checkpoint, task, model, recipe, renderer, max_len)


def load_pooling_model(plan: PoolingPlan) -> PoolingModel:
    return start_pooling_model(plan, *load_pooling_weights(plan))


def load_pooling_weights(plan: PoolingPlan) -> tuple[Backend, Head]:
    config, model = plan.config, plan.model
    threads = config.threads or host.usable_cores()
    logger.info("Loading %s with %d threads", config.model, threads)
    head = Head(plan.recipe, model.output_size)
    if isinstance(model, Encoder) and plan.task == "rerank":
        tensors = open_tensors(model, plan.checkpoint)
        head.add_layer(tensors, model.classifier[0], "Tanh")
        head.add_layer(tensors, model.classifier[1], "Identity")
    return load_backend(config, plan.checkpoint, model, plan.max_len, threads), head


def start_pooling_model(plan: PoolingPlan, backend: Backend, head: Head) -> PoolingModel:
    """Sizes and allocates a decoder's KV cache, and warms up."""
    config, task, model = plan.config, plan.task, plan.model
    recipe, renderer, max_len = plan.recipe, plan.renderer, plan.max_len
    stepper: EncoderStepper | DecoderStepper = EncoderStepper(backend, head)
    try:
        if not model.is_encoder:
            stepper, max_len = _allocate_decoder(config, backend, head, max_len)
    except MemoryError:
        raise StokerError(f"ran out of memory while loading {config.model}") from None
    backend.warm_up()
    logger.info("Running %s", backend.description)
    logger.info(
        "Task: %s, with %s pooling, up to %d tokens", task, "+".join(recipe.pooling), max_len
    )
    names = renderer.tokenizer.config.get("model_input_names") or ["token_type_ids"]
    has_segments = isinstance(model, Encoder) and model.segments.shape[0] > 1
    has_segments &= "token_type_ids" in names
    reader = InputReader(renderer, recipe, max_len, has_segments, config.auto_truncate)
    return PoolingModel(task, reader, stepper, head)


def _completed(recipe: Recipe, model: Encoder | Decoder, task: Task) -> Recipe:
    """With the usual pooling, where the files state none."""
    if task == "rerank":
        if recipe.pooling:
            raise StokerError("a sequence classifier with a Pooling module is not supported")
        return replace(recipe, pooling=("cls",))
    if recipe.pooling:
        return recipe
    if isinstance(model, Encoder):
        return replace(recipe, pooling=("mean",))
    return replace(recipe, pooling=("lasttoken",), normalizes=True)


def _allocate_decoder(
    config: EngineConfig, backend: Backend, head: Head, max_len: int
) -> tuple[DecoderStepper, int]:
    """Also returns the length that fits in its cache."""
    # Nothing stays cached, so it needs room for the longest sequence and a step of short ones.
    step_tokens, max_num_seqs = config.max_num_batched_tokens, config.max_num_seqs
    enough = max_len + step_tokens + max_num_seqs * backend.block_size
    affordable = size_cache(
        replace(config, kv_cache_tokens=None, max_model_len=None), backend, max_len
    )
    num_blocks = min(affordable.num_blocks.full, -(-enough // backend.block_size))
    backend.allocate_cache(PerGroup(num_blocks, num_blocks * bool(backend.block_bytes.window)))
    stepper = DecoderStepper(backend, head, num_blocks, step_tokens, max_num_seqs)
    return stepper, affordable.max_model_len
