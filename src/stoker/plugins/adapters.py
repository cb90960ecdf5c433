"""LoRA adapters under a host's scheduler, which puts no more in a step than there are slots."""

from collections import OrderedDict
from collections.abc import Sequence

from stoker.backends.base import AdapterSlots, Backend
from stoker.checkpoint.adapter.files import locate_adapter
from stoker.config.engine import EngineConfig
from stoker.engine.adapters import Adapter
from stoker.models.ops import Model
from stoker.runtime.generation.adapters import AdapterReader, errors_naming_adapter


def read_adapter(
    name: str, source: str, config: EngineConfig, model: Model, backend: Backend | None = None
) -> Adapter:
    """Raises RequestError unless it fits the model, and any `backend`. Any thread may call it."""
    with errors_naming_adapter(name):
        files = locate_adapter(source)
    return AdapterReader(config, model, None, backend).read(name, files)


class Adapters:
    def __init__(self, config: EngineConfig, model: Model, backend: Backend) -> None:
        self._config, self._model, self._backend = config, model, backend
        self._free = list(range(config.adapter_limits.slots, 0, -1))
        self._held: OrderedDict[str, int] = OrderedDict()  # slots by digest, the idlest first

    def read(self, name: str, source: str) -> Adapter:
        return read_adapter(name, source, self._config, self._model, self._backend)

    def slots(self, adapters: Sequence[Adapter | None]) -> list[int]:
        """Each one's `Chunk.adapter_slot` in the next step."""
        wanted = {each.digest: each for each in adapters if each}
        if len(wanted) > self._config.adapter_limits.slots:
            raise RuntimeError(f"the host put {len(wanted)} adapters in a step, past its own limit")
        for digest in wanted.keys() & self._held.keys():
            self._held.move_to_end(digest)
        for digest in wanted.keys() - self._held.keys():
            assert isinstance(self._backend, AdapterSlots)  # or it could not have been read
            slot = self._free.pop() if self._free else self._held.popitem(last=False)[1]
            self._backend.set_adapter(slot, wanted[digest].changes)
            self._held[digest] = slot
        return [self._held[each.digest] if each else 0 for each in adapters]
