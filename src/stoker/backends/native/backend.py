"""Loads a model into a plan, and runs steps and sampling on it."""

from collections.abc import Sequence

import numpy as np

from stoker.backends.base import DynamicBackend, PerGroup, StepBatch
from stoker.backends.logits import HostLogits
from stoker.backends.memory import check_weights_fit, zeroed_pages
from stoker.backends.native import _kernels
from stoker.backends.native.packing import pack_matrices, round_up
from stoker.backends.native.recorder import Recorder
from stoker.backends.sampling import SamplingInput
from stoker.checkpoint.base import Checkpoint
from stoker.config.engine import EngineConfig
from stoker.models.loader import open_tensors
from stoker.models.ops import Model
from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

_NO_BYTES: Bytes = np.empty(0, np.uint8)


class NativeBackend(DynamicBackend):
    block_size = _kernels.BLOCK
    suits_speculation = True

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: Model,
        max_model_len: int,
        threads: int,
        instruction_set: str | None = None,
    ) -> None:
        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        weight_format = config.weights or "int8"
        tensors = open_tensors(model, checkpoint)
        try:
            self._plan = _kernels.Plan(instruction_set, threads)
            recorder = Recorder(self._plan, tensors, weight_format, model.num_layers, max_model_len)
            recorder.finish(model(recorder))
            stacks = list(recorder.stacks)
            self.weight_bytes = sum(stack.num_bytes for stack in stacks) + recorder.router_bytes
            check_weights_fit(self.weight_bytes, weight_format)
            recorder.tape.play(pack_matrices(stacks, tensors, instruction_set, threads))
        except ValueError as error:
            raise StokerError(f"the native back end cannot run this model: {error}") from None

        self.block_bytes = PerGroup(*self._plan.block_bytes())
        self.description = (
            f"native kernels ({instruction_set}), {weight_format} weights, 16-bit KV cache"
        )
        self.step_tokens = config.max_num_batched_tokens
        self._output_size = model.output_size
        self._pools = (_NO_BYTES,) * len(CacheGroup)  # each [blocks, bytes]
        self._logits: Floats = np.empty(
            (0, round_up(model.output_size, _kernels.GROUP)), np.float32
        )

    def allocate_cache(self, num_blocks: PerGroup, commit: bool = False) -> None:
        self._pools = tuple(
            (zeroed_pages(count * size, commit) if count * size else _NO_BYTES).reshape(count, size)
            for count, size in zip(num_blocks, self.block_bytes, strict=True)
        )

    def read_block(self, kind: CacheGroup, block: int) -> Bytes:
        return np.array(self._pools[kind][block])

    def write_block(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        self._pools[kind][block] = data

    def copy_state(self, source: int, target: int) -> None:
        self.write_block(CacheGroup.STATE, target, self._pools[CacheGroup.STATE][source])

    def forward(self, batch: StepBatch) -> HostLogits:
        rows, stride = len(batch.wanted_rows), self._logits.shape[1]
        if rows > len(self._logits):
            self._logits = zeroed_pages(4 * rows * stride).view(np.float32).reshape(rows, stride)
        self._plan.run(batch, self._pools, self._logits)
        return HostLogits(self._logits[:rows, : self._output_size], self._sample)

    def _sample(self, view: Floats, inputs: Sequence[SamplingInput]) -> list[int]:
        """From the padded rows that `view` is of."""
        return self._plan.sample(
            self._logits, self._logits.shape[1], self._output_size, tuple(inputs)
        )
