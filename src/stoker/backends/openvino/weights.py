"""Checkpoint matrices as graph constants, in the patterns that OpenVINO keeps compressed."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from stoker.backends.openvino.nodes import Node
from stoker.backends.openvino.runtime import opset, ov
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.quantize import quantize, quantize_signed, rotate, slabs
from stoker.checkpoint.weights import Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.protocol.arrays import Bytes

_F32_BYTES = 4
_INT4_GROUP = 32
_INPUT_GROUPS = range(32, 161, 32)
_FLOAT_TYPES = {"bfloat16": ov.Type.bf16, "float16": ov.Type.f16, "float32": ov.Type.f32}


@dataclass(frozen=True)
class _Packing:
    bits: int
    group_size: int

    def group_axis(self, width: int) -> list[int]:
        """Absent where a row is one group."""
        return [width // self.group_size] * (width > self.group_size)

    def packed(self, codes: Bytes) -> Bytes:
        flat = codes.reshape(len(codes), -1)
        return flat if self.bits == 8 else nibbles(flat)


def nibbles(codes: Bytes) -> Bytes:
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4).astype(np.uint8, copy=False)


def _packing(weight_format: WeightFormat, width: int) -> _Packing:
    if weight_format == "int4" and width % _INT4_GROUP == 0:
        return _Packing(4, _INT4_GROUP)
    return _Packing(8, width)


def input_group_size(model_weights: Sequence[Weight], weight_format: HeldFormat) -> int:
    """How many inputs share a scale where the CPU multiplies integers.

    Groups larger than OpenVINO's 32 are faster, and rotation keeps them accurate. A group must
    divide every width.
    """
    if weight_format in ("int4", "stored"):
        return _INT4_GROUP
    common = math.gcd(*(weight.shape[1] for weight in model_weights if len(weight.shape) == 2))
    return max((size for size in _INPUT_GROUPS if common % size == 0), default=_INPUT_GROUPS[0])


def served_bytes(weight: Weight, weight_format: WeightFormat, tensors: Tensors) -> int:
    if len(weight.shape) != 2:
        return weight.size * _F32_BYTES
    if weight_format == "float":
        return weight.size * (_F32_BYTES if weight.is_expert else tensors.dtype(weight).itemsize)
    packing = _packing(weight_format, weight.shape[1])
    group_bytes = _F32_BYTES if weight.is_expert else 3  # else an f16 scale and a u8 zero point
    return weight.size * packing.bits // 8 + group_bytes * weight.size // packing.group_size


def matrix(
    parts: Sequence[Weight], weight_format: WeightFormat, tensors: Tensors, pool: Executor
) -> Node:
    """The parts' rows, stacked, as a float32 node `[rows, width]`; rotated, if quantised."""
    pieces, spans = laid_out(parts)
    num_rows, width = spans[-1].stop, parts[0].shape[1]

    if weight_format == "float":
        stored = {tensors.dtype(part) for part in parts}
        dtype = stored.pop() if len(stored) == 1 else np.dtype(np.float32)
        tensor, raw = allocate(_FLOAT_TYPES[dtype.name], [num_rows], [width])
        for slab, span in zip(pieces, spans, strict=True):
            raw.view(dtype)[span] = tensors.read_stored(slab)
        widened = opset.convert(constant(tensor), ov.Type.f32)
        widened.get_rt_info()["decompression_0"] = ""  # or it is folded into a float32 copy
        return widened

    packing = _packing(weight_format, width)
    groups = packing.group_axis(width)
    code_type = ov.Type.u8 if packing.bits == 8 else ov.Type.u4
    codes, raw_codes = allocate(code_type, [num_rows], [*groups, packing.group_size])
    zero_points, raw_zero_points = allocate(ov.Type.u8, [num_rows], [*groups, 1])
    scales, raw_scales = allocate(ov.Type.f16, [num_rows], [*groups, 1])

    def fill(slab: Weight, span: slice) -> None:
        quantized = quantize(rotate(tensors.read(slab)), packing.bits, packing.group_size)
        raw_codes[span] = packing.packed(quantized.codes)
        raw_zero_points[span] = quantized.zero_points[..., 0]
        raw_scales.view(np.float16)[span] = quantized.scales[..., 0]

    list(pool.map(fill, pieces, spans))
    centred = opset.subtract(
        opset.convert(constant(codes), ov.Type.f16),
        opset.convert(constant(zero_points), ov.Type.f16),
    )
    values = opset.multiply(centred, constant(scales))
    if groups:
        values = opset.reshape(values, [num_rows, width], False)
    return opset.convert(values, ov.Type.f32)


def expert_matrices(
    parts: Sequence[Weight],
    num_experts: int,
    weight_format: WeightFormat,
    tensors: Tensors,
    pool: Executor,
) -> Node:
    """As `matrix`, with the rows shared out in order: `[experts, rows, width]`.

    The CPU's kernel for experts reads floats, scales and zero points only as float32, and would
    keep a widened copy of any other type. So these are float32 already, and have no zero points.
    """
    pieces, spans = laid_out(parts)
    rows, width = [num_experts, spans[-1].stop // num_experts], parts[0].shape[1]

    if weight_format == "float":
        tensor, raw = allocate(ov.Type.f32, rows, [width])
        for slab, span in zip(pieces, spans, strict=True):
            raw.view(np.float32)[span] = tensors.read(slab)
        return constant(tensor)

    packing = _packing(weight_format, width)
    groups = packing.group_axis(width)
    code_type = ov.Type.i8 if packing.bits == 8 else ov.Type.i4
    codes, raw_codes = allocate(code_type, rows, [*groups, packing.group_size])
    scales, raw_scales = allocate(ov.Type.f32, rows, [*groups, 1])

    def fill(slab: Weight, span: slice) -> None:
        rotated = rotate(tensors.read(slab))
        signed, steps = quantize_signed(rotated, packing.bits, packing.group_size)
        raw_codes[span] = packing.packed(signed.view(np.uint8))
        raw_scales.view(np.float32)[span] = steps[..., 0]

    list(pool.map(fill, pieces, spans))
    values = opset.multiply(opset.convert(constant(codes), ov.Type.f32), constant(scales))
    return opset.reshape(values, [*rows, width], False) if groups else values


def laid_out(parts: Sequence[Weight]) -> tuple[list[Weight], list[slice]]:
    """The parts' slabs, and the rows that each takes when they are stacked."""
    pieces = [slab for part in parts for slab in slabs(part)]
    bounds = accumulate((slab.shape[0] for slab in pieces), initial=0)
    return pieces, [slice(start, stop) for start, stop in pairwise(bounds)]


def allocate(dtype: Any, rows: list[int], row_shape: list[int]) -> tuple[Any, Any]:
    """A tensor that owns its memory, and that memory as bytes `[all rows, -1]`."""
    tensor = ov.Tensor(dtype, [*rows, *row_shape])
    return tensor, tensor.data.reshape(-1).view(np.uint8).reshape(math.prod(rows), -1)


def constant(tensor: Any) -> Node:
    return ov.op.Constant(tensor, shared_memory=True)
