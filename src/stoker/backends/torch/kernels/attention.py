"""Attention as one Triton kernel, which reads the cache where it lies.

It takes sequences of any lengths in one launch, so a step's only shape is its number of tokens.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.attention import LayerCache, within_window
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.launches import Launch, RunLaunch, padded, run_offsets
from stoker.bucketing.shapes import Bucket, Limits
from stoker.core.backend import CacheSpec, StepBatch

# A row is one head of one token; a tile's rows share a sequence and a KV head.
_LEAST_TILE_ROWS, _MOST_TILE_ROWS = 16, 64
_TILE_VALUES = 8192  # of running sums, which must fit in registers
_NO_WINDOW = 2**30


class KernelAttention:
    def __init__(self, device: Device, limits: Limits, spec: CacheSpec, num_heads: int) -> None:
        self._limits = limits
        self._window = spec.window
        self._padded_size = max(triton.next_power_of_2(spec.head_size), 16)
        group = num_heads // spec.num_kv_heads
        rows = min(_TILE_VALUES // self._padded_size, _MOST_TILE_ROWS)
        self._tile_rows = max(rows, _LEAST_TILE_ROWS, triton.next_power_of_2(group))
        self._tile_tokens = self._tile_rows // group
        # It stays in place, so that a step sends only the entries that it has.
        most_entries = limits.max_batch * limits.sequence_blocks
        self._tables = torch.zeros(most_entries, dtype=torch.int32, device=device.handle)

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        batch = within_window(batch, self._window, self._limits.block_size)
        entries = torch.from_numpy(batch.block_ids)
        self._tables[: len(entries)].copy_(entries, non_blocking=True)
        step, limits = self._tile_tokens, self._limits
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
        most_sequences = min(num_tokens, limits.max_num_seqs)
        most_tiles = most_sequences + (num_tokens - most_sequences) // step
        tiles = np.stack([padded(each, most_tiles, 0) for each in fields], axis=1)
        return [Launch("tiles", [tiles])]

    def bind(self, layer: LayerCache) -> RunLaunch:
        num_kv_heads, _, block_size, head_size = layer.values.shape

        def run(key: Hashable, arrays: Sequence[Tensor]) -> None:
            (tiles,) = arrays
            _attend[len(tiles), num_kv_heads](
                *(layer.keys, layer.values, layer.queries, layer.outputs, layer.sinks),
                *(
                    tiles,
                    self._tables,
                    layer.keys.stride(0),
                    layer.scale,
                    self._window or _NO_WINDOW,
                ),
                NUM_HEADS=layer.queries.shape[1],
                GROUP=layer.queries.shape[1] // num_kv_heads,
                HEAD_SIZE=head_size,
                PADDED_SIZE=self._padded_size,
                BLOCK_SIZE=block_size,
                ROWS=self._tile_rows,
            )

        return run


@triton.jit  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    keys,  # the compiler reads annotations, so only its own can be given
    values,
    queries,
    outputs,
    sinks,
    tiles,
    tables,
    head_stride,
    scale,
    window,
    NUM_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
):
    tile = tiles + 4 * tl.program_id(0)
    first_token, num_tokens = tl.load(tile), tl.load(tile + 1)  # none in a padding tile
    first_position, table = tl.load(tile + 2), tables + tl.load(tile + 3)
    kv_head = tl.program_id(1).to(tl.int64)

    rows, columns, slots = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE), tl.arange(0, BLOCK_SIZE)
    tokens = rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    places = ((first_token + tokens) * NUM_HEADS + heads)[:, None] * HEAD_SIZE + columns[None, :]
    in_head = columns[None, :] < HEAD_SIZE
    is_real = (tokens[:, None] < num_tokens) & in_head
    q = tl.load(queries + places, mask=is_real, other=0.0)

    # The softmax is taken as the blocks go by, rescaling what is summed whenever the peak rises.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + heads), total + 1
    summed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    in_keys = columns[:, None] * BLOCK_SIZE + slots[None, :]
    in_values = slots[:, None] * HEAD_SIZE + columns[None, :]
    start = tl.maximum(first_position - window + 1, 0) // BLOCK_SIZE * BLOCK_SIZE
    while start < first_position + num_tokens:
        block_id = tl.load(table + start // BLOCK_SIZE).to(tl.int64)
        block = kv_head * head_stride + block_id * (BLOCK_SIZE * HEAD_SIZE)
        k = tl.load(keys + block + in_keys, mask=columns[:, None] < HEAD_SIZE, other=0.0)
        v = tl.load(values + block + in_values, mask=in_head, other=0.0)
        scores = tl.dot(q, k, input_precision="ieee") * scale
        distances = (first_position + tokens)[:, None] - (start + slots)[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        summed = summed * kept[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak
        start += BLOCK_SIZE
    attended = summed / tl.maximum(total, 1.0)[:, None]
    tl.store(outputs + places, attended.to(outputs.dtype.element_ty), mask=is_real)
