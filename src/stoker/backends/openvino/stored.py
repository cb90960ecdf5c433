"""Matrices that their file holds in 4 bits or fewer, with the very values that it gives them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stoker.backends.openvino.constants import Array, Arrays
from stoker.backends.openvino.nodes import Node, reshaped, width_of
from stoker.backends.openvino.runtime import opset, ov
from stoker.backends.openvino.weights import Matrices, laid_out, nibbles, row_axes, widened
from stoker.checkpoint.quantize import find_grid
from stoker.checkpoint.weights import Tensors, Weight

_GROUPS = 32, 16
_MOST_BITS = 5  # of a 4-bit type with its scales
_CENTRE = 8


class StoredMatrix(NamedTuple):
    """The weights are `centred`, plus an offset for each group.

    The offsets are a thin matrix of their own, since OpenVINO's fast kernels take only zero points
    that are whole numbers.
    """

    centred: Node
    offsets: Node
    group_size: int

    def product(self, x: Node, multiply: Callable[[Node, Node], Node]) -> Node:
        groups = reshaped(x, width_of(x) // self.group_size, self.group_size)
        sums = opset.reduce_sum(groups, [2], False)
        return opset.add(multiply(x, self.centred), multiply(sums, self.offsets))


def has_few_bits(weight: Weight, tensors: Tensors) -> bool:
    return (tensors.bits(weight) or np.inf) <= _MOST_BITS


def stored_matrix(
    parts: Sequence[Weight], matrices: Matrices, groups: int = 0
) -> StoredMatrix | None:
    """Shaped as by `Matrices.stacked`. None unless every group is evenly spaced."""
    arrays = matrices.constants.get(
        (parts, "stored", groups), lambda: _grid(parts, matrices, groups)
    )
    if not arrays:
        return None
    codes, scales, offsets = arrays["codes"], arrays["scales"], arrays["offsets"]
    float_type, size = getattr(ov.Type, scales.dtype), codes.shape[-1]
    values = opset.convert(codes.node(), float_type)
    if not groups:
        centre = opset.convert(opset.constant(np.uint8(_CENTRE)), float_type)
        values = opset.subtract(values, centre)
    shape = [*codes.shape[:-2], parts[0].shape[1]]
    values = opset.reshape(opset.multiply(values, scales.node()), shape, False)
    if groups:
        return StoredMatrix(values, offsets.node(), size)
    return StoredMatrix(opset.convert(values, ov.Type.f32), widened(offsets), size)


def _grid(parts: Sequence[Weight], matrices: Matrices, groups: int) -> Arrays:
    tensors, width = matrices.tensors, parts[0].shape[1]
    if not all(has_few_bits(part, tensors) for part in parts):
        return {}
    samples = np.concatenate([tensors.read(part.rows(0, 1)) for part in parts[:3]])
    size = next((n for n in _GROUPS if width % n == 0 and find_grid(samples, n)), None)
    if size is None:
        return {}
    pieces, spans = laid_out(parts)
    outer = *row_axes(spans[-1].stop, groups), width // size
    # The grouped kernel's codes are signed, and its scales float32.
    code_type, float_type, dtype = ("i4", "f32", "float32") if groups else ("u4", "f16", "float16")
    arrays = {
        "codes": Array.zeros(code_type, *outer, size),
        "scales": Array.zeros(float_type, *outer, 1),
        "offsets": Array.zeros(float_type, *outer),
    }
    codes, scales, offsets = (each.rows(spans[-1].stop) for each in arrays.values())

    def fill(slab: Weight, span: slice) -> bool:
        if grid := find_grid(tensors.read(slab), size):
            codes[span] = nibbles(grid.codes ^ np.uint8(_CENTRE) if groups else grid.codes)
            scales.view(dtype)[span] = grid.steps
            offsets.view(dtype)[span] = grid.lowest + _CENTRE * grid.steps
        return grid is not None

    return arrays if all(list(matrices.pool.map(fill, pieces, spans))) else {}
