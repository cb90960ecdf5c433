"""Stands in for SGLang's LoRA manager, which would wrap the layers of a model that has none."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from sglang.srt.lora.lora_config import get_normalized_target_modules
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.runtime_context import get_lora

from stoker.engine.adapters import Adapter
from stoker.plugins.adapters import Adapters
from stoker.plugins.startup import refusal
from stoker.protocol.errors import StokerError
from stoker.runtime.generation.adapters import errors_naming_adapter


def check_targets(adapter: Adapter, targets: Collection[str]) -> None:
    """As in SGLang, `--lora-target-modules` bounds the adapters that load, and trims none.

    The matrices that SGLang fuses stand for one another: q_proj allows k_proj and v_proj.
    """
    if "all" in targets:
        return
    allowed = get_normalized_target_modules(targets)
    modules = (name.removesuffix(".weight") for name in adapter.changes)
    others = {
        module.rpartition(".")[2]
        for module in modules
        if not get_normalized_target_modules([module]) <= allowed
    }
    if others:
        with errors_naming_adapter(adapter.name):
            raise StokerError(
                f"it changes {', '.join(sorted(others))}, which --lora-target-modules leaves out"
            )


class LoRAManager:
    attn_dp_enabled = False
    num_pinned_loras = 0  # a pin only keeps an adapter loaded; slots go to whichever are in a step

    def __init__(self, adapters: Adapters, loaded: dict[str, Adapter]) -> None:
        """It keeps `loaded`, in which the model finds a request's adapter by its id."""
        self._adapters = adapters
        self._loaded = loaded
        self.lora_refs: dict[str, Any] = {}
        self.memory_pool = SimpleNamespace(max_device_loras=get_lora().max_device_loras)
        for ref in get_lora().lora_paths or ():
            self._load(ref)

    def load_lora_adapter(self, ref: Any) -> Any:
        try:
            self._load(ref)
        except StokerError as error:
            return self._result(str(error))
        return self._result()

    def load_lora_adapter_from_tensors(self, *_: object) -> Any:
        return self._result(refusal({"/load_lora_adapter_from_tensors (give a path)": True}))

    def unload_lora_adapter(self, ref: Any) -> Any:
        """SGLang has waited for the requests that use it."""
        self._loaded.pop(ref.lora_id, None)
        self.lora_refs.pop(ref.lora_id, None)
        return self._result()

    def validate_lora_batch(self, ids: set[str | None]) -> bool:
        """The base model, which is None, needs no slot."""
        return bool(len(ids - {None}) <= self.memory_pool.max_device_loras)

    def prepare_lora_batch(self, *_: object, **__: object) -> None:
        """The model fills the back end's slots as it runs the batch."""

    fetch_new_loras = reset_lora_batch = prepare_lora_batch

    def _load(self, ref: Any) -> None:
        adapter = self._adapters.read(ref.lora_name, ref.lora_path)
        check_targets(adapter, get_lora().lora_target_modules)
        self._loaded[ref.lora_id] = adapter
        self.lora_refs[ref.lora_id] = ref

    def _result(self, error: str | None = None) -> Any:
        paths = {ref.lora_name: ref.lora_path for ref in self.lora_refs.values()}
        return LoRAUpdateOutput(success=not error, error_message=error or "", loaded_adapters=paths)
