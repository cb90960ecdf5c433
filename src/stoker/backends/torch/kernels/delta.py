"""The gated delta rule as two kernels: the convolution, and then the recurrence.

A program of the second keeps a few columns of one head's state in registers while tokens go by.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.delta import LayerState
from stoker.backends.torch.launches import Launch, RunLaunch, padded
from stoker.bucketing.shapes import Bucket, Limits
from stoker.core.backend import StepBatch

_CONVOLVED_TOKENS, _CONVOLVED_CHANNELS = 32, 64  # at once, by one program
_STATE_COLUMNS = 16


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
            mixed = layer.inputs.new_empty((num_tokens, channels), dtype=torch.float32)
            _convolve[len(sequences), triton.cdiv(channels, _CONVOLVED_CHANNELS)](
                *(layer.histories, layer.inputs, layer.convolution, mixed, sequences),
                CHANNELS=channels,
                TAPS=taps,
                PADDED_TAPS=triton.next_power_of_2(taps),
                ROWS=_CONVOLVED_TOKENS,
                COLUMNS=_CONVOLVED_CHANNELS,
            )
            _recur[triton.cdiv(value_size, _STATE_COLUMNS), num_heads, len(sequences)](
                *(layer.matrices, mixed, layer.decays, layer.strengths, layer.outputs),
                *(layer.decay_rate, layer.decay_bias, sequences),
                NUM_KEY_HEADS=(channels - num_heads * value_size) // (2 * key_size),
                NUM_HEADS=num_heads,
                KEY_SIZE=key_size,
                PADDED_SIZE=triton.next_power_of_2(key_size),
                VALUE_SIZE=value_size,
                COLUMNS=_STATE_COLUMNS,
                num_warps=1,  # so that sums over a key need no shared memory
            )

        return run


@triton.jit  # type: ignore[untyped-decorator]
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
    mixed,
    sequences,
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
        start = 0
        while start < length:
            tokens = start + tl.arange(0, ROWS)
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for tap in tl.static_range(TAPS):
                earlier = tokens + (tap + 1 - TAPS)
                x = _inputs_at(earlier, history, own, is_column, length, past_len, CHANNELS, TAPS)
                total += x * tl.load(convolution + tap * CHANNELS + columns, mask=is_column)
            places = mixed + (first_token + tokens[:, None]) * CHANNELS + columns
            tl.store(places, total * tl.sigmoid(total), mask=is_column & (tokens[:, None] < length))
            start += ROWS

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
    strengths,
    outputs,
    decay_rate,
    decay_bias,
    sequences,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    head, sequence = tl.program_id(1), sequences + 4 * tl.program_id(2)
    token, length = tl.load(sequence), tl.load(sequence + 1)  # none, if it is padding
    past_len, block = tl.load(sequence + 2), tl.load(sequence + 3)
    rows, columns = tl.arange(0, PADDED_SIZE), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    is_inside = is_row[:, None] & is_column[None, :]
    places = matrices + ((block * NUM_HEADS + head) * KEY_SIZE + rows[:, None]) * VALUE_SIZE
    places += columns[None, :]
    state = tl.zeros([PADDED_SIZE, COLUMNS], tl.float32)
    if past_len > 0:
        state = tl.load(places, mask=is_inside, other=0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)

    key_width: tl.constexpr = NUM_KEY_HEADS * KEY_SIZE
    in_key = head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_SIZE + rows
    in_value = head * VALUE_SIZE + columns
    end = token + length
    while token < end:
        own = mixed + token * (2 * key_width + NUM_HEADS * VALUE_SIZE)
        q = tl.load(own + in_key, mask=is_row, other=0.0)
        k = tl.load(own + key_width + in_key, mask=is_row, other=0.0)
        v = tl.load(own + 2 * key_width + in_value, mask=is_column, other=0.0)
        decay = tl.load(decays + token * NUM_HEADS + head).to(tl.float32) + bias
        strength = tl.load(strengths + token * NUM_HEADS + head).to(tl.float32)
        q *= tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * KEY_SIZE)
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
        state *= tl.exp(-rate * softplus)
        update = tl.sigmoid(strength) * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * update[None, :]
        result = tl.sum(state * q[:, None], 0).to(outputs.dtype.element_ty)
        tl.store(outputs + token * NUM_HEADS * VALUE_SIZE + in_value, result, mask=is_column)
        token += 1
    if length > 0:
        tl.store(places, state, mask=is_inside)
