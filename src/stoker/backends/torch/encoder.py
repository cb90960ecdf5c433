"""Runs an encoder on PyTorch.

A batch is one row of tokens, with a mask that keeps its sequences apart. So its only dimension is
the number of tokens, and a few buckets cover every mix of lengths.
"""

import logging
import os
from functools import partial

import numpy as np
from torch import Tensor

from stoker.backends.base import BackendCounters, EncoderBatch
from stoker.backends.bucketing.ranges import powers
from stoker.backends.bucketing.shapes import fit_size
from stoker.backends.bucketing.strategies import skips_warmup
from stoker.backends.memory import check_weights_fit
from stoker.backends.torch import functions, warm_up
from stoker.backends.torch.backend import DTYPES
from stoker.backends.torch.devices import open_device
from stoker.backends.torch.launches import padded
from stoker.backends.torch.program import POSITIONS, TOKEN_IDS, Dense, Value, link
from stoker.backends.torch.recorder import Recorder
from stoker.backends.torch.weights import Weights
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.config.engine import EngineConfig
from stoker.models.encoder import Encoder
from stoker.models.ops import LayerNorm
from stoker.protocol.arrays import Floats

logger = logging.getLogger(__name__)

_SEGMENT_IDS, _MASK = Value(0), Value(0)
_SMALLEST_BUCKET = 32
_ACCELERATOR_STEP_TOKENS = 2048


class TorchEncoder:
    def __init__(
        self, config: EngineConfig, tensors: Tensors, model: Encoder, max_len: int, threads: int
    ) -> None:
        self._device = device = open_device(config, threads)
        dtype = DTYPES.get(config.dtype) or device.default_dtype()
        weight_format = config.weights or "float"
        weights = Weights(tensors, device.handle, dtype, weight_format == "int8", max_len)
        num_bytes = sum(map(weights.num_bytes, model.weights))
        check_weights_fit(num_bytes, weight_format, device.free_memory())
        with device.computing():
            recorder = _EncoderRecorder(weights, device)
            self._output = model(recorder)
            recorder.end_stretch()
            stages = link(recorder.stages, {self._output}, {})
        self._stages = [
            (stage, device.bind(stage.function, stage.weights))
            for stage in stages
            if isinstance(stage, Dense)
        ]
        least = 1 if device.is_host else _ACCELERATOR_STEP_TOKENS
        self.step_tokens = step = max(config.max_num_batched_tokens, least)
        self._buckets = sorted(
            {*powers(_SMALLEST_BUCKET, 2, step), *powers(step, 2, max(step, max_len))}
        )
        self._skips_warmup = config.skip_warmup or skips_warmup(os.environ)
        self._padding_tokens = 0
        self.description = (
            f"PyTorch on {device.name}, {weight_format} weights, "
            f"{str(dtype).removeprefix('torch.')} activations, "
            f"{'static' if device.is_static else 'dynamic'} shapes"
        )

    def warm_up(self) -> None:
        empty = EncoderBatch(*(np.zeros(size, np.int32) for size in (0, 0, 0, 1, 0)))
        work: list[warm_up.Piece] = [
            (f"the bucket of {size} tokens", partial(self._run, empty, size))
            for size in reversed(self._buckets)
        ]
        if not self._device.is_static:
            warm_up.run_piece(*work[-1], self._device)
        elif self._skips_warmup:
            logger.warning("Warm-up is skipped, so each bucket compiles when it is first used")
        else:
            warm_up.run_pieces(work, self._device)

    def encode(self, batch: EncoderBatch) -> Floats:
        count = len(batch.token_ids)
        size = fit_size(self._buckets, count) if self._device.is_static else count
        self._padding_tokens += size - count
        with self._device.computing():
            # Rows are picked on the host, where their number is no shape.
            hidden: Floats = self._run(batch, size).cpu().numpy()[batch.wanted_rows]
        return hidden

    def counters(self) -> BackendCounters:
        return BackendCounters(self._device.compilations(), self._padding_tokens)

    def _run(self, batch: EncoderBatch, size: int) -> Tensor:
        def body(tokens: Tensor, positions: Tensor, segments: Tensor, owners: Tensor) -> Tensor:
            # A larger batch is one sequence, so one row of the mask serves all of its tokens.
            askers = owners if size <= self.step_tokens else owners[:1]
            values = {TOKEN_IDS: tokens, POSITIONS: positions, _SEGMENT_IDS: segments}
            mask = askers[:, None] == owners
            for stage, function in self._stages:
                values[_MASK] = mask
                results = function(*(values[value] for value in stage.inputs))
                values = dict(zip(stage.outputs, results, strict=True))
            return values[self._output].float()

        lengths = np.diff(batch.token_starts)
        arrays = [padded(ids, size, 0) for ids in batch[:3]]
        arrays.append(padded(np.repeat(np.arange(len(lengths)), lengths), size, -1))
        hidden: Tensor = self._device.run(("encode", size), body, arrays)
        return hidden


class _EncoderRecorder(Recorder):
    """A stretch ends at each attention, so the layers share one compiled function."""

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight) -> Value:
        def rows(table: Weight, ids: Value) -> Value:
            matrix = self._weights.matrix([table])
            return self._call(table.shape[1], functions.embed, ids, *matrix, 1)

        x = self.add(rows(tokens, TOKEN_IDS), rows(segments, _SEGMENT_IDS), 1)
        return self.add(x, rows(positions, POSITIONS), 1)

    def layer_norm(self, x: Value, norm: LayerNorm) -> Value:
        weight, bias = self._weights.vector([norm.weight]), self._weights.vector([norm.bias])
        return self._call(x.width, functions.layer_norm, x, weight, bias, norm.eps)

    def full_attention(self, q: Value, k: Value, v: Value, head_size: int) -> Value:
        attended = self._call(q.width, functions.masked_attention, q, k, v, _MASK, head_size)
        self.end_stretch()
        return attended

    def wanted_rows(self, x: Value) -> Value:
        return x
