"""Everything that depends on OpenVINO's private ops for Gated DeltaNet.

Python has no constructor for them, but the CPU plugin's library offers them as an extension. Their
inputs are in OpenVINO's specifications of PagedCausalConv1D and PagedGatedDeltaNet.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.openvino.nodes import Node, parameter, reshaped, split_columns
from stoker.backends.openvino.runtime import NodeFactory, opset, ov
from stoker.models.cache_specs import StateSpec
from stoker.protocol.errors import StokerError

_INDEX_INPUTS = tuple(
    f"state.{name}" for name in ("token_starts", "ids", "id_starts", "past_lens", "intervals")
)
_EPS = np.float32(1e-6)


class GatedDelta:
    """Emits two nodes per layer, which update their tables in place, and collects their inputs."""

    def __init__(self) -> None:
        self._indices = [parameter(name, [-1], ov.Type.i32) for name in _INDEX_INPUTS]
        self.tables: list[Node] = []

    @property
    def parameters(self) -> list[Node]:
        return [*self._indices, *self.tables] if self.tables else []

    def __call__(
        self, qkv: Node, log_decay: Node, strength: Node, taps: Node, state: StateSpec
    ) -> Node:
        """`strength` is past its sigmoid, and `taps` is `[channels, 1, taps]`."""
        recent = self._table(state.channels, state.taps)
        no_bias = opset.constant(np.zeros(0, np.float32))
        mixed = _factory().create("PagedCausalConv1D", [qkv, recent, taps, no_bias, *self._indices])
        heads = [(state.num_key_heads, state.key_size)] * 2
        heads.append((state.num_value_heads, state.value_size))
        parts = split_columns(opset.swish(mixed), [count * size for count, size in heads])
        q, k, v = (reshaped(part, *shape) for part, shape in zip(parts, heads, strict=True))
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
        output = _factory().create("PagedGatedDeltaNet", inputs, {"use_qk_l2norm": False})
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


@cache
def _factory() -> Any:
    library = next(Path(ov.__file__).parent.glob("libs/*openvino_intel_cpu_plugin.*"), None)
    if library is None:
        raise StokerError(
            "recurrent layers need OpenVINO as pip installs it; use that, or another --backend"
        )
    factory = NodeFactory()
    factory.add_extension(library)
    return factory
