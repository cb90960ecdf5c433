"""Checkpoint matrices as graph constants, in the patterns that OpenVINO keeps compressed."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from stoker.backends.openvino.nodes import Node
from stoker.backends.openvino.runtime import opset, ov
from stoker.checkpoint.quantize import quantize, slabs
from stoker.checkpoint.rotation import rotate
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.core.config import WeightFormat

_INT4_GROUP = 32
_INPUT_GROUPS = range(32, 161, 32)
_FLOAT_TYPES = {"bfloat16": ov.Type.bf16, "float16": ov.Type.f16, "float32": ov.Type.f32}


@dataclass(frozen=True)
class _Packing:
    bits: int
    group_size: int


def _packing(weight_format: WeightFormat, width: int) -> _Packing:
    if weight_format == "int4" and width % _INT4_GROUP == 0:
        return _Packing(4, _INT4_GROUP)
    return _Packing(8, width)


def input_group_size(model_weights: Sequence[Weight], weight_format: WeightFormat) -> int:
    """How many inputs share a scale where the CPU multiplies integers.

    Groups larger than OpenVINO's 32 are faster, and rotation keeps them accurate. A group must
    divide every width.
    """
    if weight_format == "int4":
        return _INT4_GROUP
    common = math.gcd(*(weight.shape[1] for weight in model_weights if len(weight.shape) == 2))
    return max((size for size in _INPUT_GROUPS if common % size == 0), default=_INPUT_GROUPS[0])


def served_bytes(weight: Weight, weight_format: WeightFormat, tensors: Tensors) -> int:
    if weight_format == "float" or len(weight.shape) == 1:
        return weight.size * tensors.dtype(weight).itemsize
    packing = _packing(weight_format, weight.shape[1])
    return weight.size * packing.bits // 8 + 3 * weight.size // packing.group_size


def matrix(
    parts: Sequence[Weight],
    weight_format: WeightFormat,
    tensors: Tensors,
    pool: Executor,
    num_experts: int | None = None,
) -> Node:
    """The parts' rows, stacked, as a float32 node `[rows, width]`; rotated, if quantised.

    With `num_experts`, the rows are shared out in order, as `[experts, rows, width]`.
    """
    pieces = [slab for part in parts for slab in slabs(part)]
    ends = list(accumulate(slab.shape[0] for slab in pieces))
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    num_rows, width = ends[-1], parts[0].shape[1]
    rows = [num_rows] if num_experts is None else [num_experts, num_rows // num_experts]

    if weight_format == "float":
        stored = {tensors.dtype(part) for part in parts}
        dtype = stored.pop() if len(stored) == 1 else np.dtype(np.float32)
        tensor, raw = _allocate(_FLOAT_TYPES[dtype.name], [*rows, width], num_rows)
        for slab, span in zip(pieces, spans, strict=True):
            raw.view(dtype)[span] = tensors.read_stored(slab)
        widened = opset.convert(_constant(tensor), ov.Type.f32)
        widened.get_rt_info()["decompression_0"] = ""  # or it is folded into a float32 copy
        return widened

    packing = _packing(weight_format, width)
    num_groups = width // packing.group_size
    outer = [*rows, num_groups] if num_groups > 1 else rows
    code_type = ov.Type.u8 if packing.bits == 8 else ov.Type.u4
    codes, raw_codes = _allocate(code_type, [*outer, packing.group_size], num_rows)
    zero_points, raw_zero_points = _allocate(ov.Type.u8, [*outer, 1], num_rows)
    scales, raw_scales = _allocate(ov.Type.f16, [*outer, 1], num_rows)

    def fill(slab: Weight, span: slice) -> None:
        quantized = quantize(rotate(tensors.read(slab)), packing.bits, packing.group_size)
        flat = quantized.codes.reshape(-1, width)
        raw_codes[span] = flat if packing.bits == 8 else flat[:, ::2] | flat[:, 1::2] << 4
        raw_zero_points[span] = quantized.zero_points[..., 0]
        raw_scales.view(np.float16)[span] = quantized.scales[..., 0]

    list(pool.map(fill, pieces, spans))
    centred = opset.subtract(
        opset.convert(_constant(codes), ov.Type.f16),
        opset.convert(_constant(zero_points), ov.Type.f16),
    )
    values = opset.multiply(centred, _constant(scales))
    if num_groups > 1:
        values = opset.reshape(values, [*rows, width], False)
    return opset.convert(values, ov.Type.f32)


def _allocate(dtype: Any, shape: list[int], num_rows: int) -> tuple[Any, Any]:
    """A tensor that owns its memory, and that memory as bytes `[rows, -1]`."""
    tensor = ov.Tensor(dtype, shape)
    return tensor, tensor.data.reshape(-1).view(np.uint8).reshape(num_rows, -1)


def _constant(tensor: Any) -> Node:
    return ov.op.Constant(tensor, shared_memory=True)
