"""Matrices that their file holds in 4 bits or fewer, with the very values that it gives them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.backends.openvino.constants import Array, Arrays
from stoker.backends.openvino.nodes import Node, reshaped, width_of
from stoker.backends.openvino.runtime import opset, ov
from stoker.backends.openvino.weights import Matrices, Matrix, laid_out, nibbles, row_axes, widened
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

    def product(self, x: Node) -> Node:
        groups = reshaped(x, width_of(x) // self.group_size, self.group_size)
        sums = opset.reduce_sum(groups, [2], False)
        return opset.add(
            opset.matmul(x, self.centred, False, True),
            opset.matmul(sums, self.offsets, False, True),
        )


def has_few_bits(weight: Weight, tensors: Tensors) -> bool:
    return (tensors.bits(weight) or np.inf) <= _MOST_BITS


def stored_matrix(parts: Sequence[Weight], matrices: Matrices) -> StoredMatrix | None:
    """The rows of all parts, end to end. None unless every group is evenly spaced."""
    arrays = matrices.constants.get((parts, "stored"), lambda: _grid(parts, matrices, 0))
    if not arrays:
        return None
    codes = arrays["codes"]
    centre = opset.convert(opset.constant(np.uint8(_CENTRE)), ov.Type.f16)
    values = opset.subtract(opset.convert(codes.node(), ov.Type.f16), centre)
    values = opset.multiply(values, arrays["scales"].node())
    values = opset.reshape(values, [codes.shape[0], parts[0].shape[1]], False)
    centred = opset.convert(values, ov.Type.f32)
    return StoredMatrix(centred, widened(arrays["offsets"]), codes.shape[-1])


def stored_experts(parts: Sequence[Weight], matrices: Matrices, count: int) -> Matrix | None:
    """The same for the grouped kernel, which multiplies floats, and so takes any zero points."""
    arrays = matrices.constants.get((parts, "stored", count), lambda: _grid(parts, matrices, count))
    return Matrix(arrays) if arrays else None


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
    float_type, dtype = ("f32", np.float32) if groups else ("f16", np.float16)
    arrays = {
        "codes": Array.zeros("u4", *outer, size),
        "scales": Array.zeros(float_type, *outer, 1),
    }
    if groups:
        arrays["zero_points"] = Array.zeros(float_type, *outer, 1)
    else:
        arrays["offsets"] = Array.zeros(float_type, *outer)
    codes, scales, shifts = (each.rows(spans[-1].stop) for each in arrays.values())

    def fill(slab: Weight, span: slice) -> bool:
        if not (grid := find_grid(tensors.read(slab), size)):
            return False
        codes[span] = nibbles(grid.codes)
        if groups:
            steps = np.where(grid.steps == 0, 1, grid.steps)  # such a group's codes are all 0
            scales.view(dtype)[span], shifts.view(dtype)[span] = steps, -grid.lowest / steps
        else:
            scales.view(dtype)[span] = grid.steps
            shifts.view(dtype)[span] = grid.lowest + _CENTRE * grid.steps
        return True

    return arrays if all(list(matrices.pool.map(fill, pieces, spans))) else {}
