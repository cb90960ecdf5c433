"""Attention over the keys that an indexer chooses. The rest are read too, and masked."""

import numpy as np
import torch
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.shapes import Bucket
from stoker.backends.torch.functions import rms_norm, rope, rope_factors
from stoker.backends.torch.gather_attention import GatherAttention, attend_decode, attend_prompt
from stoker.backends.torch.launches import (
    Indices,
    Launch,
    LayerCache,
    LayerIndex,
    RunLaunch,
    padded,
    run_offsets,
)

_Fixed = tuple[Tensor, Tensor, Tensor, Tensor, float, None, None]  # `attend_prompt`'s first

_ABOVE_NONE = 1e-30  # so that a group which scores 0 still outranks an empty place


class SparseAttention(GatherAttention):
    def bind(self, layer: LayerCache) -> RunLaunch:
        fixed = layer.keys, layer.values, layer.queries, layer.outputs, layer.scale, None, None
        decode = self._device.bind(_decode, [fixed, layer.index, self._limits.sequence_blocks])
        prompt = self._device.bind(_prompt, [fixed, layer.index])
        return lambda key, arrays: (decode if key == "decode" else prompt)(*arrays)

    def _decode(self, batch: StepBatch, bucket: Bucket, sequences: Indices) -> Launch:
        launch = super()._decode(batch, bucket, sequences)
        places = padded(run_offsets(np.diff(batch.block_starts)[sequences]), bucket.blocks, 0)
        return launch._replace(arrays=[*launch.arrays, places])


def _scores(index: LayerIndex, queries: Tensor, blocks: Tensor, starts: Tensor) -> Tensor:
    """`[runs, queries, groups]`, from queries `[runs, queries, heads, size]`, blocks
    `[runs, blocks]` and the position at which each run starts."""
    size, weights = index.keys.shape[2], index.weights
    groups = index.keys[blocks].view(len(blocks), -1, weights.group, size).float().mean(2)
    firsts = starts[:, None] + torch.arange(groups.shape[1], device=starts.device) * weights.group
    factors = rope_factors(firsts.flatten(), weights.frequencies, weights.gain)
    keys = rope(rms_norm(groups.flatten(0, 1), weights.norm, weights.eps), factors, size)
    return (queries.float() @ keys.view_as(groups).mT[:, None]).relu().sum(2)


def _highest(scores: Tensor, count: int) -> Tensor:
    chosen = scores.topk(min(count, scores.shape[-1]), sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True)


def _prompt(
    fixed: _Fixed, index: LayerIndex, rows: Tensor, positions: Tensor, tables: Tensor
) -> None:
    group = index.weights.group
    scores = _scores(index, index.queries[rows], tables, torch.zeros_like(tables[:, 0]))
    is_whole = (
        torch.arange(scores.shape[2], device=rows.device) < (positions[..., None] + 1) // group
    )
    chosen = _highest(torch.where(is_whole, scores, -1), index.weights.top) | ~is_whole
    attend_prompt(*fixed, rows, positions, tables, None, chosen.repeat_interleave(group, 2))


def _decode(fixed: _Fixed, index: LayerIndex, most_blocks: int, *arrays: Tensor) -> None:
    rows, blocks, owners, distances, places = arrays
    group, width = index.weights.group, min(len(blocks), most_blocks)
    queries = index.queries[rows[owners]][:, None]
    scores = _scores(index, queries, blocks[:, None], places * index.keys.shape[1])[:, 0]
    is_whole = torch.arange(scores.shape[1], device=rows.device) < (distances[:, None] + 1) // group
    # A row for each sequence. Padding shares a real block's place, and adds nothing to it.
    slots = owners * width + places
    ranks = scores.new_zeros(len(rows) * width, scores.shape[1])
    ranks = ranks.index_add(0, slots, torch.where(is_whole, scores + _ABOVE_NONE, 0))
    highest = _highest(ranks.view(len(rows), -1), index.weights.top).view_as(ranks)
    chosen = highest.index_select(0, slots) | ~is_whole
    attend_decode(*fixed, rows, blocks, owners, distances, chosen.repeat_interleave(group, 1))
