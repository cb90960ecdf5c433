"""Experts as two kernels: one lists each expert's pairs, and one multiplies them in tiles."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.experts import Stack, even_share, most_tiles
from stoker.backends.torch.functions import GatingTerms
from stoker.backends.torch.kernels.dense import gate

_LEAST_TILE_ROWS, _MOST_TILE_ROWS = 16, 64
_PAIRS_AT_ONCE = 1024


def in_kernel(x: Tensor, chosen: Tensor, gating: GatingTerms, *stacks: Any) -> Tensor:
    num_experts, num_pairs = len(stacks[0]), chosen.numel()
    members = torch.empty(num_experts, len(x), dtype=torch.int32, device=x.device)
    counts = members.new_empty(num_experts)
    _group[(num_experts,)](
        chosen.contiguous(), members, counts, num_pairs, len(x), SPAN=_PAIRS_AT_ONCE
    )
    is_few = even_share(num_pairs, num_experts) <= _LEAST_TILE_ROWS
    # Few rows are bound by reading weights, which many narrow tiles do fastest.
    rows, columns, depth_bytes = (
        (_LEAST_TILE_ROWS, 32, 256) if is_few else (_MOST_TILE_ROWS, 128, 128)
    )
    num_tiles = most_tiles(num_pairs, num_experts, rows)

    def product(inputs: Tensor, stack: Stack) -> Tensor:
        """`inputs` has a row for each token, or for each pair."""
        _, out_size, in_size = stack.weights.shape
        outputs = inputs.new_empty(num_pairs, out_size)
        _multiply[triton.cdiv(out_size, columns), num_tiles](
            *(inputs.contiguous(), *stack, outputs, members, counts, len(x)),
            PAIRS_IN_ROW=num_pairs // len(inputs),
            NUM_EXPERTS=num_experts,
            PADDED_EXPERTS=triton.next_power_of_2(num_experts),
            IN_SIZE=in_size,
            OUT_SIZE=out_size,
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=depth_bytes // inputs.itemsize,
        )
        return outputs

    both = product(x, Stack(*stacks[:3]))
    return product(gate(both, gating), Stack(*stacks[3:])).view(*chosen.shape, -1)


@triton.jit(do_not_specialize=["num_pairs", "num_tokens"])  # type: ignore[untyped-decorator]
def _group(chosen, members, counts, num_pairs, num_tokens, SPAN: tl.constexpr):  # type: ignore[no-untyped-def]
    expert = tl.program_id(0)
    count = 0
    for start in range(0, num_pairs, SPAN):
        pairs = start + tl.arange(0, SPAN)
        is_own = tl.load(chosen + pairs, mask=pairs < num_pairs, other=-1) == expert
        ranks = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(members + expert * num_tokens + ranks, pairs, mask=is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])  # type: ignore[untyped-decorator]
def _multiply(  # type: ignore[no-untyped-def]
    inputs,
    weights,
    scales,
    biases,
    outputs,
    members,
    counts,
    num_tokens,
    PAIRS_IN_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    IN_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    tile, experts = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    tile_counts = tl.cdiv(tl.load(counts + experts, mask=experts < NUM_EXPERTS, other=0), ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < NUM_EXPERTS:  # else the tile is left over
        ranks = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
        is_real = ranks < tl.load(counts + expert)
        pairs = tl.load(members + expert * num_tokens + ranks, mask=is_real, other=0).to(tl.int64)
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        # Those past the end wrap around, and are not stored.
        stacked = expert.to(tl.int64) * OUT_SIZE + columns % OUT_SIZE
        depths = tl.arange(0, DEPTH)
        own_inputs = inputs + (pairs // PAIRS_IN_ROW)[:, None] * IN_SIZE + depths[None, :]
        own_weights = weights + stacked[None, :] * IN_SIZE + depths[:, None]

        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, IN_SIZE, DEPTH):
            is_inside = depths < IN_SIZE - start
            x = tl.load(own_inputs + start, mask=is_real[:, None] & is_inside[None, :], other=0.0)
            w = tl.load(own_weights + start, mask=is_inside[:, None], other=0.0)
            total = tl.dot(x, w.to(x.dtype), total, input_precision="ieee")
        if scales is not None:
            total *= tl.load(scales + stacked).to(tl.float32)[None, :]
        if biases is not None:
            total += tl.load(biases + stacked).to(tl.float32)[None, :]
        tl.store(
            outputs + pairs[:, None] * OUT_SIZE + columns[None, :],
            total.to(outputs.dtype.element_ty),
            mask=is_real[:, None] & (columns < OUT_SIZE)[None, :],
        )
