"""Everything that depends on OpenVINO's private paged-attention op.

Its inputs grow between releases. To learn a release's, apply `paged_attention_transformation` to
a model exported by optimum-intel and print the node; then widen the range in pyproject.toml.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.openvino.nodes import Node, parameter, private_op, reshaped, width_of
from stoker.backends.openvino.runtime import PagedAttentionOp, opset, ov
from stoker.models.cache_specs import CacheSpec
from stoker.models.ops import Indexer
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup

OP_NAME = "PagedAttentionExtension"
_HEAD_SIZES = "num_k_heads", "num_v_heads", "k_head_size", "v_head_size"  # keys of its `rt_info`
ATTRIBUTES = "write_kv_cache", *_HEAD_SIZES
# The inputs that say where each sequence's tokens are, by their number. Each kind has its own.
_INDEX_INPUTS = {
    5: "past_lens",
    6: "subsequence_begins",
    7: "block_indices",
    8: "block_indices_begins",
    12: "max_context_len",
}
_KEYS, _VALUES, _SCALE, _WINDOW, _SINKS, _TOKEN_TYPES = 3, 4, 9, 10, 20, 25
_LANES = 16
_EMPTY_I32, _EMPTY_F32, _ZERO = np.zeros(0, np.int32), np.zeros(0, np.float32), np.int32(0)
# These values switch off features that Stoker does not use, such as ALiBi and cache rotation.
_OPTIONAL_INPUTS: dict[int, Any] = {
    **dict.fromkeys([11, 16, 17], _EMPTY_F32),
    **dict.fromkeys([13, 14, 15, 22, 23, 24, 25, 27], _EMPTY_I32),
    **dict.fromkeys([18, 19, 21], _ZERO),
    _SINKS: np.zeros((0, 0, 0, 0), np.float32),
    26: np.zeros(0, np.uint8),
}


class PagedAttention:
    """Emits one node per layer, and collects the graph inputs that they need."""

    def __init__(self) -> None:
        self._indices: dict[CacheGroup, dict[int, Node]] = {}
        self.caches: dict[CacheSpec, list[Node]] = {}  # the inputs for keys, values and any indexer
        self._token_types: list[Node] = []  # one input, if any layer looks ahead

    @property
    def parameters(self) -> list[Node]:
        indices = [node for nodes in self._indices.values() for node in nodes.values()]
        return [
            *indices,
            *self._token_types,
            *(node for pair in self.caches.values() for node in pair),
        ]

    def __call__(
        self, q: Node, k: Node, v: Node, cache: CacheSpec, scale: float, sinks: Node | None
    ) -> Node:
        """`sinks` is `[1, heads, 1, 1]`."""
        is_borrowed = cache in self.caches
        if not is_borrowed:
            self._add_cache(cache)
        settings = _OPTIONAL_INPUTS | {_SCALE: np.float32(scale), _WINDOW: _window(cache)}
        inputs = {number: opset.constant(value) for number, value in settings.items()}
        inputs |= dict(enumerate([q, k, v, *self.caches[cache]])) | self._indices_of(cache.kind)
        if cache.looks_ahead:
            self._token_types = self._token_types or [parameter("token_types", [-1], ov.Type.i32)]
            inputs[_TOKEN_TYPES] = self._token_types[0]
        if sinks is not None:
            inputs[_SINKS] = sinks
        node = PagedAttentionOp([inputs[number].output(0) for number in sorted(inputs)])
        if is_borrowed:
            node.set_attribute("write_kv_cache", False)
        return _described(node, cache, width_of(q))

    def sparse(
        self,
        qkv: Sequence[Node],
        index: Sequence[Node],
        cache: CacheSpec,
        scale: float,
        indexer: Indexer,
    ) -> Node:
        """`index` is the indexer's query, key, cosines, sines, and its two norms' weights."""
        size, rotary, group = cache.index_size, indexer.rope.rotary_size, indexer.group_size
        query, *others = index
        # With AVX-512, the op scores a lone token wrongly if it has more than 16 heads and they do
        # not fill whole registers. A head of zeros adds nothing to a score.
        if (heads := width_of(query) // size) > _LANES and heads % _LANES:
            query = opset.pad(query, [0, 0], [0, -heads % _LANES * size], "constant")
        tokens = block_size("CPU")
        shapes = [1, tokens, size], [tokens // group, 2 * rotary], [1, tokens // group, size]
        own = [
            parameter(f"index.{len(self.caches)}.{number}", [-1, *shape], ov.Type.f32)
            for number, shape in enumerate(shapes)
        ]
        tables = list(self._indices_of(cache.kind).values())[:4]
        settings = {
            "key_block_size": group,
            "block_topk": indexer.top_groups,
            "num_selection_heads": 1,
            "indexer_rotary_dim": rotary,
            "indexer_head_dim": size,
            "epsilon": indexer.key_norm.eps,
        }
        chosen = private_op("PagedQSAIndexer", [query, *others, *tables, *own], settings).outputs()
        constants = map(opset.constant, (np.float32(scale), _EMPTY_F32))
        inputs = [*qkv, *self._add_cache(cache), *tables, *chosen, *constants]
        node = private_op("PagedSparseAttention", inputs, {"key_block_size": group})
        self.caches[cache] += own
        return _described(node, cache, width_of(qkv[0]))

    def adopt(self, model: Any, specs: Sequence[CacheSpec]) -> None:
        """Gives the nodes that `paged_attention_transformation` made our windows and indices."""
        nodes = [op for op in model.get_ops() if op.get_type_name() == OP_NAME]
        key_names = [node.input_value(_KEYS).any_name for node in nodes]
        numbered = {f"key_cache.{number}": spec for number, spec in enumerate(specs)}
        if set(key_names) != numbered.keys():
            raise StokerError(
                f"the exported graph has {len(set(key_names))} KV caches, but config.json implies "
                f"{len(specs)}; serve the original checkpoint"
            )
        for node, name in zip(nodes, key_names, strict=True):
            cache = numbered[name]
            self.caches[cache] = [node.input_value(at).get_node() for at in (_KEYS, _VALUES)]
            inputs = self._indices_of(cache.kind) | {_WINDOW: opset.constant(_window(cache))}
            for number, source in inputs.items():
                node.input(number).replace_source_output(source.output(0))
        for old in model.get_parameters():
            if old.output(0).any_name in _INDEX_INPUTS.values():
                model.remove_parameter(old)
        model.add_parameters([new for each in self._indices.values() for new in each.values()])

    def _add_cache(self, cache: CacheSpec) -> list[Node]:
        # The device's compiler chooses the caches' type and layout.
        self.caches[cache] = [
            parameter(f"{part}_cache.{len(self.caches)}", [-1] * 4, ov.Type.dynamic)
            for part in ("key", "value")
        ]
        return self.caches[cache]

    def _indices_of(self, kind: CacheGroup) -> dict[int, Node]:
        if kind not in self._indices:
            self._indices[kind] = {
                number: parameter(
                    _input_name(kind, name), [] if name == "max_context_len" else [-1], ov.Type.i32
                )
                for number, name in _INDEX_INPUTS.items()
            }
        return self._indices[kind]


def _described(node: Node, cache: CacheSpec, width: int) -> Node:
    """Its output, once the compiler has been told the cache's shape."""
    info = node.get_rt_info()
    info["num_k_heads"] = info["num_v_heads"] = cache.num_kv_heads
    info["k_head_size"] = info["v_head_size"] = cache.head_size
    return reshaped(node.output(0), width)


