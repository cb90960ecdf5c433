"""Everything that depends on OpenVINO's private ops for recurrent layers.

Their inputs are in its specifications of PagedCausalConv1D, PagedGatedDeltaNet and
PagedSelectiveSSM.
"""

from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.openvino.nodes import Node, parameter, private_op, reshaped, split_columns
from stoker.backends.openvino.runtime import opset, ov
from stoker.models.cache_specs import StateSpec
from stoker.protocol.arrays import Floats

_INDEX_INPUTS = tuple(
    f"state.{name}" for name in ("token_starts", "ids", "id_starts", "past_lens", "intervals")
)
_EPS = np.float32(1e-6)


class Recurrence:
    """Emits the nodes, which update their tables in place, and collects their inputs."""

    def __init__(self) -> None:
        self._indices = [parameter(name, [-1], ov.Type.i32) for name in _INDEX_INPUTS]
        self.tables: list[Node] = []

    @property
    def parameters(self) -> list[Node]:
        return [*self._indices, *self.tables] if self.tables else []

    def convolve(self, x: Node, taps: Floats, bias: Floats | None) -> Node:
        """`taps` is `[channels, taps]`."""
        constants = map(opset.constant, (taps[:, None], np.zeros(0, "f") if bias is None else bias))
        inputs = [x, self._table(*taps.shape), *constants, *self._indices]
        return private_op("PagedCausalConv1D", inputs)

    def scan(self, qkv: Node, steps: Node, rates: Floats, skips: Floats, state: StateSpec) -> Node:
        """`qkv` is past its convolution, and `steps` past their softplus."""
        q, k, v = _heads(qkv, state)
        matrices = self._table(state.num_value_heads, state.value_size, state.key_size)
        inputs = [opset.constant(-rates), steps, k, v, q, matrices, *self._indices]
        output = opset.add(
            private_op("PagedSelectiveSSM", inputs), opset.multiply(v, skips[:, None])
        )
        return reshaped(output, state.num_value_heads * state.value_size)

    def delta(self, qkv: Node, log_decay: Node, strength: Node, state: StateSpec) -> Node:
        """`qkv` is past its convolution, and `strength` past its sigmoid."""
        q, k, v = _heads(qkv, state)
        matrices = self._table(state.num_value_heads, state.value_size, state.key_size)
        # The op can normalise too, but does so again for every row of the state.
        inputs = [
            _unit_length(q),
            _unit_length(k),
            v,
            matrices,
            log_decay,
            strength,
            *self._indices,
        ]
        output = private_op("PagedGatedDeltaNet", inputs, {"use_qk_l2norm": False})
        return reshaped(output, state.num_value_heads * state.value_size)

    def _table(self, *block_shape: int) -> Node:
        name = f"state.table.{len(self.tables)}"
        self.tables.append(parameter(name, [-1, *block_shape], ov.Type.f32))
        return self.tables[-1]


def index_inputs(batch: StepBatch) -> dict[str, Any]:
    """Each sequence names a block to read and one to write; here they are the same."""
    ids = batch.state_ids.repeat(2)
    id_starts = np.arange(0, len(ids) + 1, 2, dtype=np.int32)
    # The ops save the state after every so many tokens, and after the last. We want only that one.
    intervals = np.diff(batch.token_starts)
    values = (batch.token_starts, ids, id_starts, np.zeros_like(intervals), intervals)
    return dict(zip(_INDEX_INPUTS, values, strict=True))


def _unit_length(heads: Node) -> Node:
    squares = opset.reduce_sum(opset.multiply(heads, heads), [2], True)
    return opset.divide(heads, opset.sqrt(opset.add(squares, _EPS)))


def _heads(qkv: Node, state: StateSpec) -> list[Node]:
    heads = [(state.num_key_heads, state.key_size)] * 2
    heads.append((state.num_value_heads, state.value_size))
    parts = split_columns(opset.swish(qkv), [count * size for count, size in heads])
    return [reshaped(part, *shape) for part, shape in zip(parts, heads, strict=True)]
