"""Matrices that their file holds in 4 bits or fewer, with the very values that it gives them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from stoker.backends.openvino.nodes import Node, reshaped, width_of
from stoker.backends.openvino.runtime import opset, ov
from stoker.backends.openvino.weights import allocate, constant, laid_out, nibbles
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
    parts: Sequence[Weight], tensors: Tensors, pool: Executor, num_experts: int | None = None
) -> StoredMatrix | None:
    """Shaped as `weights.matrix` or `expert_matrices`. None unless every group is evenly spaced."""
    width = parts[0].shape[1]
    if not all(has_few_bits(part, tensors) for part in parts):
        return None
    samples = np.concatenate([tensors.read(part.rows(0, 1)) for part in parts[:3]])
    size = next((n for n in _GROUPS if width % n == 0 and find_grid(samples, n)), None)
    if size is None:
        return None
    pieces, spans = laid_out(parts)
    rows = [num_experts, spans[-1].stop // num_experts] if num_experts else [spans[-1].stop]
    # As in `expert_matrices`, experts' codes are signed and their scales float32.
    code_type, float_type = (ov.Type.i4, ov.Type.f32) if num_experts else (ov.Type.u4, ov.Type.f16)
    codes, raw_codes = allocate(code_type, rows, [width // size, size])
    scales, raw_scales = allocate(float_type, rows, [width // size, 1])
    offsets, raw_offsets = allocate(float_type, rows, [width // size])

    def fill(slab: Weight, span: slice) -> bool:
        if grid := find_grid(tensors.read(slab), size):
            raw_codes[span] = nibbles(grid.codes ^ np.uint8(_CENTRE) if num_experts else grid.codes)
            raw_scales.view(float_type.to_dtype())[span] = grid.steps
            raw_offsets.view(float_type.to_dtype())[span] = grid.lowest + _CENTRE * grid.steps
        return grid is not None

    if not all(list(pool.map(fill, pieces, spans))):
        return None
    values = opset.convert(constant(codes), float_type)
    if not num_experts:
        centre = opset.convert(opset.constant(np.uint8(_CENTRE)), float_type)
        values = opset.subtract(values, centre)
    values = opset.reshape(opset.multiply(values, constant(scales)), [*rows, width], False)
    if num_experts:
        return StoredMatrix(values, constant(offsets), size)
    widened = opset.convert(constant(offsets), ov.Type.f32)
    widened.get_rt_info()["decompression_0"] = ""  # or it is folded into a float32 copy
    return StoredMatrix(opset.convert(values, ov.Type.f32), widened, size)
