"""The CPU, and Intel's GPUs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker import host
from stoker.backends.memory import zeroed_pages
from stoker.backends.torch.devices.base import Device


class CpuDevice(Device):
    kind = "cpu"
    is_host = True

    def default_dtype(self) -> torch.dtype:
        return torch.float32

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        pages = zeroed_pages(math.prod(shape) * dtype.itemsize, self.commits_memory, huge=False)
        return torch.from_numpy(pages).view(dtype).view(*shape)

    def free_memory(self) -> int:
        return host.free_memory()


class XpuDevice(Device):
    kind = "xpu"
