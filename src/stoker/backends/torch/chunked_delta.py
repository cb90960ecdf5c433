"""Recurrent layers in plain PyTorch, many tokens at a time.

Within a chunk, the delta rule's updates depend on each other through a triangular system. Solving
it turns the recurrence into a few matrix products for each chunk. A selective scan has no system.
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
    LEAST_LOG_DECAY,
    Indices,
    Launch,
    LayerState,
    RunLaunch,
    padded,
    padded_runs,
)

_CHUNK_TOKENS = 64


class ChunkedDelta:
    """It takes attention's buckets, as if nothing were cached."""

    def __init__(self, device: Device, shapes: Shapes, limits: Limits, spare_state: int) -> None:
        self._device = device
        self._shapes = shapes
        self._spare_state = spare_state
        self._spare_row = limits.max_num_batched_tokens

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        lengths = np.diff(batch.token_starts).tolist()
        calls = plan_calls(self._shapes, [0] * len(lengths), lengths)
        return [
            self._launch(batch, call.bucket, np.array(call.sequences, np.intp))
            for call in (calls if only is None else [Call(only, [])])
        ]

    def bind(self, layer: LayerState) -> RunLaunch:
        advance = self._device.bind(_advance, [self._device.solves_triangles, *layer])
        return lambda key, arrays: advance(*arrays)

    def _launch(self, batch: StepBatch, bucket: Bucket, sequences: Indices) -> Launch:
        rows = padded_runs(batch.token_starts, sequences, bucket.batch, bucket.query)
        arrays = [
            np.where(rows < 0, self._spare_row, rows),
            padded(batch.state_ids[sequences], bucket.batch, self._spare_state),
            padded(batch.past_lens[sequences], bucket.batch, 0),
        ]
        return Launch("chunks", arrays)


def _advance(
    has_solver: bool,
    matrices: Tensor,
    histories: Tensor,
    inputs: Tensor,
    decays: Tensor | None,
    strengths: Tensor | None,
    outputs: Tensor,
    convolution: Tensor,
    convolution_bias: Tensor | None,
    decay_rate: Tensor,
    decay_bias: Tensor,
    skip: Tensor | None,
    rows: Tensor,  # [batch, query]
    states: Tensor,  # [batch]
    past_lens: Tensor,  # likewise
) -> None:
    _, num_heads, key_size, value_size = matrices.shape
    is_real, is_new = rows < len(inputs) - 1, (past_lens == 0)[:, None, None]
    history = histories.index_select(0, states).masked_fill_(is_new, 0)
    mixed, history = _convolve(history, inputs[rows].float(), convolution, is_real.sum(1))
    histories.index_copy_(0, states, history)
    if convolution_bias is not None:
        mixed = mixed + convolution_bias
    if decays is None:
        outputs[rows] = mixed.to(outputs.dtype)
        return
    mixed, is_delta = functional.silu(mixed), strengths is not None

    def key_heads(x: Tensor, length: float) -> Tensor:
        heads = torch.unflatten(x, 2, (-1, 1, key_size))
        if is_delta:
            heads = heads * torch.rsqrt(heads.square().sum(4, keepdim=True) + 1e-6) * length
        return heads.expand(-1, -1, -1, num_heads // heads.shape[2], -1).flatten(2, 3)

    key_width = (mixed.shape[2] - num_heads * value_size) // 2
    q, k, v = torch.split(mixed, [key_width, key_width, num_heads * value_size], dim=2)
    # Padding neither decays the state nor writes to it.
    steps = functional.softplus(decays[rows].float() + decay_bias)
    gates = -decay_rate * steps, steps if strengths is None else strengths[rows].float().sigmoid()
    by_token = [
        key_heads(q, key_size**-0.5),
        key_heads(k, 1),
        torch.unflatten(v, 2, (num_heads, value_size)),
        *(torch.where(is_real[:, :, None], gate, 0)[..., None] for gate in gates),
    ]
    by_head = [each.transpose(1, 2).flatten(0, 1) for each in by_token]
    state = matrices.index_select(0, states).masked_fill_(is_new[..., None], 0)
    results = [
        _chunk(
            is_delta,
            has_solver,
            state.flatten(0, 1),
            *(each[:, start : start + _CHUNK_TOKENS] for each in by_head),
        )
        for start in range(0, rows.shape[1], _CHUNK_TOKENS)
    ]
    matrices.index_copy_(0, states, state)
    result = torch.unflatten(torch.cat(results, 1), 0, (-1, num_heads))
    result = result.transpose(1, 2)
    if skip is not None:
        result = result + by_token[2] * skip[:, None]
    outputs[rows] = result.flatten(2).to(outputs.dtype)


def _convolve(history: Tensor, x: Tensor, taps: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the history that each sequence's last real token leaves."""
    joined, count = torch.cat([history, x], 1), x.shape[1]
    total = joined[:, :count] * taps[0]
    for tap in range(1, len(taps)):
        total.addcmul_(joined[:, tap : tap + count], taps[tap])
    latest = lengths[:, None] + torch.arange(len(taps) - 1, device=x.device)
    return total, joined.gather(1, latest[..., None].expand_as(history))


def _chunk(
    is_delta: bool,
    has_solver: bool,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    strengths: Tensor,
) -> Tensor:
    """Advances `state` in place. The others are `[heads of all sequences, tokens, width]`."""

    def kept(log_decay: Tensor) -> Tensor:
        return log_decay.clamp(LEAST_LOG_DECAY, 0).exp()

    since_start = log_decays.clamp(min=LEAST_LOG_DECAY).cumsum(1)
    between = kept(since_start - since_start.mT).tril()  # [later token, earlier token]
    from_start, to_end = kept(since_start), kept(since_start[:, -1:] - since_start)
    if is_delta:
        recalled, answered = (torch.cat([k, q], 1) @ state).chunk(2, dim=1)
        updates = strengths * (v - from_start * recalled)
    else:
        answered, updates = q @ state, strengths * v
    if is_delta and q.shape[1] > 1:
        overlaps = strengths * between * (k @ k.mT)
        if has_solver:
            updates = torch.linalg.solve_triangular(
                overlaps, updates, upper=False, unitriangular=True
            )
        else:
            updates = unit_lower_inverse(overlaps) @ updates
    state.mul_(from_start[:, -1:]).baddbmm_((to_end * k).mT, updates)
    return torch.baddbmm(from_start * answered, between * (q @ k.mT), updates)


def unit_lower_inverse(matrices: Tensor) -> Tensor:
    """From products alone. The diagonal is taken as ones, and what is above it as zeros.

    Each round joins pairs of inverted diagonal blocks. A power series would take as few products,
    but its terms overflow where tokens repeat.
    """
    places = torch.arange(matrices.shape[-1], device=matrices.device)
    inverse = (places[:, None] == places).to(matrices.dtype).expand_as(matrices)
    for level in range((len(places) - 1).bit_length()):
        blocks = places // 2**level
        joins = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ torch.where(joins, matrices, 0) @ inverse
    return inverse
