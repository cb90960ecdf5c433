"""Builds a language model's engine around its loaded weights, with a proposer and a connector."""

import logging
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from stoker.backends.base import Backend, Chunk, StepBatch
from stoker.backends.logits import max_logprob_rows
from stoker.backends.sizing import CacheSize, allocate_and_warm_up, cache_bytes, longest_window
from stoker.backends.towers import LoadedTower
from stoker.engine.engine import Engine
from stoker.engine.image_encoder import CACHE_BYTES, ImageEncoder
from stoker.engine.kv_cache.connectors.base import KVConnector
from stoker.engine.kv_cache.connectors.disk.connector import DiskConnector
from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder
from stoker.engine.limits import SchedulerLimits
from stoker.protocol.kv_events.events import CacheGroup
from stoker.runtime.generation.adapters import AdapterReader
from stoker.runtime.generation.drafting import Draft, make_proposer
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.model_plan import LLMPlan
from stoker.utils.units import format_bytes

logger = logging.getLogger(__name__)


def start_llm_engine(
    plan: LLMPlan,
    backend: Backend,
    cache: CacheSize,
    disk_share: float = 1,
    draft: Draft | None = None,
    tower: LoadedTower | None = None,
) -> LLMEngine:
    """`disk_share` is this model's part of `--kv-disk-cache-size`."""
    config = plan.config
    reader = AdapterReader(config, plan.model, plan.renderer, backend)
    for adapter in filter(None, (plan.own_adapter, *plan.adapters)):
        reader.check(adapter)
    allocate_and_warm_up(config, backend, cache.num_blocks, config.kv_cache_tokens is not None)
    limits = _scheduler_limits(plan, backend, cache)
    if plan.defaults.sampling:
        logger.info("Default sampling: %s", plan.defaults.sampling)
    proposer, connector = None, _open_connector(plan, backend, disk_share)
    if drafting := plan.speculation:
        busy = drafting.disable_by_batch_size
        limits = replace(
            limits,
            max_draft_tokens=drafting.num_speculative_tokens,
            max_drafting_seqs=busy and busy - 1,
        )
        proposer = make_proposer(drafting, backend, limits, plan.model.vocab_size, draft)
    inputs = InputProcessor(
        plan.renderer, plan.defaults, cache.max_model_len, config.seed, plan.model
    )
    encoder = None
    if tower:
        encoder = ImageEncoder(
            tower, plan.model, CACHE_BYTES * config.enable_prefix_caching, backend.block_size
        )
    return LLMEngine(
        Engine(backend, limits, proposer, connector, encoder), inputs, reader, plan.own_adapter
    )


def _scheduler_limits(plan: LLMPlan, backend: Backend, cache: CacheSize) -> SchedulerLimits:
    config, num_blocks = plan.config, cache.num_blocks
    has_only_windows = backend.block_bytes.window and not backend.block_bytes.full
    logger.info(
        "KV cache: %d tokens (%s, %s); context length: %d",
        (num_blocks.window if has_only_windows else num_blocks.full) * backend.block_size,
        format_bytes(cache_bytes(num_blocks, backend)),
        "as asked" if config.kv_cache_tokens else "sized from free memory, taken as it fills",
        cache.max_model_len,
    )
    max_num_seqs = config.max_num_seqs
    if states := num_blocks.state:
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
    return SchedulerLimits(
        block_size=backend.block_size,
        num_blocks=num_blocks,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_logprob_tokens=max_logprob_rows(plan.model.vocab_size),
        enable_prefix_caching=config.enable_prefix_caching,
        window=longest_window(plan.model),
        is_priority_strict=config.scheduling_policy == "priority",
        max_loras=config.adapter_limits.slots,
    )


def _open_connector(plan: LLMPlan, backend: Backend, share: float) -> KVConnector | None:
    config = plan.config
    if config.kv_disk_cache is None:
        return None
    identity = _kv_identity(plan, backend, getattr(backend, "cache_identity", backend.description))
    folder = EntryFolder(Path(config.kv_disk_cache).expanduser(), identity)
    max_bytes = int(config.kv_disk_cache_size * 2**30 * share)
    disk = DiskConnector(folder, max_bytes, backend.block_bytes)
    num_blocks = sum(each.content.group is CacheGroup.FULL for each in disk.snapshot())
    logger.info(
        "Disk cache: %d tokens in %s (at most %s)",
        num_blocks * backend.block_size,
        folder.path,
        format_bytes(max_bytes),
    )
    return disk


def fleet_identity(plan: LLMPlan, backend: Backend) -> bytes | None:
    """What workers must have in common to use each other's blocks. None if these cannot move."""
    if not plan.config.enable_prefix_caching:
        logger.info("KV blocks do not move to or from this worker, which has no prefix cache")
        return None
    group = next(group for group in CacheGroup if backend.block_bytes[group])
    if len(backend.read_block(group, 0)) != backend.block_bytes[group]:
        logger.info("KV blocks do not move to or from this worker, whose device keeps them")
        return None
    return _kv_identity(plan, backend, getattr(backend, "fleet_identity", backend.description))


def _kv_identity(plan: LLMPlan, backend: Backend, name: str) -> bytes:
    """A digest of exactly what computes the blocks. It writes to one, so it precedes any step."""
    context_len = plan.max_model_len  # which LongRoPE depends on
    identity = sha256(f"{name}, context {context_len}".encode())
    identity.update(plan.checkpoint.content_digest())
    # A block's own bytes stand for what no setting shows: kernels, layouts and libraries' versions.
    length = min(backend.block_size, context_len, plan.config.max_num_batched_tokens)
    backend.forward(StepBatch.from_chunks([Chunk([n % 2 for n in range(length)], 0, [0], 1)]))
    for group in CacheGroup:
        if backend.block_bytes[group]:
            identity.update(backend.read_block(group, 0).data)
    return identity.digest()
