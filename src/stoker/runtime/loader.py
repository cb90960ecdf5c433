"""From plans to warm engines, within one memory budget."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stoker.backends.base import Backend
from stoker.backends.choice import load_backend
from stoker.backends.sizing import CacheSize, cache_bytes, longest_window, size_cache
from stoker.backends.towers import LoadedTower
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError
from stoker.runtime.generation.drafting import Draft, draft_share, errors_naming_draft, load_draft
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.generation.loader import start_llm_engine
from stoker.runtime.generation.vision import load_tower
from stoker.runtime.model_plan import (
    LLMPlan,
    ModelPlan,
    PoolingPlan,
    errors_naming,
    locate_model,
    plan_llm,
)
from stoker.runtime.pooling.loader import start_pooling_model
from stoker.runtime.pooling.worker import PoolingModel
from stoker.utils import host

logger = logging.getLogger(__name__)


class _Weights(NamedTuple):
    """A language model before it has a cache."""

    plan: LLMPlan
    backend: Backend
    draft: Draft | None
    tower: LoadedTower | None


def load_models(plans: Sequence[ModelPlan]) -> list[LLMEngine | PoolingModel]:
    """Loads all weights, and then shares what is left of each memory equally among its caches.

    A pooling model keeps nothing cached, so it takes only the little that it needs, first.
    """
    loaded: dict[int, LLMEngine | PoolingModel] = {}
    llms: dict[int, _Weights] = {}
    for at, plan in enumerate(plans):
        with errors_naming(plan.config.model):
            if isinstance(plan, PoolingPlan):
                loaded[at] = start_pooling_model(plan, _load_weights(plan))
            elif isinstance(plan, LLMPlan):
                llms[at] = _load_llm(plan)

    # All are sized before any is allocated, or a device would give the first the largest share.
    caches: dict[int, tuple[CacheSize, Draft | None]] = {}
    num_caches = Counter(each.backend.accelerator for each in llms.values())
    promised_bytes = dict.fromkeys(num_caches, 0)
    for at, each in llms.items():
        memory = each.backend.accelerator
        with errors_naming(each.plan.config.model):
            caches[at] = cache, draft = _size_caches(
                each, 1 / num_caches[memory], promised_bytes[memory]
            )
        promised_bytes[memory] += cache_bytes(cache.num_blocks, each.backend)
        if draft and draft.cache:
            promised_bytes[memory] += cache_bytes(draft.cache.num_blocks, draft.backend)
    for at, (plan, backend, _, tower) in llms.items():
        with errors_naming(plan.config.model):
            cache, draft = caches[at]
            loaded[at] = start_llm_engine(plan, backend, cache, 1 / len(llms), draft, tower)
    return [loaded[at] for at in range(len(plans))]


def load_llm_engine(config: EngineConfig) -> LLMEngine:
    """One language model, for a process that serves nothing."""
    if config.runner == "pooling":
        raise StokerError("embedders and rerankers run only in `stoker serve`")
    plan = plan_llm(config, locate_model(config)).with_adapters({})
    plan.fetch_weights()
    cache, draft = _size_caches(weights := _load_llm(plan))
    return start_llm_engine(plan, weights.backend, cache, draft=draft, tower=weights.tower)


def _load_llm(plan: LLMPlan) -> _Weights:
    backend, threads = _load_weights(plan), plan.config.threads or host.usable_cores()
    draft = load_draft(plan.draft, backend, plan.max_model_len, threads) if plan.draft else None
    tower = load_tower(plan.tower, plan.checkpoint, backend, plan.renderer) if plan.tower else None
    return _Weights(plan, backend, draft, tower)


def _load_weights(plan: ModelPlan) -> Backend:
    config = plan.config
    threads = config.threads or host.usable_cores()
    why = "as asked" if config.threads else "one for each core that this process may use"
    logger.info("Loading %s with %d threads (%s)", config.model, threads, why)
    return load_backend(config, plan.checkpoint, plan.model, plan.max_model_len, threads)


def _size_caches(
    weights: _Weights, share: float = 1, promised_bytes: int = 0
) -> tuple[CacheSize, Draft | None]:
    """The model's cache, and its draft with one."""
    plan, backend, draft, _ = weights
    drafts = share * draft_share(backend, draft)
    window = longest_window(plan.model)
    if window and plan.tower and any(spec.looks_ahead for spec in plan.model.cache_specs):
        window += plan.tower.processor.max_tile_tokens  # which a sequence holds all at once
    cache = size_cache(
        plan.config, backend, plan.max_model_len, share - drafts, window, promised_bytes
    )
    if draft is None:
        return cache, None
    promised_bytes += cache_bytes(cache.num_blocks, backend)
    max_len, window = min(draft.max_len, cache.max_model_len), longest_window(draft.plan.model)
    config = replace(draft.plan.config, max_model_len=max_len)
    with errors_naming_draft(config.model):
        own = size_cache(config, draft.backend, max_len, drafts, window, promised_bytes)
    return cache, replace(draft, cache=own)
