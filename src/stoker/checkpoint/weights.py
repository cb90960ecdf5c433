"""How a model names its weights, and how a back end reads them, a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.views import DTYPES, FLOATS, Views
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError

_UNDECLARED = "config.json has no quantization_config that explains it"


class Role(Enum):
    """What a matrix does in its model. A back end may choose its precision by this."""

    EMBEDDING = auto()  # a table with a row for each token; the LM head is one too
    QKV = auto()  # the projections into attention or a recurrence
    OUTPUT = auto()  # the projection out of either
    GATE_UP = auto()
    DOWN = auto()
    OTHER = auto()  # any other matrix, and whatever is not one


@dataclass(frozen=True)
class Weight:
    """Names a tensor, or a run of its rows, without reading it. Matrices are `[out, in]`."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0
    role: Role = field(default=Role.OTHER, compare=False, kw_only=True)
    layer: int = field(default=0, compare=False, kw_only=True)  # 0 outside the layers too
    is_expert: bool = field(default=False, compare=False, kw_only=True)  # of a routed expert's MLP

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self, start: int, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:]), first_row=self.first_row + start)

    def split(self, *counts: int) -> list[Self]:
        """Consecutive runs of rows: the parts of a fused projection."""
        return [self.rows(sum(counts[:part]), count) for part, count in enumerate(counts)]


@dataclass(frozen=True)
class Computed(Weight):
    """A tensor that no file holds. Its name must tell it from every other."""

    # Given a reader, the first row and the number of rows.
    compute: Callable[[Callable[[Weight], Floats], int, int], Floats] = field(
        compare=False, repr=False, kw_only=True
    )
    copied_from: Weight | None = field(default=None, kw_only=True)  # so it fits that one's dtype
    # Each row is a multiple of one of `copied_from`'s, so `compute` suits an adapter's rows too.
    takes_rows: bool = field(default=False, kw_only=True)


class LowRank(NamedTuple):
    """A LoRA adapter's change to one matrix: `b @ a` is added to it."""

    a: Floats  # [rank, in]
    b: Floats  # [out, rank]; it includes the adapter's scale


LowRanks = Mapping[str, LowRank]  # by the model's name for the stored tensor


class Tensors:
    """A checkpoint's tensors, under a model's names for them. Safe to read from several threads."""

    def __init__(self, views: Views, origin: Path) -> None:
        """`origin` is named in errors."""
        self._stored = views
        self._origin = origin

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def check(self, weights: Iterable[Weight]) -> None:
        """Fails unless every weight is stored, as floats, in the shape that the config implies."""
        for weight in weights:
            stored = self._stored.get(weight.name)
            if stored is None:
                for packed in (
                    weight.name.removesuffix("weight") + "qweight",
                    f"{weight.name}_packed",
                ):
                    if packed in self._stored:
                        raise StokerError(f"{packed} is quantised, but {_UNDECLARED}")
                raise StokerError(f"{self._origin} lacks the tensor {weight.name}")
            if stored.dtype not in FLOATS:
                raise StokerError(
                    f"{weight.name} is stored as {stored.dtype}, not as bf16, f16 or f32, "
                    f"and {_UNDECLARED}"
                )
            if stored.shape != weight.shape:
                raise StokerError(
                    f"{weight.name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(weight.shape)}"
                )

    def dtype(self, weight: Weight) -> np.dtype[Any]:
        if isinstance(weight, Computed):
            return self.dtype(weight.copied_from) if weight.copied_from else DTYPES["F32"]
        return DTYPES[self._stored[weight.name].dtype]

    def bits(self, weight: Weight) -> float | None:
        """What the file spends on each of its values, if it is quantised there."""
        if isinstance(weight, Computed):
            return self.bits(weight.copied_from) if weight.copied_from else None
        return self._stored[weight.name].bits

    def read_stored(self, weight: Weight) -> NDArray[Any]:
        """In `dtype(weight)`, which for a quantised matrix is that of the model's floats."""
        return self._read(weight).astype(self.dtype(weight), copy=False)

    def read(self, weight: Weight) -> Floats:
        return self._read(weight).astype(np.float32, copy=False)

    def read_rows(self, name: str, rows: Sequence[int]) -> Floats:
        """Scattered rows of a stored matrix."""
        return self._stored[name].read_rows(rows).astype(np.float32, copy=False)

    def num_rows(self, name: str) -> int:
        """Of a tensor whose size the config does not state; 0 if there is none."""
        return [*self._stored[name].shape, 0][0] if name in self else 0

    def read_integers(self, name: str, count: int) -> NDArray[np.int64]:
        stored = self._stored.get(name)
        if stored is None or (stored.dtype, stored.shape) != ("I64", (count,)):
            raise StokerError(f"{self._origin} lacks {name} as {count} 64-bit integers")
        return stored.read_all()

    def _read(self, weight: Weight) -> NDArray[Any]:
        if isinstance(weight, Computed):
            return weight.compute(self.read, weight.first_row, weight.shape[0])
        if not weight.shape:
            return self._stored[weight.name].read_all()
        rows = slice(weight.first_row, weight.first_row + weight.shape[0])
        return self._stored[weight.name].read((rows,))
