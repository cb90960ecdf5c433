"""Gives each named adapter to one of a server's language models, at start or later."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from stoker.checkpoint.adapter.files import AdapterFiles, locate_adapter
from stoker.config.lora import LoRAModule
from stoker.protocol.errors import RequestError
from stoker.runtime.generation.adapters import errors_naming_adapter
from stoker.runtime.model_plan import LLMPlan, ModelPlan, errors_naming

T = TypeVar("T")


class BaseNames(NamedTuple):
    """What an adapter may call a language model."""

    served: Sequence[str]
    source: str


def plan_lora_modules(
    plans: Sequence[ModelPlan], names: Sequence[Sequence[str]], modules: Sequence[LoRAModule]
) -> list[ModelPlan]:
    """The plans with their adapters read. `names` are those of each plan's model."""
    bases = {
        at: BaseNames(names[at], plan.config.model)
        for at, plan in enumerate(plans)
        if isinstance(plan, LLMPlan)
    }
    taken = {name for each in names for name in each}
    named: list[dict[str, AdapterFiles]] = [{} for _ in plans]
    for module in modules:
        if module.name in taken:
            raise RequestError(f"two models or adapters are named {module.name!r}")
        taken.add(module.name)
        base, files = locate_module(module, bases)
        named[base][module.name] = files
    planned = []
    for plan, own in zip(plans, named, strict=True):
        with errors_naming(plan.config.model):
            planned.append(plan.with_adapters(own) if isinstance(plan, LLMPlan) else plan)
    return planned


def locate_module(module: LoRAModule, bases: Mapping[T, BaseNames]) -> tuple[T, AdapterFiles]:
    """Its base and its files. `bases` are the server's language models.

    An only model is the base whatever the adapter says, as it may be a copy or a quantisation.
    """
    with errors_naming_adapter(module.name):
        if not bases:
            raise RequestError("only language models take adapters, and none is served")
        files = locate_adapter(module.path)
        wanted = module.base_model_name or files.config.base_model_name_or_path
        found = [base for base, names in bases.items() if len(bases) == 1 or wanted in names.served]
        found = found or [base for base, names in bases.items() if wanted == names.source]
        if len(found) != 1:
            listed = ", ".join(names.served[0] for names in bases.values())
            raise RequestError(
                f"its base {wanted!r:.200} does not pick one of this server's models; give "
                f"base_model_name, as one of {listed}"
            )
        return found[0], files
