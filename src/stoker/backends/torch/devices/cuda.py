"""NVIDIA's GPUs, and AMD's under ROCm. With static shapes, a step is two CUDA graphs."""

from collections.abc import Hashable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.backends.torch.devices.base import Device, Function
from stoker.protocol.errors import StokerError


class _Captured(NamedTuple):
    graph: Any
    inputs: list[Tensor]  # where the graph reads them
    output: Any


class PlainCudaDevice(Device):
    """For a model that the kernels cannot run."""

    kind = "cuda"

    def default_dtype(self) -> torch.dtype:
        with self.computing():
            has_bf16 = self.module().is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16


class CudaDevice(PlainCudaDevice):
    prefers_static = True
    has_kernels = True

    def __init__(self, index: int, threads: int, is_static: bool) -> None:
        if find_spec("triton") is None:
            raise StokerError(
                "the cuda device needs the triton package, which PyTorch brings on Linux"
            )
        super().__init__(index, threads, is_static)
        self._graphs: dict[Hashable, _Captured] = {}
        self._pool = None  # of memory; graphs can share it, since only one runs at a time

    def bind(self, function: Function, fixed: Sequence[Any]) -> Function:
        return partial(function, *fixed)

    def run(self, key: Hashable, function: Function, arrays: Sequence[Any]) -> Any:
        if not self.is_static:
            return super().run(key, function, arrays)
        if key not in self._graphs:
            return self._run_and_capture(key, function, arrays)
        graph, inputs, output = self._graphs[key]
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array), non_blocking=True)
        graph.replay()
        return output

    def compilations(self) -> int:
        return len(self._graphs)

    def _run_and_capture(self, key: Hashable, function: Function, arrays: Sequence[Any]) -> Any:
        cuda = self.module()
        inputs = [torch.tensor(array, device=self.handle) for array in arrays]
        # Kernels compile and libraries set themselves up, which a capture does not allow. This
        # run is the step itself: a replay on top of it would advance recurrent state twice.
        result = function(*inputs)
        graph = cuda.CUDAGraph()
        self._pool = self._pool or cuda.graph_pool_handle()
        with cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = function(*inputs)
        self._graphs[key] = _Captured(graph, inputs, output)
        return result
