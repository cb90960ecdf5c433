"""An encoder's attention. It alone sees a batch as a padded grid, with a row for each sequence."""

from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.openvino.nodes import Node, parameter, width_of
from stoker.backends.openvino.runtime import opset, ov
from stoker.checkpoint.weights import Tensors
from stoker.models.ops import FullAttention

_MASKED = np.float32(-1e4)  # added to a padded key's score; within the range of float16
_HEADS_FIRST = [0, 2, 1, 3]  # its own inverse


class GridAttention:
    """Emits each layer's nodes. The layers share the graph inputs in `parameters`."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._masks: dict[FullAttention, Node] = {}
        self.parameters: list[Node] = []

    def __call__(self, q: Node, k: Node, v: Node, attention: FullAttention) -> Node:
        self.parameters = self.parameters or [
            parameter("to_grid", [-1, -1], ov.Type.i32),
            parameter("from_grid", [-1], ov.Type.i32),
            parameter("mask", [-1, 1, 1, -1], ov.Type.f32),
        ]
        (to_grid, from_grid, _), width, size = self.parameters, width_of(q), attention.head_size

        def grid(x: Node) -> Node:
            heads = opset.reshape(
                opset.gather(x, to_grid, 0), [0, 0, width_of(x) // size, size], True
            )
            if (group := width // width_of(x)) > 1:
                heads = opset.gather(heads, np.arange(width // size, dtype=np.int32) // group, 2)
            return opset.transpose(heads, _HEADS_FIRST)

        if attention not in self._masks:
            self._masks[attention] = self._mask(attention)
        attended = opset.scaled_dot_product_attention(
            grid(q), grid(k), grid(v), self._masks[attention], np.float32(attention.scale)
        )
        rows = opset.reshape(opset.transpose(attended, _HEADS_FIRST), [-1, width], False)
        return opset.gather(rows, from_grid, 0)

    def _mask(self, attention: FullAttention) -> Node:
        """What is added to the scores."""
        to_grid, _, mask = self.parameters
        length = opset.gather(opset.shape_of(to_grid, "i32"), 1, 0)
        places = opset.range(np.int32(0), length, np.int32(1), "i32")
        offsets = opset.subtract(opset.unsqueeze(places, 0), opset.unsqueeze(places, 1))
        if attention.radius is not None:
            is_near = opset.less_equal(opset.abs(offsets), np.int32(attention.radius))
            mask = opset.add(mask, opset.select(is_near, np.float32(0), _MASKED))
        if attention.bias:
            reach = attention.bias.shape[1] // 2
            columns = opset.add(opset.clamp(offsets, -reach, reach), np.int32(reach))
            biases = opset.gather(opset.constant(self._tensors.read(attention.bias)), columns, 1)
            mask = opset.add(mask, biases)
        return mask


def grid_inputs(batch: StepBatch) -> dict[str, Any]:
    lengths = np.diff(batch.token_starts)
    offsets = np.arange(lengths.max(), dtype=np.int32)
    is_real = offsets < lengths[:, None]
    return {
        "to_grid": batch.token_starts[:-1, None] + offsets * is_real,
        "from_grid": np.flatnonzero(is_real).astype(np.int32),
        "mask": (~is_real * _MASKED)[:, None, None],
    }
