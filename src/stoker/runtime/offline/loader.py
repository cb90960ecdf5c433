"""Decides whether a checkpoint generates or embeds, and loads it."""

from stoker.checkpoint.adapter.files import as_adapter
from stoker.config.engine import EngineConfig
from stoker.models import architecture
from stoker.models.pooling import resolve_task
from stoker.protocol.errors import StokerError
from stoker.runtime.generation.llm_engine import LLMEngine
from stoker.runtime.loader import load_llm_engine, load_models
from stoker.runtime.model_plan import locate_model, plan_model
from stoker.runtime.offline.pooling_engine import PoolingEngine


def load_offline_model(config: EngineConfig) -> LLMEngine | PoolingEngine:
    """A model that could do either generates, as in release 0.1, unless its runner is pooling."""
    checkpoint = locate_model(config)
    if config.runner != "pooling" and (
        as_adapter(checkpoint)
        or architecture(checkpoint.config).endswith("ForCausalLM")
        or resolve_task(checkpoint, config.runner) != "embed"
    ):
        return load_llm_engine(config, checkpoint)
    if (plan := plan_model(config)).task != "embed":
        raise StokerError("rerankers and classifiers run in `stoker serve` and `stoker run-batch`")
    plan.fetch_weights()
    (model,) = load_models([plan])
    assert not isinstance(model, LLMEngine)
    return PoolingEngine(model)
