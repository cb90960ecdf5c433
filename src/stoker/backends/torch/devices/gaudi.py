"""Intel Gaudi: compiled with `hpu_backend`, or with PT_HPU_LAZY_MODE=1, lazily into HPU graphs."""

import os
from collections.abc import Hashable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from stoker.backends.torch.devices.base import Device, Function

_RECIPE_MEGABYTES = 8192


def _habana(name: str = "") -> Any:
    # The bridge then holds int64 tensors as int32. Few of Gaudi's kernels take true int64, and
    # every other operation on an index, such as `index_add`, would run on the CPU.
    os.environ.setdefault("PT_ENABLE_INT64_SUPPORT", "0")
    return import_module(f"habana_frameworks.torch{name}")


class _Piece(torch.nn.Module):
    """HPU graphs wrap modules, and copy their arguments, so the weights must not be among them."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs)


class GaudiDevice(Device):
    kind = "hpu"
    prefers_static = True
    has_int64 = False
    has_float16 = False
    solves_triangles = False
    block_size = 128  # as in the tuning that Gaudi's users have
    compiler = "hpu_backend"

    def __init__(self, index: int, threads: int, is_static: bool) -> None:
        super().__init__(index, threads, is_static)
        self._is_lazy = _habana(".utils.internal").is_lazy()

    @classmethod
    def module(cls) -> Any:
        return _habana(".hpu")

    @classmethod
    def count(cls) -> int:
        try:
            return super().count()
        except ImportError:
            return 0

    @classmethod
    def keep_graphs_in(cls, folder: Path) -> None:
        recipes = f"{folder / 'hpu'},false,{_RECIPE_MEGABYTES}"
        os.environ.setdefault("PT_HPU_RECIPE_CACHE_CONFIG", recipes)

    def bind(self, function: Function, fixed: Sequence[Any]) -> Function:
        if not self._is_lazy:
            return super().bind(function, fixed)
        piece: Function = partial(function, *fixed)
        if self.is_static:
            piece = self.module().wrap_in_hpu_graph(_Piece(piece), disable_tensor_cache=True)
        mark_step = _habana(".core").mark_step

        # Else the operations around it would join its graph, whose shapes would then be theirs too.
        def fenced(*inputs: Any) -> Any:
            mark_step()
            result = piece(*inputs)
            mark_step()
            return result

        return fenced

    def run(self, key: Hashable, function: Function, arrays: Sequence[Any]) -> Any:
        result = super().run(key, function, arrays)
        if self._is_lazy:
            _habana(".core").mark_step()
        return result

    def compilations(self) -> int:
        stats = _habana(".hpu.metrics").metric_global("graph_compilation").stats()
        return int(dict(stats)["TotalNumber"])
