"""Everything that depends on OpenVINO's private paged-attention op.

Its inputs grow between releases. To learn a release's, apply `paged_attention_transformation` to
a model exported by optimum-intel and print the node; then widen the range in pyproject.toml.
"""

from typing import Any

import numpy as np

from stoker.backends.openvino.runtime import PagedAttentionOp, opset, ov
from stoker.core.backend import CacheSpec, StepBatch

Node = Any  # OpenVINO's graph types carry no usable annotations

_INDEX_INPUTS = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
_CACHE_INPUTS = ("key_cache.", "value_cache.")
_EMPTY_I32, _EMPTY_F32, _ZERO = np.zeros(0, np.int32), np.zeros(0, np.float32), np.int32(0)
# Inputs 13 to 27 switch on features that Stoker does not use, such as cache rotation.
_UNUSED_INPUTS = [
    *[_EMPTY_I32] * 3,
    *[_EMPTY_F32] * 2,
    *[_ZERO] * 2,
    np.zeros((0, 0, 0, 0), np.float32),
    _ZERO,
    *[_EMPTY_I32] * 4,
    np.zeros(0, np.uint8),
    _EMPTY_I32,
]


def parameter(name: str, shape: list[int], dtype: Any) -> Node:
    """A graph input; -1 is a dimension that varies."""
    node = opset.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


class PagedAttention:
    """Emits one node per layer, and collects the graph inputs that they need."""

    def __init__(self) -> None:
        self._indices = [parameter(name, [-1], ov.Type.i32) for name in _INDEX_INPUTS]
        self._max_context_len = parameter("max_context_len", [], ov.Type.i32)
        self.parameters = [*self._indices, self._max_context_len]
        self._num_layers = 0

    def __call__(self, q: Node, k: Node, v: Node, cache: CacheSpec, scale: float) -> Node:
        # The device's compiler chooses the caches' type and layout.
        caches = [
            parameter(f"{prefix}{self._num_layers}", [-1] * 4, ov.Type.dynamic)
            for prefix in _CACHE_INPUTS
        ]
        self.parameters += caches
        self._num_layers += 1
        settings = [np.float32(scale), np.int32(cache.window or 0), _EMPTY_F32]  # last: no ALiBi
        inputs = [
            *(q, k, v),
            *caches,
            *self._indices,
            *map(opset.constant, settings),
            self._max_context_len,
            *map(opset.constant, _UNUSED_INPUTS),
        ]
        node = PagedAttentionOp([source.output(0) for source in inputs])
        info = node.get_rt_info()
        info["num_k_heads"] = info["num_v_heads"] = cache.num_kv_heads
        info["k_head_size"] = info["v_head_size"] = cache.head_size
        return opset.reshape(
            node.output(0), [-1, q.get_output_partial_shape(0)[1].get_length()], False
        )


def block_size(device: str) -> int:
    return 16 if device.startswith("GPU") else 32


def cache_ports(compiled: Any) -> list[Any]:
    return [port for port in compiled.inputs if port.any_name.startswith(_CACHE_INPUTS)]


def index_inputs(batch: StepBatch) -> dict[str, Any]:
    indices = (batch.past_lens, batch.token_starts, batch.block_ids, batch.block_starts)
    longest = np.array(batch.positions.max() + 1, np.int32)
    return {**dict(zip(_INDEX_INPUTS, indices, strict=True)), "max_context_len": longest}
