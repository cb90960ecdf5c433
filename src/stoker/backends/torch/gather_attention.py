"""Attention in plain PyTorch: it gathers the blocks that a call needs, and masks the rest.

A call's shapes follow from its bucket alone, since it reads and writes buffers of a fixed size.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.calls import Call, Shapes, plan_calls
from stoker.backends.bucketing.shapes import Bucket, Limits
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.launches import (
    Indices,
    Launch,
    LayerCache,
    RunLaunch,
    padded,
    padded_runs,
    run_offsets,
)

_SINK_COLUMNS = 8  # one is needed, but fused attention wants a head size that is a multiple of 8


class GatherAttention:
    def __init__(
        self,
        device: Device,
        shapes: Shapes,
        limits: Limits,
        window: int | None,
        spare_block: int,
        looks_ahead: bool = False,
    ) -> None:
        self._device = device
        self._shapes = shapes
        self._limits = limits
        self._window = window
        self._looks_ahead = looks_ahead
        self._spare_block = spare_block
        self._spare_row = limits.max_num_batched_tokens

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        batch = batch.within_window(self._window, self._limits.block_size)
        lengths = np.diff(batch.token_starts).tolist()
        calls = plan_calls(self._shapes, batch.past_lens.tolist(), lengths)
        return [
            (self._decode if call.bucket.query == 1 else self._prompt)(
                batch, call.bucket, np.array(call.sequences, np.intp)
            )
            for call in (calls if only is None else [Call(only, [])])
        ]

    def bind(self, layer: LayerCache) -> RunLaunch:
        fixed = [layer.keys, layer.values, layer.queries, layer.outputs, layer.scale, layer.sinks]
        decode, prompt = (
            self._device.bind(each, [*fixed, self._window])
            for each in (attend_decode, attend_prompt)
        )
        return lambda key, arrays: (decode if key == "decode" else prompt)(*arrays)

    def _decode(self, batch: StepBatch, bucket: Bucket, sequences: Indices) -> Launch:
        counts = np.diff(batch.block_starts)[sequences]
        places = run_offsets(counts)
        blocks = batch.block_ids[np.repeat(batch.block_starts[sequences], counts) + places]
        owners = np.repeat(np.arange(len(sequences)), counts)
        distances = batch.past_lens[sequences][owners] - places * self._limits.block_size
        arrays = [
            padded(batch.token_starts[sequences], bucket.batch, self._spare_row),
            padded(blocks, bucket.blocks, self._spare_block),
            padded(owners, bucket.blocks, 0),
            padded(distances, bucket.blocks, -1),
        ]
        return Launch("decode", arrays, bucket.blocks - len(blocks))

    def _prompt(self, batch: StepBatch, bucket: Bucket, sequences: Indices) -> Launch:
        limits = self._limits
        # The new tokens may begin part of the way into a block.
        width = bucket.blocks + (bucket.query - 2) // limits.block_size + 2
        width = min(width, limits.sequence_blocks)
        rows = padded_runs(batch.token_starts, sequences, bucket.batch, bucket.query)
        places = padded_runs(batch.block_starts, sequences, bucket.batch, width)
        arrays = [
            np.where(rows < 0, self._spare_row, rows),
            np.append(batch.positions, 0)[rows],
            np.append(batch.block_ids, self._spare_block)[places],
        ]
        if self._looks_ahead:
            arrays.append(np.append(batch.later_tokens(), 0)[rows])
        return Launch("prompt", arrays, int((places < 0).sum()))


def _visible(distances: Tensor, window: int | None) -> Tensor:
    return distances >= 0 if window is None else (distances >= 0) & (distances < window)


def attend_prompt(
    keys: Tensor,
    values: Tensor,
    queries: Tensor,
    outputs: Tensor,
    scale: float,
    sinks: Tensor | None,
    window: int | None,
    rows: Tensor,  # [batch, query]
    positions: Tensor,  # likewise
    tables: Tensor,  # [batch, blocks]
    lookaheads: Tensor | None = None,  # [batch, query]
    chosen: Tensor | None = None,  # [batch, query, keys]
) -> None:
    blocks, shape = tables.flatten(), (len(keys), len(tables), -1, queries.shape[2])
    # Copied even where one block could be a view: fused attention needs a key's values side by
    # side, and Inductor fails on the unfused form.
    k = keys.index_select(1, blocks).transpose(2, 3).contiguous().view(shape).transpose(0, 1)
    v = values.index_select(1, blocks).reshape(shape).transpose(0, 1)
    distances = positions[:, None, :, None] - torch.arange(k.shape[2], device=k.device)
    q, mask = queries[rows].transpose(1, 2), _visible(distances, window)
    if lookaheads is not None:
        mask = mask | ((distances < 0) & (distances + lookaheads[:, None, :, None] >= 0))
    if chosen is not None:
        mask = mask & chosen[:, None]
    if sinks is not None:
        q, k, v, mask = _with_sink(q, k, v, mask, sinks / scale)
    attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    outputs[rows] = attended.transpose(1, 2)[..., : outputs.shape[2]]


def _with_sink(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, products: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Adds a token with no value, whose key gives each head's `products` through a new column."""
    q = functional.pad(q, (0, _SINK_COLUMNS))
    k, v = (functional.pad(each, (0, _SINK_COLUMNS, 0, 1)) for each in (k, v))
    q[..., -1] = products[:, None]
    k[:, :, -1, -1] = 1
    return q, k, v, torch.cat([mask, torch.ones_like(mask[..., :1])], -1)


def attend_decode(
    keys: Tensor,
    values: Tensor,
    queries: Tensor,
    outputs: Tensor,
    scale: float,
    sinks: Tensor | None,
    window: int | None,
    rows: Tensor,  # [batch]
    blocks: Tensor,  # of all sequences, end to end, so a short one is not padded to a long one
    owners: Tensor,  # of each block
    distances: Tensor,  # from the start of each block to its owner's new token
    chosen: Tensor | None = None,  # [blocks, block size]
) -> None:
    num_kv_heads, _, block_size, head_size = values.shape
    q = torch.unflatten(queries[rows], 1, (num_kv_heads, -1)).transpose(0, 1) * scale
    # [KV heads, blocks, heads in a group, block size]
    scores = (q.index_select(1, owners) @ keys.index_select(1, blocks)).float()
    offsets = torch.arange(block_size, device=keys.device)
    mask = _visible(distances[:, None] - offsets, window)
    scores = torch.where((mask if chosen is None else mask & chosen)[:, None], scores, -torch.inf)

    # A softmax over all the blocks that have one owner.
    block_peaks = scores.amax(3)
    floors = scores.new_full(q.shape[:3], torch.finfo(torch.float32).min)
    if sinks is not None:
        floors = sinks.view(num_kv_heads, 1, -1).expand_as(floors)
    peaks = floors.scatter_reduce(1, owners[:, None].expand_as(block_peaks), block_peaks, "amax")
    weights = torch.exp(scores - peaks.index_select(1, owners)[..., None])
    parts = (weights.to(values.dtype) @ values.index_select(1, blocks)).float()
    totals = torch.exp(floors - peaks).index_add(1, owners, weights.sum(3))
    sums = peaks.new_zeros((*peaks.shape, head_size)).index_add(1, owners, parts)
    attended = sums / totals[..., None]
    outputs[rows] = attended.transpose(0, 1).flatten(1, 2).to(outputs.dtype)
