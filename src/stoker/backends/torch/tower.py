"""A vision tower on PyTorch. Pictures come in any size, so nothing of it is compiled."""

import torch
from torch import Tensor

from stoker.backends.base import StepBatch
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.program import MASK, Dense, Value, link
from stoker.backends.torch.recorder import Recorder
from stoker.backends.torch.weights import Weights
from stoker.backends.towers import TileRun
from stoker.models.vision.tower import Tower
from stoker.protocol.arrays import Floats


class TorchTower:
    def __init__(self, tower: Tower, weights: Weights, device: Device) -> None:
        self._tower = tower
        self._device = device = device.eager()
        with device.computing():
            recorder = Recorder(weights, device, keeps_all_rows=True, uses_kernels=False)
            output = tower(recorder)
            recorder.end_stretch()
            stages = link(recorder.stages, {output}, {})
        self._stages = [stage for stage in stages if isinstance(stage, Dense)]
        self._host_inputs = recorder.host_inputs
        self._last_uses = {value: stage for stage in self._stages for value in stage.inputs}

    def run(self, batch: StepBatch) -> TileRun:
        device, cost = self._device, sum(self._tower.cost(len(batch.token_ids)))
        values: dict[Value, Tensor | None] = {MASK: None}  # one tile: every patch sees every other
        for value, compute in self._host_inputs.items():
            values[value] = torch.from_numpy(compute(batch)).to(device.handle)
        for stage in self._stages:
            with device.computing():
                results = stage.function(*stage.weights, *map(values.get, stage.inputs))
            values = {v: each for v, each in values.items() if self._last_uses.get(v) is not stage}
            values.update(zip(stage.outputs, results, strict=True))
            yield cost / len(self._stages)
        output: Floats = results[0].float().cpu().numpy()
        return output
