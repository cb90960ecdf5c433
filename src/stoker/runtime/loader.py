"""From plans to warm engines, within one memory budget."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stoker.backends.base import Backend
from stoker.backends.choice import load_backend
from stoker.backends.sizing import CacheSize, cache_bytes, longest_window, size_cache
from stoker.backends.towers import LoadedTower
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import ModelCard
from stoker.protocol.kv_events.publisher import Publisher
from stoker.runtime.footprint import footprint_of
from stoker.runtime.generation.drafting import Draft, draft_share, errors_naming_draft, load_draft
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.generation.loader import fleet_identity, start_llm_engine
from stoker.runtime.generation.vision import load_tower
from stoker.runtime.generation.worker import LLMWorker
from stoker.runtime.model_plan import (
    LLMPlan,
    ModelPlan,
    PoolingPlan,
    errors_naming,
    locate_model,
    plan_llm,
)
from stoker.runtime.pooling.loader import start_pooling_model
from stoker.runtime.pooling.worker import PoolingModel, PoolingWorker
from stoker.runtime.worker import ModelWorker, WorkerContext
from stoker.utils import host

logger = logging.getLogger(__name__)


class LLMWeights(NamedTuple):
    """A language model before it has a cache."""

    plan: LLMPlan
    backend: Backend
    draft: Draft | None
    tower: LoadedTower | None


class Caches(NamedTuple):
    """The size of a model's cache, and its draft with that of its own."""

    cache: CacheSize
    draft: Draft | None
    num_bytes: int  # of both


def load_models(plans: Sequence[ModelPlan]) -> list[LLMEngine | PoolingModel]:
    """Loads all weights, and then shares what is left of each memory equally among its caches.

    A pooling model keeps nothing cached, so it takes only the little that it needs, first.
    """
    loaded: dict[int, LLMEngine | PoolingModel] = {}
    llms: dict[int, LLMWeights] = {}
    for at, plan in enumerate(plans):
        with errors_naming(plan.config.model):
            if isinstance(plan, PoolingPlan):
                loaded[at] = start_pooling_model(plan, load_weights(plan))
            elif isinstance(plan, LLMPlan):
                llms[at] = load_llm(plan)

    # All are sized before any is allocated, or a device would give the first the largest share.
    caches: dict[int, Caches] = {}
    num_caches = Counter(each.backend.accelerator for each in llms.values())
    promised_bytes = dict.fromkeys(num_caches, 0)
    for at, each in llms.items():
        memory = each.backend.accelerator
        with errors_naming(each.plan.config.model):
            caches[at] = size_caches(each, 1 / num_caches[memory], promised_bytes[memory])
        promised_bytes[memory] += caches[at].num_bytes
    for at, (plan, backend, _, tower) in llms.items():
        with errors_naming(plan.config.model):
            cache, draft, _ = caches[at]
            loaded[at] = start_llm_engine(plan, backend, cache, 1 / len(llms), draft, tower)
    return [loaded[at] for at in range(len(plans))]


def start_worker(
    plan: ModelPlan,
    model: LLMEngine | PoolingModel,
    names: Sequence[str],
    context: WorkerContext,
    publisher: Publisher | None = None,
    shares_events: bool = True,
) -> ModelWorker:
    """Puts a loaded model on the model thread, under its names."""
    max_len, now = model.input_processor.max_model_len, int(time.time())
    backend = model.engine.backend
    weights = plan.describe_weights(backend.description)
    cards = [
        ModelCard(name, plan.config.model, max_len, now, task=plan.task, weights=weights)
        for name in names
    ]
    footprint = footprint_of(plan, backend, cache_bytes(model.engine.limits.num_blocks, backend))
    worker: ModelWorker
    if isinstance(model, PoolingModel):
        worker = PoolingWorker(model, cards, context)
    else:
        assert isinstance(plan, LLMPlan)
        identity = fleet_identity(plan, backend) if context.peers else None
        worker = LLMWorker(model, cards, context, publisher, shares_events, identity)
        for adapter in plan.adapters:
            worker.add_adapter(adapter)
    worker.footprint = footprint
    return worker


def load_llm_engine(config: EngineConfig, checkpoint: Checkpoint | None = None) -> LLMEngine:
    """One language model, for a process that serves nothing."""
    if config.runner == "pooling":
        raise StokerError("embedders and rerankers generate no text; `stoker serve` runs them")
    plan = plan_llm(config, checkpoint or locate_model(config)).with_adapters({})
    plan.fetch_weights()
    cache, draft, _ = size_caches(weights := load_llm(plan))
    return start_llm_engine(plan, weights.backend, cache, draft=draft, tower=weights.tower)


def load_llm(plan: LLMPlan) -> LLMWeights:
    backend, threads = load_weights(plan), plan.config.threads or host.usable_cores()
    draft = load_draft(plan.draft, backend, plan.max_model_len, threads) if plan.draft else None
    tower = load_tower(plan.tower, plan.checkpoint, backend, plan.renderer) if plan.tower else None
    return LLMWeights(plan, backend, draft, tower)


def load_weights(plan: ModelPlan) -> Backend:
    config = plan.config
    threads = config.threads or host.usable_cores()
    why = "as asked" if config.threads else "one for each core that this process may use"
    logger.info("Loading %s with %d threads (%s)", config.model, threads, why)
    return load_backend(config, plan.checkpoint, plan.model, plan.max_model_len, threads)


def size_caches(
    weights: LLMWeights, share: float = 1, promised_bytes: int = 0, free_bytes: int | None = None
) -> Caches:
    """The arguments are those of `size_cache`."""
    plan, backend, draft, _ = weights
    drafts = share * draft_share(backend, draft)
    window = longest_window(plan.model)
    if window and plan.tower and any(spec.looks_ahead for spec in plan.model.cache_specs):
        window += plan.tower.processor.max_tile_tokens  # which a sequence holds all at once
    cache = size_cache(
        plan.config, backend, plan.max_model_len, share - drafts, window, promised_bytes, free_bytes
    )
    num_bytes = cache_bytes(cache.num_blocks, backend)
    if draft is None:
        return Caches(cache, None, num_bytes)
    promised_bytes += num_bytes
    max_len, window = min(draft.max_len, cache.max_model_len), longest_window(draft.plan.model)
    config = replace(draft.plan.config, max_model_len=max_len)
    with errors_naming_draft(config.model):
        own = size_cache(config, draft.backend, max_len, drafts, window, promised_bytes, free_bytes)
    num_bytes += cache_bytes(own.num_blocks, draft.backend)
    return Caches(cache, replace(draft, cache=own), num_bytes)
