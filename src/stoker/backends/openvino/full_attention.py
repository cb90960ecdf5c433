"""An encoder's attention. It alone sees a batch as a padded grid, with a row for each sequence."""

from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.openvino.nodes import Node, parameter, width_of
from stoker.backends.openvino.runtime import opset, ov

_MASKED = np.float32(-1e4)  # added to a padded key's score; within the range of float16
_HEADS_FIRST = [0, 2, 1, 3]  # its own inverse


class FullAttention:
    """Emits each layer's nodes. The layers share the graph inputs in `parameters`."""

    def __init__(self) -> None:
        self.parameters: list[Node] = []

    def __call__(self, q: Node, k: Node, v: Node, head_size: int) -> Node:
        self.parameters = self.parameters or [
            parameter("to_grid", [-1, -1], ov.Type.i32),
            parameter("from_grid", [-1], ov.Type.i32),
            parameter("mask", [-1, 1, 1, -1], ov.Type.f32),
        ]
        (to_grid, from_grid, mask), width = self.parameters, width_of(q)

        def grid(x: Node) -> Node:
            rows = opset.gather(x, to_grid, 0)
            heads = opset.reshape(rows, [0, 0, width // head_size, head_size], True)
            return opset.transpose(heads, _HEADS_FIRST)

        attended = opset.scaled_dot_product_attention(grid(q), grid(k), grid(v), mask)
        rows = opset.reshape(opset.transpose(attended, _HEADS_FIRST), [-1, width], False)
        return opset.gather(rows, from_grid, 0)


def grid_inputs(batch: StepBatch) -> dict[str, Any]:
    lengths = np.diff(batch.token_starts)
    offsets = np.arange(lengths.max(), dtype=np.int32)
    is_real = offsets < lengths[:, None]
    return {
        "to_grid": batch.token_starts[:-1, None] + offsets * is_real,
        "from_grid": np.flatnonzero(is_real).astype(np.int32),
        "mask": (~is_real * _MASKED)[:, None, None],
    }
