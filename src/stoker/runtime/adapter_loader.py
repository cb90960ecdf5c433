"""Loads and unloads LoRA adapters for clients, on the models that were named at the start."""

import asyncio
import logging

from stoker.config.lora import LoRAModule
from stoker.protocol.errors import RequestError
from stoker.runtime.lora_modules import locate_module
from stoker.runtime.registry import ModelRegistry

logger = logging.getLogger(__name__)


class AdapterLoader:
    """An AdapterControl. Belongs to one event loop."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._reading = asyncio.Lock()  # one adapter at a time, which bounds threads and memory

    async def load_adapter(self, module: LoRAModule, replaces: bool) -> None:
        """Reads it on another thread. If that fails, any adapter of its name stays as it was."""
        name = module.name
        async with self._reading:
            bases = {each: each.base_names for each in self._registry.named_language_models}
            holder = next((each for each in bases if name in each.adapters), None)
            if holder is None and any(card.name == name for card in self._registry.models()):
                raise RequestError(f"{name!r} is the name of a model", "lora_name")
            if holder is not None and not replaces:
                raise RequestError(
                    f"the adapter {name!r} is loaded already; load_inplace replaces it", "lora_name"
                )
            base, files = await asyncio.to_thread(locate_module, module, bases)
            limit = base.adapter_reader.config.max_cpu_loras
            if len(base.adapters.keys() - {name}) >= limit:
                raise RequestError(
                    f"the model holds its limit of {limit} adapters; unload one, or raise "
                    "--max-cpu-loras"
                )
            adapter = await asyncio.to_thread(base.adapter_reader.read, name, files)
            if holder is not None:
                holder.remove_adapter(name)
            base.add_adapter(adapter)

    def unload_adapter(self, name: str) -> None:
        """Its memory is freed when the last request that uses it has ended."""
        if name:
            self._registry.model(name)  # an unknown name is not found, as on other routes
        bases = self._registry.named_language_models
        if (holder := next((each for each in bases if name in each.adapters), None)) is None:
            raise RequestError(f"{name!r} is no adapter that can be unloaded", "lora_name")
        holder.remove_adapter(name)
        logger.info("Unloaded the LoRA adapter %r", name)
