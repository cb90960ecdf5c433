"""How much memory a model takes, before and after it is loaded."""

from typing import NamedTuple

from stoker.backends.base import Backend
from stoker.models.ops import Model
from stoker.runtime.model_plan import LLMPlan, ModelPlan

_BITS = {"int8": 8.5, "int6": 6.5, "int5": 5.5, "int4": 4.5, "float": 32}  # with their scales


class Footprint(NamedTuple):
    """A model's weights, and its KV cache once that is full."""

    host_bytes: int
    accelerator_bytes: int = 0


def estimate_weights(plan: ModelPlan) -> int:
    """In bytes, with those of its draft model and its vision tower."""
    return _own_weights(plan) + _other_weights(plan)


def footprint_of(plan: ModelPlan, backend: Backend, cache_bytes: int = 0) -> Footprint:
    """Only the native back end says what its weights take. Others' are estimated."""
    own: int = getattr(backend, "weight_bytes", 0) or _own_weights(plan)
    total = own + _other_weights(plan) + cache_bytes
    return Footprint(0, total) if backend.accelerator else Footprint(total)


def _own_weights(plan: ModelPlan) -> int:
    on_disk = sum(path.stat().st_size for path in plan.checkpoint.weight_files)
    if plan.checkpoint.is_exported:
        return on_disk
    held = _held_bytes(plan.model, plan)
    keeps_few_bits = plan.config.weights is None and plan.config.backend != "torch"
    return min(held, on_disk) if keeps_few_bits else held


def _other_weights(plan: ModelPlan) -> int:
    if not isinstance(plan, LLMPlan):
        return 0
    others = [plan.tower, plan.draft and not plan.draft.is_head and plan.draft.model]
    return sum(_held_bytes(model, plan) for model in others if model)


def _held_bytes(model: Model, plan: ModelPlan) -> int:
    config = plan.config
    bits = _BITS[config.weights or ("float" if config.backend == "torch" else "int8")]
    if bits == 32 and config.dtype not in ("auto", "float32", "f32", "float"):
        bits = 16
    return int(sum(weight.size for weight in set(model.weights)) * bits / 8)
