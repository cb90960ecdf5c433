"""Attention that reads the cache where it lies.

A program takes a tile, whose rows are the heads of a few tokens that share a sequence and a KV
head. Where the tiles are too few to fill a GPU, each one's blocks are split among several programs,
and a second kernel merges their results.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.shapes import Bucket, Limits
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.launches import Launch, LayerCache, RunLaunch, padded, run_offsets
from stoker.models.cache_specs import CacheSpec

_LEAST_TILE_ROWS, _MOST_TILE_ROWS = 16, 64
_TILE_VALUES = 8192  # of running sums, which must fit in registers
_FEW_TOKENS = 64  # such a step is mostly decoding, where a tile holds one token
_ENOUGH_PROGRAMS, _MOST_PARTS = 512, 32
_PREFETCHED_BYTES = 2**15  # of keys and values, in shared memory
_NO_WINDOW = 2**30


class KernelAttention:
    def __init__(self, device: Device, limits: Limits, spec: CacheSpec, num_heads: int) -> None:
        self._limits = limits
        self._window = spec.window
        self._looks_ahead = spec.looks_ahead
        self._padded_size = max(triton.next_power_of_2(spec.head_size), 16)
        self._group = group = num_heads // spec.num_kv_heads
        if self._padded_size * _LEAST_TILE_ROWS > _TILE_VALUES:  # latent attention's one large head
            self._group = max(n for n in range(1, _LEAST_TILE_ROWS + 1) if group % n == 0)
        # It stays in place, so that a step sends only the entries that it has.
        most_entries = limits.max_batch * limits.sequence_blocks
        self._tables = torch.zeros(most_entries, dtype=torch.int32, device=device.handle)

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        batch = batch.within_window(self._window, self._limits.block_size)
        entries = torch.from_numpy(batch.block_ids)
        self._tables[: len(entries)].copy_(entries, non_blocking=True)
        step = self._tile_rows(num_tokens) // self._group
        lengths = np.diff(batch.token_starts)
        counts = -(-lengths // step)
        owners = np.repeat(np.arange(len(counts)), counts)
        offsets = run_offsets(counts) * step
        fields = (
            batch.token_starts[owners] + offsets,
            np.minimum(lengths[owners] - offsets, step),
            batch.past_lens[owners] + offsets,
            batch.block_starts[owners],
        )
        most_sequences = min(num_tokens, self._limits.max_num_seqs)
        most_tiles = most_sequences + (num_tokens - most_sequences) // step
        tiles = np.stack([padded(each, most_tiles, 0) for each in fields], axis=1)
        ahead = [padded(batch.later_tokens(), num_tokens, 0)] if self._looks_ahead else []
        return [Launch(num_tokens, [tiles, *ahead])]

    def bind(self, layer: LayerCache) -> RunLaunch:
        num_kv_heads, _, block_size, head_size = layer.values.shape
        _, num_heads, _ = layer.queries.shape
        num_groups = num_heads // self._group
        block_bytes = 2 * block_size * self._padded_size * layer.values.itemsize
        sizes = {"NUM_HEADS": num_heads, "HEAD_SIZE": head_size, "PADDED_SIZE": self._padded_size}

        def run(num_tokens: Hashable, arrays: Sequence[Tensor]) -> None:
            tiles, lookaheads, *_ = *arrays, None
            assert isinstance(num_tokens, int) and tiles is not None
            num_parts = self._count_parts(num_tokens, len(tiles) * num_groups)
            results, log_totals = layer.outputs, None
            if num_parts > 1:
                shape = num_tokens, num_heads, num_parts
                results = results.new_empty((*shape, head_size), dtype=torch.float32)
                log_totals = results.new_empty(shape)
            _attend[len(tiles), num_groups, num_parts](
                *(layer.keys, layer.values, layer.queries, layer.sinks, results, log_totals, tiles),
                lookaheads,
                *(self._tables, layer.keys.stride(0), layer.scale, self._window or _NO_WINDOW),
                **sizes,
                GROUP=self._group,
                KV_HEAD_GROUPS=num_groups // num_kv_heads,
                BLOCK_SIZE=block_size,
                ROWS=self._tile_rows(num_tokens),
                PARTS=num_parts,
                num_stages=1 + min(_PREFETCHED_BYTES // block_bytes, 2),
            )
            if num_parts > 1:
                _merge[len(tiles), num_heads](
                    results, log_totals, layer.outputs, tiles, **sizes, PARTS=num_parts
                )

        return run

    def _tile_rows(self, num_tokens: int) -> int:
        most = _MOST_TILE_ROWS if num_tokens > _FEW_TOKENS else _LEAST_TILE_ROWS
        rows = max(min(_TILE_VALUES // self._padded_size, most), _LEAST_TILE_ROWS)
        return max(rows, int(triton.next_power_of_2(self._group)))

    def _count_parts(self, num_tokens: int, num_programs: int) -> int:
        if num_tokens > _FEW_TOKENS:
            return 1
        wanted = triton.next_power_of_2(triton.cdiv(_ENOUGH_PROGRAMS, num_programs))
        return min(int(wanted), _MOST_PARTS)


@triton.jit  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    keys,  # the compiler reads annotations, so only its own can be given
    values,
    queries,
    sinks,
    results,  # [tokens, heads, parts, head size]
    log_totals,  # [tokens, heads, parts]: of each part's softmax, if there are several
    tiles,
    lookaheads,  # [tokens], or None
    tables,
    head_stride,
    scale,
    window,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEAD_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
):
    tile = tiles + 4 * tl.program_id(0)
    first_token, num_tokens = tl.load(tile), tl.load(tile + 1).to(tl.int32)  # none in padding
    first_position, table = tl.load(tile + 2).to(tl.int32), tables + tl.load(tile + 3)
    group, part = tl.program_id(1).to(tl.int64), tl.program_id(2)
    kv_head = group // KV_HEAD_GROUPS

    rows, columns, slots = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE), tl.arange(0, BLOCK_SIZE)
    tokens, heads = rows // GROUP, group * GROUP + rows % GROUP
    places = (first_token + tokens) * NUM_HEADS + heads
    in_head = columns[None, :] < HEAD_SIZE
    is_real = (tokens[:, None] < num_tokens) & in_head
    q = tl.load(queries + places[:, None] * HEAD_SIZE + columns[None, :], mask=is_real, other=0.0)

    # The softmax is taken as the blocks go by, rescaling what is summed whenever the peak rises.
    peak = tl.full([ROWS], -1e30, tl.float32)
    if sinks is not None:  # noqa: SIM102 (the compiler decides this one)
        if part == 0:
            peak = tl.load(sinks + heads)
    total = tl.full([ROWS], 1.0, tl.float32)  # the weight of that first peak
    summed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    in_keys = columns[:, None] * BLOCK_SIZE + slots[None, :]
    in_values = slots[:, None] * HEAD_SIZE + columns[None, :]
    first_block = tl.maximum(first_position - window + 1, 0) // BLOCK_SIZE
    ahead, end = tl.zeros([ROWS], tl.int32), first_position + num_tokens
    if lookaheads is not None:
        ahead = tl.load(lookaheads + first_token + tokens, tokens < num_tokens, 0).to(tl.int32)
        end += tl.load(lookaheads + first_token + num_tokens - 1, num_tokens > 0, 0).to(tl.int32)
    for at in range(first_block + part, tl.cdiv(end, BLOCK_SIZE), PARTS):
        block = kv_head * head_stride + tl.load(table + at).to(tl.int64) * (BLOCK_SIZE * HEAD_SIZE)
        k = tl.load(keys + block + in_keys, mask=columns[:, None] < HEAD_SIZE, other=0.0)
        v = tl.load(values + block + in_values, mask=in_head, other=0.0)
        scores = tl.dot(q, k, input_precision="ieee") * scale
        distances = (first_position + tokens)[:, None] - (at * BLOCK_SIZE + slots)[None, :]
        is_seen = (distances >= -ahead[:, None]) & (distances < window)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        summed = tl.dot(weights.to(v.dtype), v, summed * kept[:, None], input_precision="ieee")
        peak = new_peak
    places = places * PARTS + part
    attended = (summed / total[:, None]).to(results.dtype.element_ty)
    tl.store(results + places[:, None] * HEAD_SIZE + columns[None, :], attended, mask=is_real)
    if PARTS > 1:
        tl.store(log_totals + places, peak + tl.log(total), mask=tokens < num_tokens)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(  # type: ignore[no-untyped-def]
    results,
    log_totals,
    outputs,
    tiles,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
):
    tile = tiles + 4 * tl.program_id(0)
    first_token, columns = tl.load(tile), tl.arange(0, PADDED_SIZE)
    for token in range(first_token, first_token + tl.load(tile + 1)):
        place = token * NUM_HEADS + tl.program_id(1)
        parts = place * PARTS + tl.arange(0, PARTS)
        logs = tl.load(log_totals + parts)
        weights = tl.exp(logs - tl.max(logs, 0))
        own = results + parts[:, None] * HEAD_SIZE + columns[None, :]
        each = tl.load(own, mask=columns[None, :] < HEAD_SIZE, other=0.0)
        merged = tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0)
        target = outputs + place * HEAD_SIZE + columns
        tl.store(target, merged.to(outputs.dtype.element_ty), mask=columns < HEAD_SIZE)
