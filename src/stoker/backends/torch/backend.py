"""Loads a model onto a device, sizes its cache, and runs steps."""

import logging
import os
from dataclasses import replace
from threading import Lock

import numpy as np
import torch

from stoker.backends.adapters import check_changes, slot_values
from stoker.backends.base import HOST_CACHE_SHARE, BackendCounters, PerGroup, StepBatch
from stoker.backends.bucketing.shapes import Bucket, Buckets, ExactShapes, Limits
from stoker.backends.bucketing.strategies import BucketSettings, skips_warmup
from stoker.backends.logits import HostLogits, Logits, fastest_sampler
from stoker.backends.memory import check_weights_fit
from stoker.backends.precision import held_format
from stoker.backends.torch import warm_up
from stoker.backends.torch.adapters import Slots
from stoker.backends.torch.device_logits import DeviceLogits
from stoker.backends.torch.devices import open_device
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.encoder import EncoderRunner
from stoker.backends.torch.pools import block_bytes
from stoker.backends.torch.recorder import record
from stoker.backends.torch.runner import Runner
from stoker.backends.torch.tower import TorchTower
from stoker.backends.torch.warm_up import Piece
from stoker.backends.torch.weights import Weights
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.weights import LowRanks
from stoker.config.engine import EngineConfig
from stoker.models.loader import open_tensors
from stoker.models.ops import Model
from stoker.models.vision.tower import Tower
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

logger = logging.getLogger(__name__)

