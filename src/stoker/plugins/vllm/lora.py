"""vLLM's LoRA requests. An adapter is read before its request reaches the scheduler."""

import functools
from collections import OrderedDict
from threading import Lock
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from stoker.engine.adapters import Adapter
from stoker.plugins.adapters import Adapters


class LoadedRequest(LoRARequest):
    """Holds its adapter to the request's end. Its id and path stand for the weights themselves.

    vLLM counts slots by the id and names cached blocks by the path, and would keep both for an
    adapter that is replaced in place.
    """

    adapter: Any = None


class LoadedAdapters:
    """By vLLM's ids. The engine's loop and its input thread both use it."""

    def __init__(self, adapters: Adapters, capacity: int) -> None:
        self._adapters = adapters
        self._capacity = capacity
        self._loaded: OrderedDict[int, Adapter] = OrderedDict()  # the least recently used first
        self._pinned: set[int] = set()
        self._lock = Lock()
        _load_before_scheduling()

    def load(self, request: Any) -> Any:
        id_ = request.lora_int_id
        adapter = self._loaded.get(id_)
        if adapter is None or request.load_inplace or adapter.source != request.lora_path:
            adapter = self._adapters.read(request.lora_name, request.lora_path)
        with self._lock:
            self._loaded[id_] = adapter
            self._loaded.move_to_end(id_)
            unpinned = [each for each in self._loaded if each not in (*self._pinned, id_)]
            for each in unpinned[: max(len(self._loaded) - self._capacity, 0)]:
                del self._loaded[each]
        own_id = int(adapter.digest[:15], 16) + 1
        return LoadedRequest(request.lora_name, own_id, adapter.digest, adapter=adapter)

    def remove(self, id_: int) -> bool:
        with self._lock:
            self._pinned.discard(id_)
            return self._loaded.pop(id_, None) is not None

    def pin(self, id_: int) -> bool:
        with self._lock:
            self._pinned |= {id_} & self._loaded.keys()
            return id_ in self._pinned

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._loaded)


@functools.cache
def _load_before_scheduling() -> None:
    """There a fault ends one request, and holds up no step. The worker could only end all."""
    preprocess = EngineCore.preprocess_add_request

    def preprocess_add_request(core: Any, request: Any) -> Any:
        if request.lora_request:
            loras = core.model_executor.driver_worker.loras
            request.lora_request = loras.load(request.lora_request)
            request.block_hashes = None  # any that a front end made are of the given path
        return preprocess(core, request)

    EngineCore.preprocess_add_request = preprocess_add_request
