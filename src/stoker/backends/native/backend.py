"""Loads a model into a plan, and runs steps and sampling on it."""

from collections.abc import Sequence

import numpy as np

from stoker.backends.dynamic import DynamicBackend
from stoker.backends.host_logits import HostLogits
from stoker.backends.memory import check_weights_fit, zeroed_pages
from stoker.backends.native import _kernels
from stoker.backends.native.packing import pack_matrices, round_up
from stoker.backends.native.recorder import Recorder
from stoker.checkpoint.source import Checkpoint
from stoker.checkpoint.tensors import Tensors
from stoker.core.arrays import Bytes, Floats
from stoker.core.backend import Kind, PerKind, StepBatch
from stoker.core.config import EngineConfig
from stoker.core.draw import Draw
from stoker.core.errors import StokerError
from stoker.models.ops import Model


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
        tensors = Tensors(checkpoint.folder)
        tensors.check(model.weights)
        try:
            self._plan = _kernels.Plan(instruction_set, threads)
            recorder = Recorder(self._plan, tensors, weight_format, model.num_layers, max_model_len)
            model(recorder)
            self.weight_bytes = sum(source.num_bytes for source in recorder.sources)
            check_weights_fit(self.weight_bytes, weight_format)
            recorder.finish(
                pack_matrices(list(recorder.sources), tensors, instruction_set, threads)
            )
        except ValueError as error:
            raise StokerError(f"the native back end cannot run this model: {error}") from None

        self.block_bytes = PerKind(self._plan.block_bytes())
        self.description = (
            f"native kernels ({instruction_set}), {weight_format} weights, 16-bit KV cache"
        )
        self._vocab_size = model.vocab_size
        self._cache: Bytes = np.empty(0, np.uint8)
        self._logits: Floats = np.empty((0, round_up(model.vocab_size, _kernels.GROUP)), np.float32)

    def allocate_cache(self, counts: PerKind, commit: bool = False) -> None:
        num_blocks = counts.full
        self._cache = zeroed_pages(num_blocks * self.block_bytes.full, commit)

    def read_block(self, kind: Kind, block: int) -> Bytes:
        return np.array(self._cache.reshape(-1, self.block_bytes.full)[block])

    def write_block(self, kind: Kind, block: int, data: Bytes) -> None:
        self._cache.reshape(-1, self.block_bytes.full)[block] = data

    def forward(self, batch: StepBatch) -> HostLogits:
        rows, stride = len(batch.wanted_rows), self._logits.shape[1]
        if rows > len(self._logits):
            self._logits = zeroed_pages(4 * rows * stride).view(np.float32).reshape(rows, stride)
        self._plan.run(batch, self._cache, self._logits)
        return HostLogits(self._logits[:rows, : self._vocab_size], self._draw)

    def _draw(self, view: Floats, draws: Sequence[Draw]) -> list[int]:
        """From the padded rows that `view` is of."""
        return self._plan.draw(self._logits, self._logits.shape[1], self._vocab_size, tuple(draws))