_DTYPES = {
    **dict.fromkeys(("float32", "f32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "f16", "half"), torch.float16),
}
_GRAPH_SHARE = 0.1  # of an accelerator's usable memory, where shapes are static


class TorchBackend:
    suits_speculation = True  # drafts shift logits by rounding alone, as other sequences do

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: Model,
        max_model_len: int,
        threads: int,
    ) -> None:
        has_indexer = any(spec.index_size for spec in model.cache_specs)
        self._device = device = open_device(config, threads, has_indexer)
        self._source = config, checkpoint
        self.accelerator = None if device.is_host else device.name
        self._settings = None
        if device.is_static and not model.is_encoder:
            self._settings = BucketSettings.read(
                config.bucket_strategy, config.bucket_file, os.environ
            )
        self._skips_warmup = config.skip_warmup or skips_warmup(os.environ)
        self._dtype = _choose_dtype(config, device, model)
        self.block_size = device.block_size
        self._limits = Limits(
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            max_model_len=max_model_len,
            block_size=self.block_size,
            num_blocks=0,
        )
        self.block_bytes = block_bytes(model, self.block_size, self._dtype)
        self.cache_share = HOST_CACHE_SHARE
        if not device.is_host and not model.is_encoder:
            for_graphs = _graph_share() if device.is_static else 0
            self.cache_share = config.gpu_memory_utilization * (1 - for_graphs)

        tensors = open_tensors(model, checkpoint)
        weight_format = held_format(config, model, tensors)
        weights = Weights(
            tensors, device.handle, self._dtype, weight_format == "int8", max_model_len
        )
        num_bytes = sum(map(weights.num_bytes, model.weights))
        self._model, self._adapter_limits = model, config.adapter_limits
        num_bytes += slot_values(model.weights, config.adapter_limits) * self._dtype.itemsize
        check_weights_fit(num_bytes, weight_format, device.free_memory())
        self.step_tokens = config.max_num_batched_tokens
        self._step_bytes = 0
        self._encoder: EncoderRunner | None = None
        if model.is_encoder:
            self._encoder = EncoderRunner(model, weights, device, max_model_len, self.step_tokens)
            self.step_tokens = self._encoder.step_tokens
        else:
            with device.computing():
                self._slots = Slots(config.adapter_limits, device.handle, self._dtype)
                slots = self._slots if config.adapter_limits.slots else None
                self._program = record(model, weights, device, slots)
            self._step_bytes = 0 if device.is_host else self._profile()
        self._output_size = model.output_size
        self._sampler = fastest_sampler()
        self._runner: Runner  # a decoder's, once its cache is allocated
        self._writing = Lock()  # not every device takes work from several threads at once
        self.description = (
            f"PyTorch on {device.name}, {weight_format} weights, "
            f"{str(self._dtype).removeprefix('torch.')} activations"
            f"{'' if model.is_encoder else ' and KV cache'}, "
            f"{'static' if device.is_static else 'dynamic'} shapes"
        )

    def free_memory(self) -> int:
        return max(self._device.free_memory() - self._step_bytes, 0)

    def allocate_cache(self, num_blocks: PerGroup, commit: bool = False) -> None:
        if self._encoder:
            return
        # Only blocks of full attention bound a sequence's length.
        length = self._limits.max_model_len
        length = min(length, num_blocks.full * self.block_size or length)
        most_blocks = num_blocks.full if self.block_bytes.full else num_blocks.window
        limits = replace(self._limits, num_blocks=most_blocks, max_model_len=length)
        shapes = self._settings.buckets(limits) if self._settings else _exact(limits)
        self._device.commits_memory = commit
        try:
            with self._device.computing():
                self._runner = Runner(
                    self._program, self._device, self._dtype, shapes, limits, num_blocks
                )
        except RuntimeError as error:
            if warm_up.is_out_of_memory(error):
                raise MemoryError from None
            raise

    def warm_up(self) -> None:
        device = self._device
        if device.is_static and self._skips_warmup:
            logger.warning("Warm-up is skipped, so each bucket compiles when it is first used")
        elif device.is_static:
            warm_up.run_pieces(self._warm_up_pieces(), device)
        else:
            for piece in self._warm_up_pieces():
                warm_up.run_piece(*piece, device)

    def _warm_up_pieces(self) -> list[Piece]:
        """Every bucket if shapes are static, or else one small step of each sort."""
        if self._encoder:
            pieces = self._encoder.warm_up_pieces()
            return pieces if self._device.is_static else pieces[-1:]
        shapes = self._runner.shapes
        if not isinstance(shapes, Buckets):
            shapes = _one_of_each(2, Bucket(1, 2, 0), Bucket(1, 1, 1), self._limits)
        return warm_up.pieces(self._runner, shapes, self._device)

    def forward(self, batch: StepBatch) -> Logits:
        if self._encoder:
            return HostLogits(self._encoder.hidden_states(batch))
        runner, num_rows = self._runner, len(batch.wanted_rows)
        with self._device.computing():
            runner.run_body(batch, runner.shapes.fit_tokens(len(batch.token_ids)))
            if not num_rows:
                return HostLogits(np.empty((0, self._output_size), np.float32))
            logits = runner.run_head(batch, runner.shapes.fit_rows(num_rows))
        if self._device.is_host:
            return HostLogits(logits.numpy()[:num_rows], self._sampler)
        return DeviceLogits(logits, num_rows, None if self._device.has_int64 else self._sampler)

    def read_block(self, kind: CacheGroup, block: int) -> Bytes:
        with self._device.computing():
            return self._runner.pools.read(kind, block)

    def write_block(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        with self._writing, self._device.computing():
            self._runner.pools.write(kind, block, data)

    def copy_state(self, source: int, target: int) -> None:
        with self._device.computing():
            self._runner.pools.copy_state(source, target)

    def load_tower(self, tower: Tower) -> TorchTower:
        config, checkpoint = self._source
        tensors, device = open_tensors(tower, checkpoint), self._device
        dtype = _choose_dtype(config, device, tower)
        weights = Weights(tensors, device.handle, dtype, False, tower.max_len)
        check_weights_fit(sum(map(weights.num_bytes, tower.weights)), "float", device.free_memory())
        return TorchTower(tower, weights, device)

    def check_adapter(self, changes: LowRanks) -> None:
        check_changes(changes, self._model, self._slots.matrices, self._adapter_limits)

    def set_adapter(self, slot: int, changes: LowRanks) -> None:
        with self._device.computing():
            self._slots.set(slot, changes)

    def counters(self) -> BackendCounters:
        runner = self._encoder or self._runner
        compilations = self._device.compilations()
        return BackendCounters(compilations, runner.padding_tokens, runner.padding_blocks)

    def _profile(self) -> int:
        """The memory that the largest step takes, run uncompiled on nothing but spare blocks."""
        limits, device = self._limits, self._device.eager()
        largest = _one_of_each(
            limits.max_num_batched_tokens,
            Bucket(1, max(limits.max_query, 2), limits.max_context),
            Bucket(limits.max_batch, 1, limits.max_decode_blocks),
            limits,
        )

        def run() -> None:
            with device.computing():
                runner = Runner(
                    self._program, device, self._dtype, _exact(limits), limits, PerGroup(0)
                )
            for name, piece in warm_up.pieces(runner, largest, device):
                warm_up.run_piece(name, piece, device)

        return device.peak_memory(run)


def _choose_dtype(config: EngineConfig, device: Device, model: Model) -> torch.dtype:
    dtype = _DTYPES.get(config.dtype) or device.default_dtype()
    if dtype == torch.float16 and not device.has_float16:
        logger.warning("%s leaves some float16 operations to the CPU; use bfloat16", device.name)
    if dtype == torch.float16 and model.overflows_float16:
        if config.dtype not in _DTYPES:
            return torch.float32
        logger.warning("This model's activations can overflow float16; use bfloat16 or float32")
    return dtype


def _exact(limits: Limits) -> ExactShapes:
    return ExactShapes(limits.block_size, limits.max_decode_blocks)


def _one_of_each(num_tokens: int, prompt: Bucket, decode: Bucket, limits: Limits) -> Buckets:
    num_tokens = min(num_tokens, limits.max_num_batched_tokens)
    return Buckets(limits.block_size, (prompt,), (decode,), (num_tokens,), (num_tokens,))


def _graph_share() -> float:
    text = os.environ.get("VLLM_GRAPH_RESERVED_MEM") or str(_GRAPH_SHARE)
    if not text.replace(".", "", 1).isdecimal() or float(text) >= 1:
        raise StokerError(f"VLLM_GRAPH_RESERVED_MEM must be from 0 to below 1, not {text!r}")
    return float(text)
