"""Checkpoint matrices as graph constants, in the patterns that OpenVINO keeps compressed."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from stoker.backends.openvino.calibration import INT4_GROUP, Tuning
from stoker.backends.openvino.constants import Array, Arrays, Constants
from stoker.backends.openvino.nodes import Node
from stoker.backends.openvino.runtime import opset, ov
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.quantize import quantize, quantize_signed, rotate, slabs
from stoker.checkpoint.weights import Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.protocol.arrays import Bytes, Floats

_F32_BYTES = 4
_INPUT_GROUPS = range(32, 161, 32)
_UNROTATED_GROUPS = 64, 32
_Read = Callable[[Weight, int], Floats]  # a copy of a slab, given its first row in the stack
_FLOAT_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclass(frozen=True)
class _Packing:
    bits: int
    size: int  # of a group

    def group_axis(self, width: int) -> list[int]:
        """Absent where a row is one group."""
        return [width // self.size] * (width > self.size)

    def packed(self, codes: Bytes) -> Bytes:
        flat = codes.reshape(len(codes), -1)
        return flat if self.bits == 8 else nibbles(flat)


def nibbles(codes: Bytes) -> Bytes:
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4).astype(np.uint8, copy=False)


def _packing(weight_format: WeightFormat, width: int, group: int | None = INT4_GROUP) -> _Packing:
    if weight_format == "int4" and group and width % group == 0:
        return _Packing(4, group)
    return _Packing(8, width)


def input_group_size(model_weights: Sequence[Weight], weight_format: HeldFormat) -> int:
    """How many inputs share a scale where the CPU multiplies integers.

    Groups larger than OpenVINO's 32 are faster, and rotation keeps them accurate. A group must
    divide every width.
    """
    if weight_format in ("int4", "stored"):
        return INT4_GROUP
    common = math.gcd(*(weight.shape[1] for weight in model_weights if len(weight.shape) == 2))
    return max((size for size in _INPUT_GROUPS if common % size == 0), default=_INPUT_GROUPS[0])


def served_bytes(weight: Weight, weight_format: WeightFormat, tensors: Tensors) -> int:
    if len(weight.shape) != 2:
        return weight.size * _F32_BYTES
    if weight_format == "float":
        return weight.size * (_F32_BYTES if weight.is_expert else tensors.dtype(weight).itemsize)
    packing = _packing(weight_format, weight.shape[1])
    group_bytes = _F32_BYTES if weight.is_expert else 3  # else an f16 scale and a u8 zero point
    return weight.size * packing.bits // 8 + group_bytes * weight.size // packing.size


class Matrix(NamedTuple):
    """Rows of weights: floats, or else rotated codes with their scales."""

    arrays: Arrays

    @property
    def balance(self) -> Floats | None:
        """`[inputs, width]`: what to multiply an input by, before it is rotated."""
        return self.arrays["balance"].floats() if "balance" in self.arrays else None

    def node(self) -> Node:
        """As float32: `[rows, width]`, or `[experts, rows, width]` for the grouped kernel."""
        if floats := self.arrays.get("floats"):
            return floats.node() if len(floats.shape) == 3 else widened(floats)
        codes, scales = self.arrays["codes"], self.arrays["scales"]
        float_type = getattr(ov.Type, scales.dtype)
        values = opset.convert(codes.node(), float_type)
        if zero_points := self.arrays.get("zero_points"):
            zeros = zero_points.node()
            if zero_points.dtype != scales.dtype:
                zeros = opset.convert(zeros, float_type)
            values = opset.subtract(values, zeros)
        values = opset.multiply(values, scales.node())
        is_grouped = scales.dtype == "f32"
        if len(codes.shape) > (rank := 3 if is_grouped else 2):
            shape = [*codes.shape[: rank - 1], math.prod(codes.shape[-2:])]
            values = opset.reshape(values, shape, False)
        return values if is_grouped else opset.convert(values, ov.Type.f32)


@dataclass(frozen=True)
class Matrices:
    """Takes each from the constants, or makes it there."""

    tensors: Tensors
    pool: Executor
    constants: Constants
    tuning: Tuning

    def stacked(
        self, inputs: Sequence[Sequence[Weight]], weight_format: WeightFormat, groups: int = 0
    ) -> Matrix:
        """The rows of all parts, end to end. The parts in one list of `inputs` share a balance.

        With `groups`, the rows are shared out in order, for the CPU's grouped kernel. That reads
        floats, scales and zero points only as float32, and would keep a widened copy of any other
        type. So they are then float32 already, and there are no zero points.
        """
        parts = [part for each in inputs for part in each]

        def make() -> Arrays:
            if weight_format == "float":
                return self._floats(parts, groups)
            balances = self._balances(inputs)

            def read(slab: Weight, first_row: int) -> Floats:
                values = self.tensors.read(slab)
                if balances is not None:
                    values = values / balances[first_row * len(balances) // count]
                return rotate(values)

            count = sum(part.shape[0] for part in parts)
            arrays = self._quantized(parts, self._packed_as(parts, weight_format), groups, read)
            return arrays if balances is None else arrays | {"balance": Array.of(balances)}

        return Matrix(self.constants.get((inputs, weight_format, groups), make))

    def experts(self, stacks: Sequence[list[Weight]], weight_format: WeightFormat) -> list[Matrix]:
        """For a graph that can do nothing to the downs' inputs, so the downs are not rotated.

        `stacks` has gates, ups and downs, where the ups' rows can carry the downs' balance; or
        gates with ups, and downs.
        """
        *firsts, downs = stacks
        count = len(downs)
        if weight_format == "float":
            return [self.stacked([parts], "float", count) for parts in stacks]
        inner = self._balances([[down] for down in downs]) if len(firsts) == 2 else None
        # A second start has no tuning, so the constants say which form the first one made.
        if inner is None and (downs, weight_format, "tiled") not in self.constants:
            rotated = [self.stacked([parts], weight_format, count) for parts in firsts]
            return [*rotated, self.unrotated(downs, weight_format, count)]
        gates, ups = firsts
        outer = self._balances([gates])

        def read_up(slab: Weight, first_row: int) -> Floats:
            assert inner is not None
            factors = inner.reshape(-1, 1)[first_row : first_row + slab.shape[0]]
            values = self.tensors.read(slab) * factors
            return rotate(values if outer is None else values / outer)

        def read_down(slab: Weight, first_row: int) -> Floats:
            assert inner is not None
            own: Floats = inner[first_row // downs[0].shape[0]]
            return self.tensors.read(slab) / own

        def held(parts: list[Weight], read: _Read) -> Matrix:
            make = partial(
                self._quantized, parts, self._packed_as(parts, weight_format), count, read
            )
            return Matrix(self.constants.get((parts, weight_format, "tiled"), make))

        gate = self.stacked([gates], weight_format, count)
        return [gate, held(ups, read_up), held(downs, read_down)]

    def unrotated(
        self, parts: Sequence[Weight], weight_format: WeightFormat, groups: int
    ) -> Matrix:
        """Nothing has evened out their rows, so even at 8 bits a scale is for a part of one."""
        packing = self._packed_as(parts, weight_format)
        if packing.bits == 8:
            sizes = (size for size in _UNROTATED_GROUPS if packing.size % size == 0)
            packing = _Packing(8, next(sizes, packing.size))

        def read(slab: Weight, _: int) -> Floats:
            return self.tensors.read(slab).copy()

        make = partial(self._quantized, parts, packing, groups, read)
        return Matrix(self.constants.get((parts, weight_format, "unrotated"), make))

    def _packed_as(self, parts: Sequence[Weight], weight_format: WeightFormat) -> _Packing:
        return _packing(weight_format, parts[0].shape[1], self.tuning.int4_group(parts))

    def _balances(self, inputs: Sequence[Sequence[Weight]]) -> Floats | None:
        balances = [each for each in map(self.tuning.balance, inputs) if each is not None]
        return np.stack(balances) if balances else None

    def _floats(self, parts: Sequence[Weight], groups: int) -> Arrays:
        pieces, spans = laid_out(parts)
        stored = {self.tensors.dtype(part) for part in parts}
        dtype = stored.pop() if len(stored) == 1 and not groups else np.dtype(np.float32)
        rows = row_axes(spans[-1].stop, groups)
        floats = Array.zeros(_FLOAT_TYPES[dtype.name], *rows, parts[0].shape[1])
        read = self.tensors.read if groups else self.tensors.read_stored
        for slab, span in zip(pieces, spans, strict=True):
            floats.rows(spans[-1].stop).view(dtype)[span] = read(slab)
        return {"floats": floats}

    def _quantized(
        self, parts: Sequence[Weight], packing: _Packing, groups: int, read: _Read
    ) -> Arrays:
        pieces, spans = laid_out(parts)
        count, width = spans[-1].stop, parts[0].shape[1]
        outer = *row_axes(count, groups), *packing.group_axis(width)
        arrays = {
            "codes": Array.zeros(f"{'i' if groups else 'u'}{packing.bits}", *outer, packing.size),
            "scales": Array.zeros("f32" if groups else "f16", *outer, 1),
        }
        if not groups:
            arrays["zero_points"] = Array.zeros("u8", *outer, 1)
        raw = {name: array.rows(count) for name, array in arrays.items()}

        def fill(slab: Weight, span: slice) -> None:
            values = read(slab, span.start)
            if groups:
                signed, scales = quantize_signed(values, packing.bits, packing.size)
                raw["codes"][span] = packing.packed(signed.view(np.uint8))
                raw["scales"].view(np.float32)[span] = scales[..., 0]
            else:
                quantized = quantize(values, packing.bits, packing.size)
                raw["codes"][span] = packing.packed(quantized.codes)
                raw["scales"].view(np.float16)[span] = quantized.scales[..., 0]
                raw["zero_points"][span] = quantized.zero_points[..., 0]

        list(self.pool.map(fill, pieces, spans))
        return arrays


def widened(floats: Array) -> Node:
    node = opset.convert(floats.node(), ov.Type.f32)
    node.get_rt_info()["decompression_0"] = ""  # or it is folded into a float32 copy
    return node


def row_axes(num_rows: int, groups: int) -> tuple[int, ...]:
    return (groups, num_rows // groups) if groups else (num_rows,)


def laid_out(parts: Sequence[Weight]) -> tuple[list[Weight], list[slice]]:
    """The parts' slabs, and the rows that each takes when they are stacked."""
    pieces = [slab for part in parts for slab in slabs(part)]
    bounds = accumulate((slab.shape[0] for slab in pieces), initial=0)
    return pieces, [slice(start, stop) for start, stop in pairwise(bounds)]
