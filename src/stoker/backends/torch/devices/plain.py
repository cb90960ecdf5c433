"""The CPU, and Intel's GPUs."""

import ctypes
import math
import platform
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.backends.memory import free_host_memory, zeroed_pages
from stoker.backends.torch.devices.base import Device

# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, in bytes.
_MALLOC_SETTINGS = {-1: 2**27, -2: 2**26, -3: 2**25}


class CpuDevice(Device):
    kind = "cpu"
    is_host = True

    def __init__(self, index: int, threads: int, is_static: bool) -> None:
        super().__init__(index, threads, is_static)
        _keep_freed_memory()

    def default_dtype(self) -> torch.dtype:
        return torch.float32

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not math.prod(shape):
            return super().allocate(shape, dtype)
        pages = zeroed_pages(math.prod(shape) * dtype.itemsize, self.commits_memory, huge=False)
        return torch.from_numpy(pages).view(dtype).view(*shape)

    def free_memory(self) -> int:
        return free_host_memory()


def _keep_freed_memory() -> None:
    """Else glibc returns each large temporary to the system, and the next is faulted in anew."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)


class XpuDevice(Device):
    kind = "xpu"
