"""A tensor as something to read rows from, whether or not a file holds it in that form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# By safetensors' names for them.
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(np.uint8),  # a bare exponent
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
FLOATS = ("BF16", "F16", "F32")

Index = tuple[slice, ...]  # of the leading axes, with explicit bounds that lie inside them


@dataclass(frozen=True, slots=True)
class View:
    dtype: str  # a key of DTYPES; a view that decodes may return wider values
    shape: tuple[int, ...]
    read: Callable[[Index], NDArray[Any]]  # the caller may overwrite the result
    bits: float | None = None  # for each value, scales included, if it is stored quantised
    # Rows of a matrix, in any order: quicker than reading each.
    gather: Callable[[Sequence[int]], NDArray[Any]] | None = None

    def read_rows(self, rows: Sequence[int]) -> NDArray[Any]:
        if self.gather:
            return self.gather(rows)
        return np.concatenate([self.read((slice(row, row + 1),)) for row in rows])

    def read_all(self) -> NDArray[Any]:
        return self.read(())

    def member(self, number: int) -> "View":
        """The tensor at `number` along the first axis, such as one expert of a stack."""
        at = slice(number, number + 1)
        return replace(
            self,
            shape=self.shape[1:],
            read=lambda index: self.read((at, *index))[0, ...],
            gather=None,
        )


Views = dict[str, View]  # by tensor name
