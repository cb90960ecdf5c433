"""The stored tensors that make up one quantised matrix, checked as they are taken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.prequantized.scheme import Scheme
from stoker.checkpoint.views import View
from stoker.protocol.errors import StokerError

WORDS = ("I32",)
INTEGERS = ("I32", "I64")


@dataclass(frozen=True)
class Parts:
    stem: str  # what their names begin with
    views: Mapping[str, View]  # by the rest of their names
    scheme: Scheme

    def take(
        self, suffix: str, dtypes: tuple[str, ...], shape: tuple[int | None, ...] | None = None
    ) -> View:
        """None in `shape` stands for any size."""
        view = self.views.get(suffix)
        if view is None:
            raise StokerError(
                f"the {self.scheme.method} checkpoint lacks the tensor {self.stem}{suffix}"
            )
        if view.dtype not in dtypes:
            raise StokerError(
                f"{self.stem}{suffix} is stored as {view.dtype}, "
                f"where {self.scheme.method} has {' or '.join(dtypes)}"
            )
        wanted = view.shape if shape is None else shape
        if len(wanted) != len(view.shape) or any(
            size == 0 or want not in (None, size)
            for want, size in zip(wanted, view.shape, strict=True)
        ):
            raise self.misfit(suffix)
        return view

    def misfit(self, suffix: str) -> StokerError:
        return StokerError(
            f"{self.stem}{suffix} has shape {list(self.views[suffix].shape)}, which does not fit "
            f"its matrix and the {self.scheme.method} settings in config.json"
        )

    def grid(self, suffix: str, dtypes: tuple[str, ...]) -> View:
        """Scales or zero points as a matrix, though stored as a scalar or a vector."""
        view = self.take(suffix, dtypes)
        shape = (math.prod(view.shape), 1)
        if len(view.shape) >= 2 and shape != (1, 1):
            return view
        return View(view.dtype, shape, lambda index: view.read_all().reshape(shape)[index])

    def tile(self, suffix: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, int]:
        """The setting under which a matrix of `shape` has a `grid` of scales."""
        rows, columns = shape
        for height, width in [(rows, columns), (1, columns), *self.scheme.tiles]:
            if grid == (-(-rows // height), -(-columns // width)):
                return height, width
        raise self.misfit(suffix)

    def bits(self, suffix: str, num_fields: int, num_words: int) -> int:
        for bits in self.scheme.bits:
            if word_count(num_fields, bits) == num_words:
                return bits
        raise self.misfit(suffix)

    def read_groups(self, suffix: str, tile_width: int, num_groups: int) -> NDArray[Any] | None:
        """Each column's group, unless they are in order."""
        if suffix not in self.views:
            return None
        groups = self.views[suffix].read_all()
        # compressed-tensors leaves them at -1 where it does not reorder.
        if (groups == -1).all() or (groups == np.arange(len(groups)) // tile_width).all():
            return None
        if groups.min() < 0 or groups.max() >= num_groups:
            raise StokerError(f"{self.stem}{suffix} names a group that has no scale")
        return groups


def word_count(num_fields: int, bits: int) -> int:
    return -(-num_fields * bits // 32)
