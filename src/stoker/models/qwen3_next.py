"""Qwen3-Next: Qwen3.5's layers, with DeltaNet's projections stored together by key head."""

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.builder import DecoderBuilder
from stoker.models.cache_specs import StateSpec
from stoker.models.decoder import Decoder, Mlp
from stoker.models.ops import Linear
from stoker.models.qwen import is_dense
from stoker.models.qwen3_5 import experts_with_shared, hybrid_decoder


def qwen3_next(config: Config) -> Decoder:
    return hybrid_decoder(config, _mlp, _projections)


def _mlp(build: DecoderBuilder, layer: int) -> Mlp:
    if is_dense(build.config, layer):
        return build.mlp(layer)
    return experts_with_shared(build, layer, build.config.flag("norm_topk_prob", True))


def _projections(build: DecoderBuilder, layer: int, state: StateSpec) -> tuple[Linear, ...]:
    def parts(name: str, *sizes: int) -> tuple[Linear, list[NDArray[np.intp]]]:
        """The stored matrix, and each part's rows in it. `sizes` are for one key head."""
        rows = np.arange(state.num_key_heads * sum(sizes)).reshape(state.num_key_heads, -1)
        stored = build.linear(layer, f"linear_attn.in_proj_{name}", Role.QKV, rows.size)
        return stored, [each.ravel() for each in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]

    group = state.num_value_heads // state.num_key_heads
    wide, (*qkv, z) = parts("qkvz", *[state.key_size] * 2, *[group * state.value_size] * 2)
    narrow, (b, a) = parts("ba", group, group)
    return (
        wide.rows("qkv", np.concatenate(qkv)),
        wide.rows("z", z),
        narrow.rows("a", a),
        narrow.rows("b", b),
    )
