"""Functions of the dense layers that plain PyTorch would take several passes for."""

import math

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.functions import GatingTerms

_SPAN = 1024  # values for one program


def rope(x: Tensor, factors: Tensor, head_size: int) -> Tensor:
    turned = x.new_empty(x.shape)
    _rope[len(x), triton.cdiv(x.shape[1], _SPAN)](
        *(x, x.stride(0), factors, turned),
        WIDTH=x.shape[1],
        HEAD_SIZE=head_size,
        HALF=factors.shape[2],
        SPAN=_SPAN,
    )
    return turned


def gate(both: Tensor, gating: GatingTerms) -> Tensor:
    slope, cubic, limit, up_offset = gating
    gated = both.new_empty(len(both), both.shape[1] // 2)
    _gate[len(both), triton.cdiv(gated.shape[1], _SPAN)](
        *(both.contiguous(), gated, float(slope), float(cubic), float(up_offset)),
        LIMIT=limit if limit < math.inf else None,
        WIDTH=gated.shape[1],
        SPAN=_SPAN,
    )
    return gated


@triton.jit  # type: ignore[untyped-decorator]
def _rope(  # type: ignore[no-untyped-def]
    x,
    row_stride,
    factors,
    turned,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    SPAN: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    is_inside, in_head = columns < WIDTH, columns % HEAD_SIZE
    is_turned, is_first = is_inside & (in_head < 2 * HALF), in_head < HALF
    row = x + token * row_stride
    own = tl.load(row + columns, mask=is_inside).to(tl.float32)
    other = tl.load(row + columns + tl.where(is_first, HALF, -HALF), mask=is_turned, other=0.0)
    cosines = factors + (token * 3 + 1) * HALF + in_head % HALF
    cosine = tl.load(cosines, mask=is_turned, other=1.0)
    sine = tl.load(cosines + tl.where(is_first, -HALF, HALF), mask=is_turned, other=0.0)
    result = (own * cosine + other.to(tl.float32) * sine).to(turned.dtype.element_ty)
    tl.store(turned + token * WIDTH + columns, result, mask=is_inside)


@triton.jit  # type: ignore[untyped-decorator]
def _gate(  # type: ignore[no-untyped-def]
    both,
    gated,
    slope,
    cubic,
    up_offset,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places, is_inside = both + row * 2 * WIDTH + columns, columns < WIDTH
    gates = tl.load(places, mask=is_inside).to(tl.float32)
    ups = tl.load(places + WIDTH, mask=is_inside).to(tl.float32)
    if LIMIT is not None:
        gates, ups = tl.minimum(gates, LIMIT), tl.minimum(tl.maximum(ups, -LIMIT), LIMIT)
    result = gates * tl.sigmoid(gates * (slope + cubic * gates * gates)) * (ups + up_offset)
    tl.store(gated + row * WIDTH + columns, result.to(gated.dtype.element_ty), mask=is_inside)
