"""Loads a model into a plan, and runs steps and sampling on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.backends.adapters import check_changes, is_adaptable
from stoker.backends.base import ENCODER_STEP_TOKENS, DynamicBackend, PerGroup, StepBatch
from stoker.backends.logits import HostLogits
from stoker.backends.memory import check_weights_fit, zeroed_floats, zeroed_pages
from stoker.backends.native import _kernels
from stoker.backends.native.low_rank import PackedAdapters
from stoker.backends.native.numa import bind_threads, divide_threads
from stoker.backends.native.packing import Packer, Precision, packed_bytes, round_up
from stoker.backends.native.recorder import Recorder
from stoker.backends.native.tower import NativeTower
from stoker.backends.native.weights import Matrices, allocate, load_matrices
from stoker.backends.precision import held_format
from stoker.backends.sampling import SamplingInput
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.weights import LowRanks
from stoker.config.engine import EngineConfig
from stoker.models.loader import open_tensors
from stoker.models.ops import Model
from stoker.models.vision.tower import Tower
from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

_NO_BYTES: Bytes = np.empty(0, np.uint8)
_NO_FLOATS: Floats = np.empty((0, 0), np.float32)
# Release 0.1 ran these CPUs on another set, whose name is in the identity of its disk caches.
_FORMER_SETS = {"amx": "avx512-vnni", "avx512": "avx2", "arm-i8mm": "arm-dot"}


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
        borrowed: Matrices | None = None,
    ) -> None:
        """With `borrowed` matrices, it packs only the others, and without calibration."""
        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self._source = config, checkpoint
        self._settings = max_model_len, threads, instruction_set
        kv_bytes = 1 if config.kv_cache_dtype == "u8" else 2
        self.step_tokens = most_tokens = config.max_num_batched_tokens
        if model.is_encoder:
            self.step_tokens = max(self.step_tokens, ENCODER_STEP_TOKENS)
            most_tokens = max(self.step_tokens, max_model_len)
        packer = Packer(open_tensors(model, checkpoint), instruction_set, threads)
        weight_format = held_format(config, model, packer.tensors)
        try:
            self._plan = _kernels.Plan(instruction_set, threads)
            bind_threads(self._plan, nodes := divide_threads(threads))
            recorder = Recorder(
                self._plan,
                packer.tensors,
                weight_format,
                model.num_layers,
                max_model_len,
                max_tokens=max(most_tokens, self.block_size),
                kv_bytes=kv_bytes,
            )
            recorder.finish(model(recorder))
            own = {
                s: Precision(int(n))
                for s, n in recorder.stacks.items()
                if s not in (borrowed or ())
            }
            check_weights_fit(packed_bytes(own) + recorder.router_bytes, weight_format)
            if borrowed is None:
                matrices = load_matrices(
                    config, checkpoint, model, weight_format, recorder.stacks, packer, nodes
                )
            else:
                packer.pack(matrices := allocate(own, packer, nodes)[1])
            recorder.tape.play(matrices | (borrowed or {}))
        except ValueError as error:
            raise StokerError(f"the native back end cannot run this model: {error}") from None

        self._model, self._matrices = model, matrices
        self.weight_bytes = (
            sum(len(each.tiles) for each in matrices.values()) + recorder.router_bytes
        )
        self.hidden_inputs, self.hidden_outputs = (
            _NO_FLOATS if array is None else array
            for array in (recorder.hidden_inputs, recorder.hidden_outputs)
        )
        self._adapters = PackedAdapters(matrices)
        self._lookups = recorder.lookups
        self.block_bytes = PerGroup(*self._plan.block_bytes())
        is_calibrated = any(matrix.balance is not None for matrix in matrices.values())
        held = f"{'calibrated ' * is_calibrated}{weight_format} weights"
        held += "" if model.is_encoder else f", {8 * kv_bytes}-bit KV cache"
        self.description = f"native kernels ({instruction_set}), {held}"
        self.cache_identity = (
            f"native kernels ({_FORMER_SETS.get(instruction_set, instruction_set)}), {held}"
        )
        self.fleet_identity = f"native kernels, {held}"  # every instruction set gives the same bits
        self.can_read_during_step = True
        self._output_size = model.output_size
        self._pools = (_NO_BYTES,) * len(CacheGroup)  # each [blocks, bytes]
        self._logits = _NO_FLOATS
        self._last_batch: StepBatch | None = None

    def load_head(self, head: Model) -> "NativeBackend":
        config, checkpoint = self._source
        try:
            return NativeBackend(config, checkpoint, head, *self._settings, self._matrices)
        finally:
            checkpoint.release_tensors()

    def load_tower(self, tower: Tower) -> NativeTower:
        (config, checkpoint), (_, threads, instruction_set) = self._source, self._settings
        packer = Packer(open_tensors(tower, checkpoint), instruction_set, threads)
        return NativeTower(replace(config, calibration=False), checkpoint, tower, packer)

    def check_adapter(self, changes: LowRanks) -> None:
        parts = (part.weight for stack in self._matrices for part in stack.matrices[0].parts)
        limits = self._source[0].adapter_limits
        check_changes(changes, self._model, filter(is_adaptable, parts), limits)
        self._adapters.of(changes)  # now, and not between steps

    def set_adapter(self, slot: int, changes: LowRanks) -> None:
        self._plan.set_adapter(slot, self._adapters.of(changes))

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
        rows = len(batch.wanted_rows)
        if rows > len(self._logits) or not len(self._logits):
            self._logits = zeroed_floats(max(rows, 1), round_up(self._output_size, _kernels.GROUP))
        self._lookups.fill(batch, self._model)
        self._plan.run(batch, self._pools, self._logits)
        self._last_batch = batch
        return HostLogits(self._logits[:rows, : self._output_size], self._sample)

    def accept_drafts(self, num_accepted: Sequence[int]) -> None:
        batch, counts = self._last_batch, np.array(num_accepted, np.int32)
        if batch is None or batch.num_drafted is None or not counts.any():
            return
        firsts = batch.num_drafted.cumsum() - batch.num_drafted
        tokens = np.concatenate(list(map(np.arange, firsts, firsts + counts)), dtype=np.int32)
        starts = np.append(0, counts[counts > 0].cumsum()).astype(np.int32)
        self._plan.accept_drafts(
            tokens, starts, batch.state_ids[counts > 0], self._pools[CacheGroup.STATE]
        )

    def _sample(self, view: Floats, inputs: Sequence[SamplingInput]) -> list[int]:
        """From the padded rows that `view` is of."""
        return self._plan.sample(
            self._logits, self._logits.shape[1], self._output_size, tuple(inputs)
        )
