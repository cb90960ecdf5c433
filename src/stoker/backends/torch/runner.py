"""Runs a recorded model over its cache. It exists only once its shapes do."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.backends.base import PerGroup, StepBatch
from stoker.backends.bucketing.calls import Shapes
from stoker.backends.bucketing.shapes import Bucket, Limits
from stoker.backends.torch.chunked_delta import ChunkedDelta
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.gather_attention import GatherAttention
from stoker.backends.torch.launches import (
    Indices,
    LayerCache,
    LayerIndex,
    LayerState,
    Planner,
    padded,
)
from stoker.backends.torch.pools import Pools
from stoker.backends.torch.program import (
    POSITIONS,
    TOKEN_IDS,
    Attend,
    Dense,
    Program,
    Recur,
    Stage,
    Value,
)
from stoker.backends.torch.sparse_attention import SparseAttention
from stoker.models.cache_specs import CacheSpec
from stoker.protocol.kv_events.events import CacheGroup


class _Step(NamedTuple):
    values: dict[Value, Tensor]
    slots: dict[CacheGroup, tuple[Tensor, Tensor]]  # each token's block, and its place there
    launches: dict[Planner[Any], list[tuple[Hashable, Sequence[Tensor]]]]


_RunStage = Callable[[_Step], None]


class Runner:
    """Pieces hand over through buffers of a fixed size, so that each has only its own shape."""

    def __init__(
        self,
        program: Program,
        device: Device,
        dtype: torch.dtype,
        shapes: Shapes,
        limits: Limits,
        num_blocks: PerGroup,
    ) -> None:
        self.shapes = shapes
        self.pools = Pools(device, dtype, num_blocks)
        self.padding_tokens = self.padding_blocks = 0
        self._device = device
        self._limits = limits
        self._zeros = partial(torch.zeros, dtype=dtype, device=device.handle)
        self._buffers: dict[Hashable, Tensor] = {}
        self._caches: dict[CacheSpec, tuple[Tensor, Tensor]] = {}
        self._attentions: dict[Hashable, Planner[LayerCache]] = {}
        self._delta: Planner[LayerState] | None = None
        self._stages = [self._stage(stage) for stage in program.body]
        self._host_inputs = program.host_inputs
        self._kinds = sorted({spec.kind for spec in self._caches})
        self._planners: list[Planner[Any]] = [*self._attentions.values()]
        self._planners += [self._delta] if self._delta else []
        # Each value is dropped after its last use.
        last_uses = {value: at for at, stage in enumerate(program.body) for value in stage.inputs}
        self._spent = [
            {value for value in stage.inputs if last_uses[value] == at}
            for at, stage in enumerate(program.body)
        ]
        most_tokens = limits.max_num_batched_tokens
        selected = (program.selected[value] for value in program.head.inputs)
        self._handed_over = {value: self._zeros(most_tokens, value.width) for value in selected}
        self._head = device.bind(program.head.function, program.head.weights)

    def run_body(self, batch: StepBatch, num_tokens: int, only: Bucket | None = None) -> None:
        plans = {each: each.plan(batch, num_tokens, only) for each in self._planners}
        launches = [launch for plan in plans.values() for launch in plan]
        if len(batch.token_ids):
            self.padding_tokens += num_tokens - len(batch.token_ids)
            self.padding_blocks += sum(launch.padding_blocks for launch in launches)

        def body(token_ids: Tensor, positions: Tensor, *rest: Tensor) -> None:
            places, remaining = positions % self._limits.block_size, iter(rest)
            step = _Step({TOKEN_IDS: token_ids, POSITIONS: positions}, {}, {})
            step.values.update(zip(self._host_inputs, remaining, strict=False))
            for kind in self._kinds:
                step.slots[kind] = next(remaining), places
            for planner, plan in plans.items():
                given = [(each.key, [next(remaining) for _ in each.arrays]) for each in plan]
                step.launches[planner] = [*given]
            # Padding tokens then stay alike, and so all choose the same few experts.
            for buffer in self._buffers.values():
                buffer[:num_tokens] = 0
            for stage, spent in zip(self._stages, self._spent, strict=True):
                stage(step)
                for value in spent:
                    if value not in self._handed_over:
                        del step.values[value]
            for value, buffer in self._handed_over.items():
                buffer[:num_tokens] = step.values[value]

        arrays = [padded(batch.token_ids, num_tokens, 0), padded(batch.positions, num_tokens, 0)]
        for rows in (compute(batch) for compute in self._host_inputs.values()):
            arrays.append(np.pad(rows, [(0, num_tokens - len(rows)), (0, 0)][: rows.ndim]))
        arrays += (self._written_blocks(batch, kind, num_tokens) for kind in self._kinds)
        arrays += (array for launch in launches for array in launch.arrays)
        self._device.run(("body", num_tokens), body, arrays)

    def run_head(self, batch: StepBatch, num_rows: int) -> Tensor:
        """The model's output in float32: `num_rows` rows, of which the first are wanted."""

        def head(rows: Tensor) -> Tensor:
            logits: Tensor = self._head(*(each[rows] for each in self._handed_over.values()))[0]
            return logits.float()

        rows = padded(batch.wanted_rows, num_rows, 0)
        logits: Tensor = self._device.run(("head", num_rows), head, [rows])
        return logits

    def _written_blocks(self, batch: StepBatch, kind: CacheGroup, num_tokens: int) -> Indices:
        table = batch.block_ids if kind == CacheGroup.FULL else batch.window_block_ids
        starts = np.repeat(batch.block_starts[:-1], np.diff(batch.token_starts))
        blocks = table[starts + batch.positions // self._limits.block_size]
        return padded(blocks, num_tokens, self.pools.spare_blocks[kind])

    def _stage(self, stage: Stage) -> _RunStage:
        if isinstance(stage, Dense):
            return self._dense(stage)
        return self._attend(stage) if isinstance(stage, Attend) else self._recur(stage)

    def _dense(self, stage: Dense) -> _RunStage:
        function = self._device.bind(stage.function, stage.weights)

        def run(step: _Step) -> None:
            results = function(*(step.values[value] for value in stage.inputs))
            step.values.update(zip(stage.outputs, results, strict=True))

        return run

    def _attend(self, stage: Attend) -> _RunStage:
        spec = stage.cache
        heads = stage.output.width // spec.head_size, spec.head_size
        if spec not in self._caches:
            self._caches[spec] = self.pools.add_cache(spec)
        keys, values = self._caches[spec]
        queries, outputs = self._buffer("queries", *heads), self._buffer("attended", *heads)
        attention = self._attention(spec, heads[0])
        index = None
        if stage.index:
            row = stage.inputs[3].width // spec.index_size, spec.index_size
            index = LayerIndex(self.pools.add_index(spec), self._buffer("index", *row), stage.index)
        attend = attention.bind(
            LayerCache(keys, values, queries, outputs, stage.scale, stage.sinks, index)
        )
        by_slot = [keys.permute(1, 3, 0, 2), values.permute(1, 2, 0, 3)]

        def run(step: _Step) -> None:
            q, *kv = (
                torch.unflatten(step.values[value], 1, (-1, spec.head_size))
                for value in stage.inputs[:3]
            )
            if index:
                asked, key_rows = (step.values[value] for value in stage.inputs[3:])
                index.queries[: len(q)] = torch.unflatten(asked, 1, (-1, spec.index_size))
                index.keys[step.slots[spec.kind]] = key_rows.nan_to_num(0, 0, 0)
            for cache, new in zip(by_slot, kv, strict=False):
                # A mask only multiplies by zero, so a NaN would reach the block's next holder.
                cache[step.slots[spec.kind]] = new.nan_to_num(0, 0, 0)
            queries[: len(q)] = q
            for key, arrays in step.launches[attention]:
                attend(key, arrays)
            step.values[stage.output] = outputs[: len(q)].flatten(1)

        return run

    def _recur(self, stage: Recur) -> _RunStage:
        *inputs, outputs = (
            self._buffer(("delta", number), value.width)
            for number, value in enumerate([*stage.inputs, stage.output])
        )
        state = self.pools.add_state(stage.state)
        self._delta = delta = self._delta or self._new_delta()
        fields = [*state, *[*inputs, None, None][:3], outputs, *stage.weights]
        advance = delta.bind(LayerState._make(fields))

        def run(step: _Step) -> None:
            count = len(step.values[stage.inputs[0]])
            for buffer, value in zip(inputs, stage.inputs, strict=True):
                buffer[:count] = step.values[value]
            for key, arrays in step.launches[delta]:
                advance(key, arrays)
            step.values[stage.output] = outputs[:count]

        return run

    def _buffer(self, role: Hashable, *row: int) -> Tensor:
        if (role, row) not in self._buffers:
            self._buffers[role, row] = self._zeros(self._limits.max_num_batched_tokens + 1, *row)
        return self._buffers[role, row]

    def _attention(self, spec: CacheSpec, num_heads: int) -> Planner[LayerCache]:
        key = (
            num_heads,
            spec.num_kv_heads,
            spec.head_size,
            spec.window,
            spec.index_size,
            spec.looks_ahead,
        )
        if key not in self._attentions:
            self._attentions[key] = self._new_attention(spec, num_heads)
        return self._attentions[key]

    def _new_attention(self, spec: CacheSpec, num_heads: int) -> Planner[LayerCache]:
        if self._device.has_kernels:
            from stoker.backends.torch.kernels.attention import KernelAttention

            return KernelAttention(self._device, self._limits, spec, num_heads)
        spare = self.pools.spare_blocks[spec.kind]
        kind = SparseAttention if spec.index_size else GatherAttention
        return kind(self._device, self.shapes, self._limits, spec.window, spare, spec.looks_ahead)

    def _new_delta(self) -> Planner[LayerState]:
        if self._device.has_kernels:
            from stoker.backends.torch.kernels.delta import KernelDelta

            return KernelDelta(self._limits)
        return ChunkedDelta(self._device, self.shapes, self._limits, self.pools.spare_blocks.state)
