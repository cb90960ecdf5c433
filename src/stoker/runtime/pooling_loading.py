"""From a config to a warm embedder or reranker."""

import logging
from dataclasses import dataclass, replace

from stoker.backends.base import PerGroup
from stoker.backends.choice import (
    load_backend,
    load_encoder,
    settle_backend,
    settle_encoder_backend,
)
from stoker.backends.sizing import size_cache
from stoker.checkpoint.config import Config
from stoker.checkpoint.sentence_files import Recipe, read_recipe
from stoker.checkpoint.source import Checkpoint
from stoker.checkpoint.tensors import SINGLE_FILE, Tensors, Weight
from stoker.config.engine import EngineConfig
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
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
            self.checkpoint.fetch(f"{dense.folder.name}/{SINGLE_FILE}")
        fetch_checked_weights(self.checkpoint, self.model.weights)


def plan_pooling_model(config: EngineConfig, checkpoint: Checkpoint, task: Task) -> PoolingPlan:
    if checkpoint.is_exported:
        raise StokerError(f"{config.model}: embedders and rerankers are read from safetensors only")
    model_config = Config.read(checkpoint.folder)
    model = describe_pooled_model(model_config, task)
    recipe = _completed(read_recipe(checkpoint, model_config), model, task)
    renderer = Renderer.load(checkpoint.folder, _table(model).shape[0])
    # Files that state no limit have a huge number here.
    stated = recipe.max_len or renderer.tokenizer.config.get("model_max_length")
    limits = (stated, model.max_len, config.max_model_len)
    max_len = min(limit for limit in limits if type(limit) is int and limit > 0)
    settle = settle_encoder_backend if isinstance(model, Encoder) else settle_backend
    config = settle(follow_quantization(config, model_config), checkpoint)
    check_local_weights(checkpoint, model.weights)
    return PoolingPlan(config, checkpoint, task, model, recipe, renderer, max_len)


def load_pooling_model(plan: PoolingPlan) -> PoolingModel:
    config, checkpoint, task, model = plan.config, plan.checkpoint, plan.task, plan.model
    recipe, renderer, max_len = plan.recipe, plan.renderer, plan.max_len
    threads = config.threads or host.usable_cores()
    logger.info("Loading %s with %d threads", config.model, threads)
    head = Head(recipe, _table(model).shape[1])
    stepper: EncoderStepper | DecoderStepper
    try:
        if isinstance(model, Encoder):
            tensors = Tensors(checkpoint.folder)
            tensors.check(model.weights)
            if task == "rerank":
                head.add_layer(tensors, model.classifier[0], "Tanh")
                head.add_layer(tensors, model.classifier[1], "Identity")
            backend = load_encoder(config, checkpoint, tensors, model, max_len, threads)
            backend.warm_up()
            logger.info("Running %s", backend.description)
            stepper = EncoderStepper(backend, model, head)
        else:
            stepper, max_len = _load_decoder(config, checkpoint, model, head, max_len, threads)
    except MemoryError:
        raise StokerError(f"ran out of memory while loading {config.model}") from None
    logger.info(
        "Task: %s, with %s pooling, up to %d tokens", task, "+".join(recipe.pooling), max_len
    )
    names = renderer.tokenizer.config.get("model_input_names") or ["token_type_ids"]
    has_segments = isinstance(model, Encoder) and model.segments.shape[0] > 1
    has_segments &= "token_type_ids" in names
    reader = InputReader(renderer, recipe, max_len, has_segments, config.auto_truncate)
    return PoolingModel(task, reader, stepper, head)


def _table(model: Encoder | Decoder) -> Weight:
    return model.tokens if isinstance(model, Encoder) else model.embedding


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


def _load_decoder(
    config: EngineConfig,
    checkpoint: Checkpoint,
    model: Decoder,
    head: Head,
    max_len: int,
    threads: int,
) -> tuple[DecoderStepper, int]:
    """Also returns the length that fits in its cache."""
    backend = load_backend(config, checkpoint, model, max_len, threads)
    # Nothing stays cached, so it needs room for the longest sequence and a step of short ones.
    step_tokens, max_num_seqs = config.max_num_batched_tokens, config.max_num_seqs
    enough = max_len + step_tokens + max_num_seqs * backend.block_size
    affordable = size_cache(
        replace(config, kv_cache_tokens=None, max_model_len=None), backend, max_len
    )
    num_blocks = min(affordable.num_blocks.full, -(-enough // backend.block_size))
    backend.allocate_cache(PerGroup(num_blocks, num_blocks * bool(backend.block_bytes.window)))
    backend.warm_up()
    logger.info("Running %s", backend.description)
    stepper = DecoderStepper(backend, head, num_blocks, step_tokens, max_num_seqs)
    return stepper, affordable.max_model_len
