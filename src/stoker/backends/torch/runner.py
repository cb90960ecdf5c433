"""Runs a recorded model over its cache. It exists only once its shapes do."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch.attention import Attention, LayerCache, padded
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.gather_attention import GatherAttention
from stoker.backends.torch.recorder import POSITIONS, TOKEN_IDS, Attend, Dense, Program, Value
from stoker.bucketing.calls import Shapes
from stoker.bucketing.shapes import Bucket, Limits
from stoker.core.backend import StepBatch

_Values = dict[Value, Tensor]
_Launches = list[tuple[Hashable, Sequence[Tensor]]]
_Slots = tuple[Tensor, Tensor]  # each token's block, and its place there
_Stage = Callable[[_Values, _Slots, _Launches], None]


class Runner:
    """Pieces hand over through buffers of a fixed size, so that each has only its own shape."""

    def __init__(
        self, program: Program, device: Device, dtype: torch.dtype, shapes: Shapes, limits: Limits
    ) -> None:
        self.shapes = shapes
        self.padding_tokens = self.padding_blocks = 0
        self.caches: list[Tensor] = []  # each is [KV heads, blocks, ...]
        self._device = device
        self._dtype = dtype
        self._limits = limits
        self._zeros = partial(torch.zeros, dtype=dtype, device=device.handle)
        self._buffers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        attends = [stage for stage in program.body if isinstance(stage, Attend)]
        self.attention: Attention = GatherAttention(device, shapes, limits)
        if device.has_kernel:
            from stoker.backends.torch.kernel_attention import KernelAttention

            groups = (each.inputs[0].width // each.inputs[1].width for each in attends)
            self.attention = KernelAttention(limits, max(groups))
        self._stages = [
            self._attend(stage) if isinstance(stage, Attend) else self._dense(stage)
            for stage in program.body
        ]
        # Each value is dropped after its last use.
        last_uses = {value: at for at, stage in enumerate(program.body) for value in stage.inputs}
        self._spent = [
            [value for value in stage.inputs if last_uses[value] == at]
            for at, stage in enumerate(program.body)
        ]
        most_tokens = limits.max_num_batched_tokens
        selected = (program.selected[value] for value in program.head.inputs)
        self._handed_over = {value: self._zeros(most_tokens, value.width) for value in selected}
        self._head = device.bind(program.head.function, program.head.weights)

    def run_body(self, batch: StepBatch, num_tokens: int, only: Bucket | None = None) -> None:
        size = self._limits.block_size
        owners = np.repeat(batch.block_starts[:-1], np.diff(batch.token_starts))
        blocks = batch.block_ids[owners + batch.positions // size]
        arrays = [
            padded(batch.token_ids, num_tokens, 0),
            padded(batch.positions, num_tokens, 0),
            padded(blocks, num_tokens, self._limits.num_blocks),
        ]
        launches = self.attention.plan(batch, num_tokens, only)
        if len(batch.token_ids):
            self.padding_tokens += num_tokens - len(batch.token_ids)
            self.padding_blocks += sum(launch.padding_blocks for launch in launches)

        def body(token_ids: Tensor, positions: Tensor, blocks: Tensor, *rest: Tensor) -> None:
            slots, remaining = (blocks, positions % size), iter(rest)
            given: _Launches = [
                (each.key, [next(remaining) for _ in each.arrays]) for each in launches
            ]
            values = {TOKEN_IDS: token_ids, POSITIONS: positions}
            for stage, spent in zip(self._stages, self._spent, strict=True):
                stage(values, slots, given)
                for value in spent:
                    if value not in self._handed_over:
                        del values[value]
            for value, buffer in self._handed_over.items():
                buffer[:num_tokens] = values[value]

        arrays += (array for launch in launches for array in launch.arrays)
        self._device.run(("body", num_tokens), body, arrays)

    def run_head(self, batch: StepBatch, num_rows: int) -> Tensor:
        """Logits `[num_rows, vocabulary]`, of which the first are the wanted ones."""

        def head(rows: Tensor) -> Tensor:
            logits: Tensor = self._head(*(each[rows] for each in self._handed_over.values()))[0]
            return logits

        rows = padded(batch.wanted_rows, num_rows, 0)
        logits: Tensor = self._device.run(("head", num_rows), head, [rows])
        return logits

    def _dense(self, stage: Dense) -> _Stage:
        function = self._device.bind(stage.function, stage.weights)

        def run(values: _Values, slots: _Slots, launches: _Launches) -> None:
            results = function(*(values[value] for value in stage.inputs))
            values.update(zip(stage.outputs, results, strict=True))

        return run

    def _attend(self, stage: Attend) -> _Stage:
        spec, limits = stage.cache, self._limits
        heads = stage.output.width // spec.head_size, spec.head_size
        if heads not in self._buffers:
            rows = (limits.max_num_batched_tokens + 1, *heads)
            self._buffers[heads] = self._zeros(rows), self._zeros(rows)
        size, outer = limits.block_size, (spec.num_kv_heads, limits.num_blocks + 1)
        keys = self._device.allocate((*outer, spec.head_size, size), self._dtype)
        values = self._device.allocate((*outer, size, spec.head_size), self._dtype)
        self.caches += keys, values
        layer = LayerCache(keys, values, *self._buffers[heads], stage.scale, spec.window)
        attend = self.attention.bind(layer)
        by_slot = [keys.permute(1, 3, 0, 2), values.permute(1, 2, 0, 3)]

        def run(known: _Values, slots: _Slots, launches: _Launches) -> None:
            q, k, v = (
                torch.unflatten(known[value], 1, (-1, spec.head_size)) for value in stage.inputs
            )
            for cache, new in zip(by_slot, (k, v), strict=True):
                # A mask only multiplies by zero, so a NaN would reach the block's next holder.
                cache[slots] = new.nan_to_num(0, 0, 0)
            layer.queries[: len(q)] = q
            for key, arrays in launches:
                attend(key, arrays)
            known[stage.output] = layer.outputs[: len(q)].flatten(1)

        return run
