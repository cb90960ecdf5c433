"""The memory behind a compiled graph's cache inputs: a pool of blocks for each kind."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.backends.base import PerGroup
from stoker.backends.memory import zeroed_pages
from stoker.backends.openvino.runtime import ov
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup


class Pools:
    """Blocks can be read and written only where they are in host memory."""

    def __init__(self, compiled: Any, inputs: Mapping[str, CacheGroup], on_host: bool) -> None:
        self._context = None if on_host else compiled.get_context()
        self._ports = [
            [compiled.input(name) for name in inputs if inputs[name] == kind] for kind in CacheGroup
        ]
        self._memory: list[list[Any]] = [[] for _ in CacheGroup]  # [blocks, bytes] for each port
        self.block_bytes = PerGroup(*(sum(map(_block_bytes, ports)) for ports in self._ports))

    @property
    def precision(self) -> str:
        return str(next(ports[0] for ports in self._ports if ports).element_type.get_type_name())

    def allocate(self, request: Any, num_blocks: PerGroup, commit: bool) -> None:
        for count, ports, memories in zip(num_blocks, self._ports, self._memory, strict=True):
            for port in ports:
                shape = ov.Shape([count, *_block_shape(port)])
                if self._context is None:
                    pages = zeroed_pages(count * _block_bytes(port), commit)
                    tensor = ov.Tensor(pages, shape, port.element_type)
                    memories.append(pages.reshape(count, -1))
                else:
                    tensor = self._context.create_tensor(port.element_type, shape, {})
                request.set_tensor(port.any_name, tensor)

    def read(self, kind: CacheGroup, block: int) -> Bytes:
        parts = [memory[block] for memory in self._memory[kind]]
        return np.concatenate(parts or [np.zeros(0, np.uint8)])

    def write(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        for memory in self._memory[kind]:
            memory[block], data = np.split(data, [memory.shape[1]])

    def copy_state(self, source: int, target: int) -> None:
        for memory in self._memory[CacheGroup.STATE]:
            memory[target] = memory[source]

    def clear_states(self, blocks: Sequence[int]) -> None:
        for memory in self._memory[CacheGroup.STATE]:
            for block in blocks:
                memory[block] = 0


def _block_shape(port: Any) -> list[int]:
    return [dimension.get_length() for dimension in list(port.partial_shape)[1:]]


def _block_bytes(port: Any) -> int:
    return int(math.prod(_block_shape(port)) * port.element_type.bitwidth // 8)
