"""The cache's memory: a pool of blocks for each kind."""

import math

import torch
from torch import Tensor

from stoker.backends.base import PerGroup
from stoker.backends.torch.devices.base import Device
from stoker.models.cache_specs import CacheSpec, StateSpec
from stoker.models.ops import Model
from stoker.protocol.arrays import Bytes
from stoker.protocol.kv_events.events import CacheGroup


def block_bytes(model: Model, block_size: int, dtype: torch.dtype) -> PerGroup:
    sizes = dict.fromkeys(CacheGroup, 0)
    for spec in model.cache_specs:
        width = 2 * spec.num_kv_heads * spec.head_size + spec.index_size
        sizes[spec.kind] += width * block_size * dtype.itemsize
    for state in model.state_specs:
        sizes[CacheGroup.STATE] += (
            sum(map(math.prod, _state_shapes(state))) * torch.float32.itemsize
        )
    return PerGroup(*sizes.values())


def _state_shapes(spec: StateSpec) -> list[tuple[int, ...]]:
    return [(spec.num_value_heads, spec.key_size, spec.value_size), (spec.taps - 1, spec.channels)]


class Pools:
    """Each has one block more than the engine knows of, for padding to write to."""

    def __init__(self, device: Device, dtype: torch.dtype, counts: PerGroup) -> None:
        self.spare_blocks = counts
        self._device = device
        self._dtype = dtype
        self._parts: dict[CacheGroup, list[Tensor]] = {
            kind: [] for kind in CacheGroup
        }  # each [blocks, ...]

    def add_cache(self, spec: CacheSpec) -> tuple[Tensor, Tensor]:
        """A layer's keys and values."""
        size, outer = self._device.block_size, (spec.num_kv_heads, self.spare_blocks[spec.kind] + 1)
        keys = self._device.allocate((*outer, spec.head_size, size), self._dtype)
        values = self._device.allocate((*outer, size, spec.head_size), self._dtype)
        self._parts[spec.kind] += keys.transpose(0, 1), values.transpose(0, 1)
        return keys, values

    def add_index(self, spec: CacheSpec) -> Tensor:
        """The keys of a layer's indexer."""
        shape = self.spare_blocks[spec.kind] + 1, self._device.block_size, spec.index_size
        self._parts[spec.kind].append(keys := self._device.allocate(shape, self._dtype))
        return keys

    def add_state(self, spec: StateSpec) -> tuple[Tensor, Tensor]:
        """A layer's matrices, and its convolution's latest inputs."""
        matrices, histories = (
            self._device.allocate((self.spare_blocks.state + 1, *shape), torch.float32)
            for shape in _state_shapes(spec)
        )
        self._parts[CacheGroup.STATE] += matrices, histories
        return matrices, histories

    def read(self, kind: CacheGroup, block: int) -> Bytes:
        parts = [part[block].flatten() for part in self._parts[kind]]
        return torch.cat(parts).cpu().view(torch.uint8).numpy()

    def write(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        parts = [part[block] for part in self._parts[kind]]
        values = torch.from_numpy(data).view(parts[0].dtype).to(self._device.handle)
        sizes = [part.numel() for part in parts]
        for part, new in zip(parts, torch.split(values, sizes), strict=True):
            part.copy_(new.view_as(part))

    def copy_state(self, source: int, target: int) -> None:
        # As tensors: a device that compiles each operation would take numbers for constants.
        sources, targets = torch.tensor([[source], [target]], device=self._device.handle)
        for part in self._parts[CacheGroup.STATE]:
            part.index_copy_(0, targets, part.index_select(0, sources))
