"""A tensor as something to read rows from, whether or not a file holds it in that form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Index = tuple[slice, ...]  # of the leading axes, with explicit bounds that lie inside them


@dataclass(frozen=True, slots=True)
class View:
    dtype: str  # as safetensors names them; a view that decodes may return wider values
    shape: tuple[int, ...]
    read: Callable[[Index], NDArray[Any]]  # the caller may overwrite the result

    def read_all(self) -> NDArray[Any]:
        return self.read(())

    def member(self, number: int) -> "View":
        """One of a stack."""
        at = slice(number, number + 1)
        return View(self.dtype, self.shape[1:], lambda index: self.read((at, *index))[0, ...])
