"""EncoderOps that emit an OpenVINO graph.

The dense layers see a batch's tokens end to end. Only attention lays them out as a padded grid.
"""

from concurrent.futures import Executor
from typing import Any

import numpy as np

from stoker.backends.base import EncoderBatch
from stoker.backends.openvino import weights
from stoker.backends.openvino.graph import GraphOps
from stoker.backends.openvino.nodes import Node, parameter, width_of
from stoker.backends.openvino.runtime import opset, ov
from stoker.checkpoint.tensors import Tensors, Weight
from stoker.config.engine import WeightFormat
from stoker.models.ops import LayerNorm

_HIDDEN = np.float32(-1e4)  # added to a padded key's score; within the range of float16
_HEADS_FIRST = [0, 2, 1, 3]  # its own inverse


def graph_inputs(batch: EncoderBatch) -> dict[str, Any]:
    lengths = np.diff(batch.token_starts)
    offsets = np.arange(lengths.max(), dtype=np.int32)
    is_real = offsets < lengths[:, None]
    return {
        "input_ids": batch.token_ids,
        "positions": batch.positions,
        "segment_ids": batch.segment_ids,
        "wanted_rows": batch.wanted_rows,
        "to_grid": batch.token_starts[:-1, None] + offsets * is_real,
        "from_grid": np.flatnonzero(is_real).astype(np.int32),
        "mask": (~is_real * _HIDDEN)[:, None, None],
    }


class EncoderGraphOps(GraphOps):
    def __init__(self, tensors: Tensors, weight_format: WeightFormat, pool: Executor) -> None:
        super().__init__(tensors, weight_format, pool)
        self._positions = parameter("positions", [-1], ov.Type.i32)
        self._segment_ids = parameter("segment_ids", [-1], ov.Type.i32)
        self._to_grid = parameter("to_grid", [-1, -1], ov.Type.i32)
        self._from_grid = parameter("from_grid", [-1], ov.Type.i32)
        self._mask = parameter("mask", [-1, 1, 1, -1], ov.Type.f32)

    @property
    def parameters(self) -> list[Node]:
        tokens = [self._token_ids, self._positions, self._segment_ids, self._wanted_rows]
        return [*tokens, self._to_grid, self._from_grid, self._mask]

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight) -> Node:
        def rows(table: Weight, ids: Node) -> Node:
            return opset.gather(weights.matrix([table], "float", self._tensors, self._pool), ids, 0)

        x = opset.add(rows(tokens, self._token_ids), rows(segments, self._segment_ids))
        return opset.add(x, rows(positions, self._positions))

    def layer_norm(self, x: Node, norm: LayerNorm) -> Node:
        normed = opset.mvn(x, np.array([1], np.int32), True, norm.eps, "inside_sqrt")
        scaled = opset.multiply(normed, self._constant(norm.weight, 1, -1))
        return opset.add(scaled, self._constant(norm.bias, 1, -1))

    def full_attention(self, q: Node, k: Node, v: Node, head_size: int) -> Node:
        width = width_of(q)

        def grid(x: Node) -> Node:
            rows = opset.gather(x, self._to_grid, 0)
            heads = opset.reshape(rows, [0, 0, width // head_size, head_size], True)
            return opset.transpose(heads, _HEADS_FIRST)

        attended = opset.scaled_dot_product_attention(grid(q), grid(k), grid(v), self._mask)
        rows = opset.reshape(opset.transpose(attended, _HEADS_FIRST), [-1, width], False)
        return opset.gather(rows, self._from_grid, 0)