def head_sizes(model: Any) -> dict[str, dict[str, int]]:
    """Of each of its nodes, by name."""
    return {
        node.friendly_name: {key: node.rt_info[key].astype(int) for key in _HEAD_SIZES}
        for node in model.get_ops()
        if node.get_type_name() == OP_NAME
    }


def restore(inputs: list[Node], attributes: dict[str, str]) -> Node:
    """A node of an exported model, from the text of its `ATTRIBUTES`."""
    node = PagedAttentionOp(inputs)
    if attributes["write_kv_cache"] == "false":
        node.set_attribute("write_kv_cache", False)
    for key in _HEAD_SIZES:
        node.rt_info[key] = int(attributes[key])
    return node


def block_size(device: str) -> int:
    return 16 if device.startswith("GPU") else 32


def index_inputs(kind: CacheGroup, batch: StepBatch) -> dict[str, Any]:
    """For windows, give the batch `within_window`, so that the op reads no block that is gone."""
    longest = batch.positions.max() + 1
    values = (batch.past_lens, batch.token_starts, batch.block_ids, batch.block_starts, longest)
    return {
        _input_name(kind, name): np.asarray(value, np.int32)
        for name, value in zip(_INDEX_INPUTS.values(), values, strict=True)
    }


def image_inputs(batch: StepBatch) -> dict[str, Any]:
    """The op lets each run of tokens of type 1 see itself whole."""
    types = np.zeros_like(batch.token_ids)
    if batch.lookaheads is not None:
        types[batch.lookaheads > 0] = types[1:][batch.lookaheads[:-1] > 0] = 1
    return {"token_types": types}


def _input_name(kind: CacheGroup, name: str) -> str:
    return f"{kind.name.lower()}.{name}"


def _window(cache: CacheSpec) -> np.int32:
    return np.int32(cache.window or 0)
