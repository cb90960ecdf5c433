"""From a config to a warm engine."""

import logging
from dataclasses import dataclass
from random import Random

from stoker.backends.base import Backend
from stoker.backends.choice import load_backend, settle_backend
from stoker.backends.logits import max_logprob_rows
from stoker.backends.sizing import cache_bytes, context_length, longest_window, size_cache
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.generation import GenerationDefaults
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.engine.engine import Engine
from stoker.engine.limits import SchedulerLimits
from stoker.models import describe_model
from stoker.models.ops import Model
from stoker.protocol.errors import StokerError
from stoker.runtime.disk_cache import open_disk_tier
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.generation.seeding import SeededAdmission
from stoker.runtime.weight_checks import (
    check_local_weights,
    fetch_checked_weights,
    follow_quantization,
)
from stoker.text.renderer import PromptOptions, Renderer
from stoker.utils import host
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LanguagePlan:
    """A model that has passed every check that needs no download of its weights."""

    config: EngineConfig
    checkpoint: Checkpoint
    model: Model
    max_model_len: int
    renderer: Renderer
    defaults: GenerationDefaults

    def fetch_weights(self) -> None:
        fetch_checked_weights(self.checkpoint, self.model)


def load_text_engine(config: EngineConfig) -> LLMEngine:
    if config.runner == "pooling":
        raise StokerError("embedders and rerankers run only in `stoker serve`")
    plan = plan_language_model(config, locate(config.model, config.revision))
    plan.fetch_weights()
    return load_language_model(plan)


def plan_language_model(config: EngineConfig, checkpoint: Checkpoint) -> LanguagePlan:
    model_config = checkpoint.config
    model = describe_model(model_config)
    max_model_len = context_length(config, model)
    options = PromptOptions(
        parse_special_tokens=config.parse_special_tokens,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
    )
    renderer = Renderer.load(
        checkpoint.tokenizer_folder, model.vocab_size, config.chat_template, options
    )
    defaults = GenerationDefaults.read(
        checkpoint, model.vocab_size, renderer.tokenizer.eos_token_id
    ).with_choices(config.generation_config, config.override_generation_config or {})
    config = settle_backend(follow_quantization(config, model_config), checkpoint)
    check_local_weights(checkpoint, model)
    return LanguagePlan(config, checkpoint, model, max_model_len, renderer, defaults)


def load_language_model(plan: LanguagePlan, memory_share: float = 1) -> LLMEngine:
    return start_engine(plan, load_weights(plan), memory_share)


def load_weights(plan: LanguagePlan) -> Backend:
    config = plan.config
    threads = config.threads or host.usable_cores()
    why = "as asked" if config.threads else "one for each core that this process may use"
    logger.info("Loading %s with %d threads (%s)", config.model, threads, why)
    return load_backend(config, plan.checkpoint, plan.model, plan.max_model_len, threads)


def start_engine(plan: LanguagePlan, backend: Backend, memory_share: float = 1) -> LLMEngine:
    """Sizes and allocates the KV cache, and warms up.

    `memory_share` scales the cache in memory and on disk, for a process with several models.
    """
    config, checkpoint, model = plan.config, plan.checkpoint, plan.model
    max_model_len, defaults = plan.max_model_len, plan.defaults
    try:
        cache = size_cache(config, backend, max_model_len, memory_share, longest_window(model))
        backend.allocate_cache(cache.num_blocks, commit=config.kv_cache_tokens is not None)
    except MemoryError:
        raise StokerError(f"ran out of memory while loading {config.model}") from None
    backend.warm_up()
    logger.info("Running %s", backend.description)
    num_blocks = cache.num_blocks.full
    if backend.block_bytes.window and not backend.block_bytes.full:
        num_blocks = cache.num_blocks.window
    logger.info(
        "KV cache: %d tokens (%s, %s); context length: %d",
        num_blocks * backend.block_size,
        format_bytes(cache_bytes(cache.num_blocks, backend)),
        "as asked" if config.kv_cache_tokens else "sized from free memory, taken as it fills",
        cache.max_model_len,
    )
    max_num_seqs = config.max_num_seqs
    if states := cache.num_blocks.state:
        max_num_seqs = min(max_num_seqs, states // 2)
        size = format_bytes(backend.block_bytes.state)
        logger.info("Recurrent states: %d of %s, of which %d may run", states, size, max_num_seqs)
    if max_num_seqs >= config.max_num_batched_tokens:
        logger.warning(
            "Decoding can take a whole step and hold prompts up; raise --max-num-batched-tokens "
            "(%d) well above --max-num-seqs (%d)",
            config.max_num_batched_tokens,
            max_num_seqs,
        )
    if defaults.sampling:
        logger.info("Default sampling: %s", defaults.sampling)

    limits = SchedulerLimits(
        block_size=backend.block_size,
        num_blocks=cache.num_blocks,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_scored_tokens=max_logprob_rows(model.vocab_size),
        enable_prefix_caching=config.enable_prefix_caching,
        window=longest_window(model),
        is_priority_strict=config.scheduling_policy == "priority",
    )
    disk = open_disk_tier(config, checkpoint, backend, max_model_len, memory_share)
    engine = Engine(backend, limits, config.speculation and backend.suits_speculation, disk)
    parts = plan.renderer, defaults, cache.max_model_len
    if config.seed is None:
        return LLMEngine(engine, InputProcessor(*parts))
    return LLMEngine(engine, SeededAdmission(*parts, random=Random(config.seed)))
