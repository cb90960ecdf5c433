"""A back end for Llama in NumPy, written from release 0.1's docs/extending.md and under its names.

A value is a function from a step to a matrix, which is computed once for each step.
"""

import numpy as np

from stoker.backends.dynamic import DynamicBackend
from stoker.backends.host_logits import HostLogits
from stoker.checkpoint.tensors import Tensors
from stoker.core.backend import Kind, PerKind


class NumpyBackend(DynamicBackend):
    description = "NumPy, float32"
    block_size = 16
    suits_speculation = False

    def __init__(self, config, checkpoint, model, max_model_len, threads):
        tensors = Tensors(checkpoint.folder)
        tensors.check(model.weights)
        specs = model.cache_specs
        assert all(spec.kind == Kind.FULL for spec in specs)
        self._block_shape = (
            len(specs),
            2,
            self.block_size,
            specs[0].num_kv_heads,
            specs[0].head_size,
        )
        self.block_bytes = PerKind(4 * int(np.prod(self._block_shape)))
        self._ops = NumpyOps(tensors, specs, max_model_len)
        self._program = model(self._ops)

    def allocate_cache(self, num_blocks, commit=False):
        self._ops.blocks = np.zeros((num_blocks.full, *self._block_shape), np.float32)

    def forward(self, batch):
        return HostLogits(np.ascontiguousarray(self._program(batch), np.float32))

    def read_block(self, kind, block):
        return self._ops.blocks[block].ravel().view(np.uint8).copy()

    def write_block(self, kind, block, data):
        self._ops.blocks[block] = data.view(np.float32).reshape(self._block_shape)


def _value(compute):
    last_batch = result = None

    def evaluate(batch):
        nonlocal last_batch, result
        if batch is not last_batch:
            last_batch, result = batch, compute(batch)
        return result

    return evaluate


class NumpyOps:
    def __init__(self, tensors, specs, max_model_len):
        self._read = tensors.read
        self._specs = specs
        self._max_model_len = max_model_len
        self.blocks = None  # [blocks, layers, keys and values, tokens, heads, head size]

    def embed(self, table, scale):
        rows = self._read(table)
        return _value(lambda batch: rows[batch.token_ids] * scale)

    def rms_norm(self, x, norm):
        gain = self._read(norm.weight)
        return _value(
            lambda batch: gain * x(batch) / np.sqrt((x(batch) ** 2).mean(1)[:, None] + norm.eps)
        )

    def linear(self, x, layer):
        matrix, bias = self._read(layer.weight), self._read(layer.bias) if layer.bias else 0
        return _value(lambda batch: x(batch) @ matrix.T + bias)

    def linears(self, x, layers):
        return [self.linear(x, layer) for layer in layers]

    def rope(self, x, rope):
        def rotate(batch):
            angles = batch.positions[:, None, None] * rope.frequencies(self._max_model_len)
            cos, sin = np.cos(angles), np.sin(angles)
            a, b = np.split(x(batch).reshape(len(angles), -1, rope.head_size), 2, axis=2)
            return np.dstack([a * cos - b * sin, b * cos + a * sin]).reshape(len(angles), -1)

        return _value(rotate)

    def paged_attention(self, q, k, v, cache, scale, sinks=None):
        def attend(batch):
            blocks, outputs = self.blocks[:, self._specs.index(cache)], []
            size, heads = blocks.shape[2], blocks.shape[3:]
            for row, position in enumerate(batch.positions):
                sequence = np.searchsorted(batch.token_starts, row, side="right") - 1
                table = batch.block_ids[slice(*batch.block_starts[sequence : sequence + 2])]
                new = np.reshape([k(batch)[row], v(batch)[row]], (2, *heads))
                blocks[table[position // size], :, position % size] = new
                keys, values = np.concatenate(blocks[table], axis=1)[:, : position + 1]
                queries = q(batch)[row].reshape(cache.num_kv_heads, -1, cache.head_size)
                scores = np.einsum("hgd,thd->hgt", queries, keys) * scale
                odds = np.exp(scores - scores.max(2, keepdims=True))
                weights = odds / odds.sum(2, keepdims=True)
                outputs.append(np.einsum("hgt,thd->hgd", weights, values).ravel())
            return np.array(outputs)

        return _value(attend)

    def gated_mlp(self, x, mlp):
        gate, up = self.linears(x, [mlp.gate, mlp.up])
        gated = _value(lambda batch: gate(batch) / (1 + np.exp(-gate(batch))) * up(batch))
        return self.linear(gated, mlp.down)

    def add(self, residual, x, scale):
        return _value(lambda batch: residual(batch) + scale * x(batch))

    def wanted_rows(self, x):
        return _value(lambda batch: x(batch)[batch.wanted_rows])

    def logits(self, x, head, scale, cap):
        matrix = self._read(head)
        return _value(lambda batch: x(batch) @ matrix.T * scale)
