"""Runs an encoder on PyTorch.

A batch is one row of tokens, with a mask that keeps its sequences apart. So its only dimension is
the number of tokens, and a few buckets cover every mix of lengths.
"""

from functools import partial

import numpy as np
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.bucketing.ranges import powers
from stoker.backends.bucketing.shapes import fit_size
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.launches import padded
from stoker.backends.torch.program import MASK, POSITIONS, SEGMENT_IDS, TOKEN_IDS, Dense, link
from stoker.backends.torch.recorder import Recorder
from stoker.backends.torch.warm_up import EMPTY, Piece
from stoker.backends.torch.weights import Weights
from stoker.models.ops import Model
from stoker.protocol.arrays import Floats

_SMALLEST_BUCKET = 32
_ACCELERATOR_STEP_TOKENS = 2048


class EncoderRunner:
    def __init__(
        self, model: Model, weights: Weights, device: Device, max_len: int, step_tokens: int
    ) -> None:
        with device.computing():
            recorder = Recorder(weights, device, keeps_all_rows=True)
            self._output = model(recorder)
            recorder.end_stretch()
            stages = link(recorder.stages, {self._output}, {})
        self._stages = [
            (stage, device.bind(stage.function, stage.weights))
            for stage in stages
            if isinstance(stage, Dense)
        ]
        self._last_uses = {value: stage for stage, _ in self._stages for value in stage.inputs}
        self._model = model
        self._device = device
        self.step_tokens = step = max(
            step_tokens, 1 if device.is_host else _ACCELERATOR_STEP_TOKENS
        )
        self._buckets = sorted(
            {*powers(_SMALLEST_BUCKET, 2, step), *powers(step, 2, max(step, max_len))}
        )
        self.padding_tokens = self.padding_blocks = 0

    def warm_up_pieces(self) -> list[Piece]:
        """The largest bucket first."""
        return [
            (f"the bucket of {size} tokens", partial(self._run, EMPTY, size))
            for size in reversed(self._buckets)
        ]

    def hidden_states(self, batch: StepBatch) -> Floats:
        count = len(batch.token_ids)
        size = fit_size(self._buckets, count) if self._device.is_static else count
        self.padding_tokens += size - count
        with self._device.computing():
            # Rows are picked on the host, where their number is no shape.
            hidden: Floats = self._run(batch, size).cpu().numpy()[batch.wanted_rows]
        return hidden

    def _run(self, batch: StepBatch, size: int) -> Tensor:
        def body(tokens: Tensor, positions: Tensor, segments: Tensor, owners: Tensor) -> Tensor:
            # A larger batch is one sequence, so one row of the mask serves all of its tokens.
            askers = owners if size <= self.step_tokens else owners[:1]
            values = {TOKEN_IDS: tokens, POSITIONS: positions, SEGMENT_IDS: segments}
            values[MASK] = askers[:, None] == owners
            for stage, function in self._stages:
                results = function(*(values[value] for value in stage.inputs))
                values = {
                    v: each for v, each in values.items() if self._last_uses.get(v) is not stage
                }
                values.update(zip(stage.outputs, results, strict=True))
            return values[self._output].float()

        lengths = np.diff(batch.token_starts)
        positions = self._model.position_ids(batch.token_ids, batch.positions)
        arrays = [padded(ids, size, 0) for ids in (batch.token_ids, positions, batch.segments())]
        arrays.append(padded(np.repeat(np.arange(len(lengths)), lengths), size, -1))
        hidden: Tensor = self._device.run(("encode", size), body, arrays)
        return hidden
