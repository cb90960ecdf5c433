"""From plans to warm engines, within one memory budget."""

import logging
from collections import Counter
from collections.abc import Sequence

from stoker.backends.base import Backend
from stoker.backends.choice import load_backend
from stoker.backends.sizing import CacheSize, cache_bytes, longest_window, size_cache
from stoker.checkpoint.loader import locate
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.generation.loader import start_llm_engine
from stoker.runtime.model_plan import LLMPlan, ModelPlan, PoolingPlan, errors_naming, plan_llm
from stoker.runtime.pooling.loader import start_pooling_model
from stoker.runtime.pooling.worker import PoolingModel
from stoker.utils import host

logger = logging.getLogger(__name__)


def load_models(plans: Sequence[ModelPlan]) -> list[LLMEngine | PoolingModel]:
    """Loads all weights, and then shares what is left of each memory equally among its caches.

    A pooling model keeps nothing cached, so it takes only the little that it needs, first.
    """
    loaded: dict[int, LLMEngine | PoolingModel] = {}
    llms: dict[int, tuple[LLMPlan, Backend]] = {}
    for at, plan in enumerate(plans):
        with errors_naming(plan.config.model):
            backend = _load_weights(plan)
            if isinstance(plan, PoolingPlan):
                loaded[at] = start_pooling_model(plan, backend)
            elif isinstance(plan, LLMPlan):
                llms[at] = plan, backend

    # All are sized before any is allocated, or a device would give the first the largest share.
    caches: dict[int, CacheSize] = {}
    num_caches = Counter(backend.accelerator for _, backend in llms.values())
    promised_bytes = dict.fromkeys(num_caches, 0)
    for at, (plan, backend) in llms.items():
        memory = backend.accelerator
        with errors_naming(plan.config.model):
            caches[at] = _size_cache(plan, backend, 1 / num_caches[memory], promised_bytes[memory])
        promised_bytes[memory] += cache_bytes(caches[at].num_blocks, backend)
    for at, (plan, backend) in llms.items():
        with errors_naming(plan.config.model):
            loaded[at] = start_llm_engine(plan, backend, caches[at], 1 / len(llms))
    return [loaded[at] for at in range(len(plans))]


def load_llm_engine(config: EngineConfig) -> LLMEngine:
    """One language model, for a process that serves nothing."""
    if config.runner == "pooling":
        raise StokerError("embedders and rerankers run only in `stoker serve`")
    plan = plan_llm(config, locate(config.model, config.revision))
    plan.fetch_weights()
    backend = _load_weights(plan)
    return start_llm_engine(plan, backend, _size_cache(plan, backend))


def _load_weights(plan: ModelPlan) -> Backend:
    config = plan.config
    threads = config.threads or host.usable_cores()
    why = "as asked" if config.threads else "one for each core that this process may use"
    logger.info("Loading %s with %d threads (%s)", config.model, threads, why)
    return load_backend(config, plan.checkpoint, plan.model, plan.max_model_len, threads)


def _size_cache(
    plan: LLMPlan, backend: Backend, share: float = 1, promised_bytes: int = 0
) -> CacheSize:
    window = longest_window(plan.model)
    return size_cache(plan.config, backend, plan.max_model_len, share, window, promised_bytes)
