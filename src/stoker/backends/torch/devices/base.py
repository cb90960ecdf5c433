"""A device that runs PyTorch's operations as they come, or through torch.compile."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

Function = Callable[..., Any]

_ANY_NUMBER = 2**20  # of shapes: past its limit, the compiler would silently stop compiling


class Device:
    kind: ClassVar[str]
    is_host: ClassVar[bool] = False
    prefers_static: ClassVar[bool] = False
    has_kernels: ClassVar[bool] = False  # Triton's, whose only shape is the number of tokens
    has_int64: ClassVar[bool] = True  # if not, the values of such a tensor must fit in 32 bits
    has_float16: ClassVar[bool] = True  # in every operation that a step needs
    solves_triangles: ClassVar[bool] = True  # has `linalg.solve_triangular`
    block_size: ClassVar[int] = 32
    compiler: ClassVar[str] = "inductor"

    def __init__(self, index: int, threads: int, is_static: bool) -> None:
        self.handle = torch.device(self.kind) if self.is_host else torch.device(self.kind, index)
        self.name = str(self.handle)
        self.is_static = is_static
        self.commits_memory = False
        self._index = index
        self._threads = threads
        self._compiled: dict[Function, Function] = {}
        self._thread = threading.local()

    @classmethod
    def module(cls) -> Any:
        return getattr(torch, cls.kind)

    @classmethod
    def count(cls) -> int:
        return int(cls.module().device_count()) if cls.module().is_available() else 0

    @classmethod
    def keep_graphs_in(cls, folder: Path) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")

    def eager(self) -> Self:
        return type(self)(self._index, self._threads, is_static=False)

    def default_dtype(self) -> torch.dtype:
        return torch.bfloat16

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around all work. These settings belong to a thread, and the engine has its own."""
        if not hasattr(self._thread, "is_ready"):
            self._prepare_thread()
            self._thread.is_ready = True
        with torch.inference_mode():
            yield

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros, for the cache."""
        return torch.zeros(shape, dtype=dtype, device=self.handle)

    def bind(self, function: Function, fixed: Sequence[Any]) -> Function:
        """A piece of a layer, with its first arguments. Layers share what is compiled."""
        if self.is_static and function not in self._compiled:
            self._compiled[function] = torch.compile(
                function, backend=self.compiler, dynamic=False, fullgraph=True
            )
        return partial(self._compiled.get(function, function), *fixed)

    def run(self, key: Hashable, function: Function, arrays: Sequence[Any]) -> Any:
        """A step's body or its head. With static shapes and kernels, `key` fixes all shapes."""
        return function(*(torch.from_numpy(array).to(self.handle) for array in arrays))

    def compilations(self) -> int:
        if not self.is_static:
            return 0
        return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    def synchronize(self) -> None:
        self.module().synchronize()

    def free_memory(self) -> int:
        return int(self.module().mem_get_info(self._index)[0])

    def peak_memory(self, work: Callable[[], None]) -> int:
        """The most bytes that the work takes, which are then given back."""
        module = self.module()
        module.reset_peak_memory_stats(self._index)
        before = module.memory_allocated(self._index)
        work()
        peak = module.max_memory_allocated(self._index) - before
        if hasattr(module, "empty_cache"):
            module.empty_cache()
        return int(peak)

    def _prepare_thread(self) -> None:
        torch.set_num_threads(self._threads)
        if not self.is_host:
            self.module().set_device(self._index)
        if self.is_static:
            from torch._dynamo import config

            config.recompile_limit = config.accumulated_recompile_limit = _ANY_NUMBER
