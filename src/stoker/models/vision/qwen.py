"""The tower of Qwen3-VL and Qwen3.5: any size, with a stretched table of places and a rope too.

Qwen3-VL also merges some inner layers' states, each for one of the decoder's first layers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.ops import LayerNorm, Linear, Ops, PlainMlp, Value
from stoker.models.qwen import deepstack_layers
from stoker.models.vision.settings import BICUBIC, ProcessorSettings
from stoker.models.vision.tower import (
    COLUMN,
    PLACES,
    ROW,
    PreNormLayer,
    Tower,
    TowerBuilder,
    text_width,
)
from stoker.multimodal.processors import QwenProcessor
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.errors import StokerError

_HALF = (0.5, 0.5, 0.5)
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}


@dataclass(frozen=True)
class _Merger:
    norm: LayerNorm  # of each patch, or of the joined ones
    mlp: PlainMlp
    count: int

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        if self.norm.weight.size == self.mlp.up.weight.shape[1]:
            return self.mlp(ops, ops.layer_norm(ops.merge_rows(x, self.count), self.norm))
        return self.mlp(ops, ops.merge_rows(ops.layer_norm(x, self.norm), self.count))


@dataclass(frozen=True, kw_only=True)
class _Qwen(Tower):
    patch_projection: Linear
    merger: _Merger
    inner_mergers: Mapping[int, _Merger]  # by the layer that each follows

    def look_up(self, tables: Sequence[Floats], places: Ints) -> Mapping[str, Floats]:
        side = math.isqrt(len(tables[0]))
        table = tables[0][: side * side].reshape(side, side, -1)
        rows, columns = places.max(0) + 1
        stretched = _stretched(_stretched(table, rows).swapaxes(0, 1), columns)
        return {PLACES: stretched[places[:, COLUMN], places[:, ROW]]}

    def embed(self, ops: Ops[Value]) -> Value:
        return self.placed(ops, ops.float_linear(self.patches(ops), self.patch_projection))

    def run_layer(self, number: int, ops: Ops[Value], values: list[Value]) -> list[Value]:
        values = super().run_layer(number, ops, values)
        merger = self.inner_mergers.get(number)
        return [*values, merger(ops, values[0])] if merger else values

    def project(self, ops: Ops[Value], values: list[Value]) -> Value:
        merged = self.merger(ops, values[0])
        return ops.join([merged, *values[1:]], 1) if self.inner_mergers else merged


def _stretched(table: Floats, count: int) -> Floats:
    """Linearly along the first axis, keeping both ends."""
    at = np.linspace(0, len(table) - 1, count)
    low = at.astype(np.intp)
    share = (at - low).astype(np.float32)[:, None, None]
    return table[low] * (1 - share) + table[np.minimum(low + 1, len(table) - 1)] * share


def qwen3_vl(config: Config, settings: ProcessorSettings) -> Tower:
    return _tower(config, settings, deepstack_layers(config))


def qwen3_5(config: Config, settings: ProcessorSettings) -> Tower:
    return _tower(config, settings, [])


def _tower(config: Config, settings: ProcessorSettings, inner_layers: list[int]) -> Tower:
    vision = config.section("vision_config").with_defaults(**_DEFAULTS)
    vision = vision.with_values(
        num_hidden_layers=vision.count("depth"), num_attention_heads=vision.count("num_heads")
    )
    build, merge = TowerBuilder(vision, 1e-6), vision.count("spatial_merge_size", 2)
    size, inner, width = build.hidden_size, vision.count("intermediate_size"), text_width(config)
    if len(set(inner_layers) & set(range(build.num_layers))) < len(inner_layers):
        raise StokerError("config.json: deepstack_visual_indexes must name layers of the tower")
    max_pixels = settings.area("max_pixels", "longest_edge", 4096**2)
    processor = QwenProcessor(
        token=settings.token("image_token", "<|image_pad|>"),
        token_side=merge * vision.count("patch_size"),
        min_pixels=min(settings.area("min_pixels", "shortest_edge", 256**2), max_pixels),
        max_pixels=max_pixels,
        **settings.pixels(BICUBIC, _HALF, _HALF),
    )
    frequencies = build.frequencies(build.head_size // 4, 1e4)
    rope = build.rope(frequencies, frequencies, (ROW, COLUMN))

    def layer(number: int) -> PreNormLayer:
        name = f"blocks.{number}"
        qkv = build.linear(f"{name}.attn.qkv", Role.QKV, number, outputs=3 * size)
        assert qkv.bias is not None
        return PreNormLayer(
            build.norm(f"{name}.norm1"),
            [*map(Linear, qkv.weight.split(size, size, size), qkv.bias.split(size, size, size))],
            build.attention(),
            build.linear(f"{name}.attn.proj", Role.OUTPUT, number),
            build.norm(f"{name}.norm2"),
            PlainMlp(
                build.linear(f"{name}.mlp.linear_fc1", Role.GATE_UP, number, outputs=inner),
                build.activation("hidden_act"),
                build.linear(f"{name}.mlp.linear_fc2", Role.DOWN, number, inputs=inner),
            ),
            rope,
        )

    joined = size * merge**2

    def merger(name: str, norm_size: int) -> _Merger:
        up = build.linear(f"{name}.linear_fc1", Role.OTHER, 0, joined, joined)
        down = build.linear(f"{name}.linear_fc2", Role.OTHER, 0, width, joined)
        norm = build.norm(f"{name}.norm", size=norm_size)
        return _Merger(norm, PlainMlp(up, "gelu", down), merge**2)

    patches = build.convolution("patch_embed.proj", vision.count("temporal_patch_size", 2))
    num_places = vision.count("num_position_embeddings", 2304)
    return _Qwen(
        **build.fields(patches, processor, merge, (r"^(language_model\.)*visual\.", "")),
        layers=[layer(number) for number in range(build.num_layers)],
        width=width * (1 + len(inner_layers)),
        tables=(build.weight("pos_embed.weight", num_places, size),),
        patch_projection=patches,
        merger=merger("merger", size),
        inner_mergers={
            number: merger(f"deepstack_merger_list.{at}", joined)
            for at, number in enumerate(inner_layers)
        },
    )
