"""A recurrent layer as two kernels: the convolution, and then any recurrence.

A program of the second keeps a few columns of one head's state in registers, and advances it a
chunk of tokens at a time, as `chunked_delta` does.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.shapes import Bucket, Limits
from stoker.backends.torch.launches import LEAST_LOG_DECAY, Launch, LayerState, RunLaunch, padded

_CONVOLVED_TOKENS, _CONVOLVED_CHANNELS = 32, 64  # at once, by one program
_LOG_CHUNK_TOKENS, _STATE_COLUMNS = 4, 32  # longer chunks were slower on an H100
_LEAST_LOG_DECAY = tl.constexpr(LEAST_LOG_DECAY)


class KernelDelta:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def plan(self, batch: StepBatch, num_tokens: int, only: Bucket | None) -> list[Launch]:
        starts, count = batch.token_starts, min(num_tokens, self._limits.max_num_seqs)
        fields = (starts[:-1], np.diff(starts), batch.past_lens, batch.state_ids)
        return [Launch(num_tokens, [np.stack([padded(each, count, 0) for each in fields], axis=1)])]

    def bind(self, layer: LayerState) -> RunLaunch:
        _, num_heads, key_size, value_size = layer.matrices.shape
        taps, channels = layer.convolution.shape

        def run(num_tokens: Hashable, arrays: Sequence[Tensor]) -> None:
            (sequences,) = arrays
            assert isinstance(num_tokens, int)
            mixed = layer.outputs
            if key_size:
                mixed = mixed.new_empty((num_tokens, channels), dtype=torch.float32)
            _convolve[len(sequences), triton.cdiv(channels, _CONVOLVED_CHANNELS)](
                *(layer.histories, layer.inputs, layer.convolution, layer.convolution_bias),
                *(mixed, sequences),
                HAS_SILU=key_size > 0,
                CHANNELS=channels,
                TAPS=taps,
                PADDED_TAPS=triton.next_power_of_2(taps),
                ROWS=_CONVOLVED_TOKENS,
                COLUMNS=_CONVOLVED_CHANNELS,
            )
            if not key_size:
                return
            _recur[triton.cdiv(value_size, _STATE_COLUMNS), num_heads, len(sequences)](
                *(layer.matrices, mixed, layer.decays, layer.strengths, layer.outputs),
                *(layer.decay_rate, layer.decay_bias, layer.skip, sequences),
                NUM_KEY_HEADS=(channels - num_heads * value_size) // (2 * key_size),
                NUM_HEADS=num_heads,
                KEY_SIZE=key_size,
                PADDED_SIZE=max(triton.next_power_of_2(key_size), 16),
                VALUE_SIZE=value_size,
                COLUMNS=_STATE_COLUMNS,
                LOG_TOKENS=_LOG_CHUNK_TOKENS,
                # The GPU's default rounds factors less than 16-bit activations already are.
                PRECISION="ieee" if layer.inputs.dtype == torch.float32 else None,
                num_stages=2,
            )

        return run


@triton.jit
def _inputs_at(tokens, history, inputs, is_column, length, past_len, CHANNELS, TAPS):  # type: ignore[no-untyped-def]
    """Rows of a sequence's inputs. Those before token 0 are from earlier steps."""
    tokens = tokens[:, None]
    is_new = is_column & (tokens >= 0) & (tokens < length)
    new = tl.load(inputs + tokens * CHANNELS, mask=is_new, other=0.0).to(tl.float32)
    is_old = is_column & (tokens < 0) & (tokens + past_len >= 0)
    return new + tl.load(history + (tokens + TAPS - 1) * CHANNELS, mask=is_old, other=0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _convolve(  # type: ignore[no-untyped-def]
    histories,
    inputs,
    convolution,
    bias,
    mixed,
    sequences,
    HAS_SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    sequence = sequences + 4 * tl.program_id(0)
    first_token, length = tl.load(sequence), tl.load(sequence + 1)
    past_len, state = tl.load(sequence + 2), tl.load(sequence + 3)
    if length > 0:  # else it is padding
        columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        is_column = columns < CHANNELS
        history = histories + state * (TAPS - 1) * CHANNELS + columns
        own = inputs + first_token * CHANNELS + columns
        for start in range(0, length, ROWS):
            tokens = start + tl.arange(0, ROWS)
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for tap in tl.static_range(TAPS):
                earlier = tokens + (tap + 1 - TAPS)
                x = _inputs_at(earlier, history, own, is_column, length, past_len, CHANNELS, TAPS)
                total += x * tl.load(convolution + tap * CHANNELS + columns, mask=is_column)
            if bias is not None:
                total += tl.load(bias + columns, mask=is_column)
            if HAS_SILU:
                total *= tl.sigmoid(total)
            places = mixed + (first_token + tokens[:, None]) * CHANNELS + columns
            tl.store(
                places,
                total.to(mixed.dtype.element_ty),
                mask=is_column & (tokens[:, None] < length),
            )

        slots = tl.arange(0, PADDED_TAPS)
        latest = length + slots + (1 - TAPS)
        kept = _inputs_at(latest, history, own, is_column, length, past_len, CHANNELS, TAPS)
        tl.debug_barrier()  # other threads may still be reading the history
        is_slot = is_column & (slots[:, None] < TAPS - 1)
        tl.store(history + slots[:, None] * CHANNELS, kept, mask=is_slot)


@triton.jit  # type: ignore[untyped-decorator]
def _recur(  # type: ignore[no-untyped-def]
    matrices,
    mixed,
    decays,
    strengths,  # None for a selective scan
    outputs,
    decay_rate,
    decay_bias,
    skip,
    sequences,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LOG_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head, sequence = tl.program_id(1), sequences + 4 * tl.program_id(2)
    first_token, length = tl.load(sequence), tl.load(sequence + 1).to(tl.int32)  # none in padding
    past_len, block = tl.load(sequence + 2), tl.load(sequence + 3)
    rows, columns = tl.arange(0, PADDED_SIZE), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = (rows < KEY_SIZE)[None, :], (columns < VALUE_SIZE)[None, :]
    is_inside = (rows < KEY_SIZE)[:, None] & in_value
    places = matrices + ((block * NUM_HEADS + head) * KEY_SIZE + rows[:, None]) * VALUE_SIZE
    places += columns[None, :]
    state = tl.zeros([PADDED_SIZE, COLUMNS], tl.float32)
    if past_len > 0:
        state = tl.load(places, mask=is_inside, other=0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)

    key_width: tl.constexpr = NUM_KEY_HEADS * KEY_SIZE
    key_columns = head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_SIZE + rows[None, :]
    value_columns = head * VALUE_SIZE + columns[None, :]
    offsets = tl.arange(0, 1 << LOG_TOKENS)
    later, earlier = offsets[:, None], offsets[None, :]
    for start in range(0, length, 1 << LOG_TOKENS):
        # Past the end, a key of zeros writes nothing to the state.
        tokens, is_real = first_token + start + offsets, start + offsets < length
        own = mixed + tokens[:, None] * (2 * key_width + NUM_HEADS * VALUE_SIZE)
        q = tl.load(own + key_columns, mask=is_real[:, None] & in_key, other=0.0)
        k = tl.load(own + key_width + key_columns, mask=is_real[:, None] & in_key, other=0.0)
        v = tl.load(
            own + 2 * key_width + value_columns, mask=is_real[:, None] & in_value, other=0.0
        )
        gates = tokens * NUM_HEADS + head
        decay = tl.load(decays + gates, mask=is_real, other=0.0).to(tl.float32) + bias
        softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
        log_decay = tl.where(is_real, tl.maximum(-rate * softplus, _LEAST_LOG_DECAY), 0.0)
        since_start = tl.cumsum(log_decay, 0)
        whole = tl.min(since_start, 0)
        from_start = tl.exp(since_start)[:, None]
        gaps = since_start[:, None] - since_start[None, :]
        between = tl.exp(tl.where(later >= earlier, gaps, float("-inf")))

        if strengths is not None:
            q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * KEY_SIZE)[:, None]
            k *= tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
            strength = tl.load(strengths + gates, mask=is_real, other=0.0).to(tl.float32)
            strength = tl.sigmoid(strength)[:, None]
            overlaps = strength * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
            inverse = _invert(overlaps, later, earlier, LOG_TOKENS, PRECISION)
            errors = v - from_start * tl.dot(k, state, input_precision=PRECISION)
            updates = tl.dot(inverse, strength * errors, input_precision=PRECISION)
        else:
            updates = softplus[:, None] * v
        reach = between * tl.dot(q, tl.trans(k), input_precision=PRECISION)
        result = from_start * tl.dot(q, state, input_precision=PRECISION)
        result = tl.dot(reach, updates, result, input_precision=PRECISION)
        if skip is not None:
            result += tl.load(skip + head) * v
        tl.store(
            outputs + tokens[:, None] * (NUM_HEADS * VALUE_SIZE) + value_columns,
            result.to(outputs.dtype.element_ty),
            mask=is_real[:, None] & in_value,
        )
        updates *= tl.exp(whole - since_start)[:, None]
        state = tl.dot(tl.trans(k), updates, state * tl.exp(whole), input_precision=PRECISION)
    if length > 0:
        tl.store(places, state, mask=is_inside)


@triton.jit  # type: ignore[untyped-decorator]
def _invert(lower, row, column, LOG_SIZE: tl.constexpr, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of a lower triangular matrix, taking its diagonal for ones. Its blocks double each time."""
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in tl.static_range(1, LOG_SIZE):
        corners = tl.where((row ^ column) >> level == 1, lower, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse
