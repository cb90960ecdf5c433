"""The memory behind a graph's large constants: made at a first start, and mapped at later ones."""

import math
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from stoker.backends.memory import zeroed_pages
from stoker.backends.openvino.nodes import Node
from stoker.backends.openvino.runtime import ov
from stoker.protocol.arrays import Bytes, Floats

_ALIGNMENT = 64  # bytes; OpenVINO copies a constant that has less


class Array(NamedTuple):
    """Of any of OpenVINO's types. A node reads `data` in place, and does not keep it alive."""

    dtype: str  # as `ov.Type` names it
    shape: tuple[int, ...]
    data: Bytes

    @classmethod
    def zeros(cls, dtype: str, *shape: int) -> "Array":
        size = math.prod(shape) * getattr(ov.Type, dtype).bitwidth // 8
        return cls(dtype, shape, zeroed_pages(size, huge=False))

    @classmethod
    def of(cls, values: Floats) -> "Array":
        return cls("f32", values.shape, values.astype(np.float32).reshape(-1).view(np.uint8))

    def rows(self, count: int) -> Bytes:
        """Its bytes, as `[count, -1]`."""
        return self.data.reshape(count, -1)

    def floats(self) -> Floats:
        return self.data.view(np.float32).reshape(self.shape)

    def node(self) -> Node:
        tensor = ov.Tensor(self.data, ov.Shape(self.shape), getattr(ov.Type, self.dtype))
        return ov.op.Constant(tensor, shared_memory=True)


class _Place(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


Arrays = dict[str, Array]  # one matrix's codes, scales and so on
Layout = dict[str, dict[str, _Place]]


class Constants:
    """Must outlive every graph that is built on it, and whatever is compiled from those."""

    def __init__(self, layout: Layout | None = None, mapped: Bytes | None = None) -> None:
        """From what `packed` gave, or else empty."""
        self.mapped = mapped
        self._matrices: dict[str, Arrays] = {}
        if layout and mapped is not None:
            for key, places in layout.items():
                self._matrices[key] = {
                    name: Array(dtype, shape, mapped[start:stop])
                    for name, (dtype, shape, start, stop) in places.items()
                }

    @property
    def is_balanced(self) -> bool:
        return any("balance" in arrays for arrays in self._matrices.values())

    def __contains__(self, description: object) -> bool:
        return _key(description) in self._matrices

    def get(self, description: object, make: Callable[[], Arrays]) -> Arrays:
        """The text of `description` must tell this matrix from the model's others."""
        key = _key(description)
        if key not in self._matrices:
            self._matrices[key] = make()
        return self._matrices[key]

    def packed(self) -> tuple[Layout, list[Bytes]]:
        """With the pieces of a file, end to end."""
        layout: Layout = {key: {} for key in self._matrices}
        pieces: list[Bytes] = []
        start = 0
        for key, arrays in self._matrices.items():
            for name, (dtype, shape, data) in arrays.items():
                layout[key][name] = _Place(dtype, shape, start, start + len(data))
                pieces += data, np.zeros(-len(data) % _ALIGNMENT, np.uint8)
                start += len(data) + len(pieces[-1])
        return layout, pieces


def _key(description: object) -> str:
    return sha256(repr(description).encode()).hexdigest()[:32]
