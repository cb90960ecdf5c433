"""Gemma 4's tower, whose layers are like its decoder's; and the 12B's, which has no layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from stoker.checkpoint.computed import constant, selected_rows
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.gemma3 import DEFAULTS
from stoker.models.ops import (
    GELU_TANH,
    FullAttention,
    GatedMlp,
    LayerNorm,
    Linear,
    Norm,
    Ops,
    StepInput,
    Value,
)
from stoker.models.rope import Rope
from stoker.models.vision.settings import BICUBIC, ProcessorSettings
from stoker.models.vision.tower import (
    CHANNELS,
    COLUMN,
    PLACES,
    ROW,
    Tower,
    TowerBuilder,
    text_width,
)
from stoker.multimodal.processors import Gemma4Processor
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.errors import StokerError

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
}
_GAINS, _OFFSETS = "gains", "offsets"  # step inputs, with the same row for every patch
_PROJECTION = "embed_vision.embedding_projection.weight"
_UNIFIED_RENAMES = (
    (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
    (r"^embed_vision\.(?=patch_|pos_)", "vision_embedder."),
)
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class _Clipped:
    """The smaller models hold a projection's inputs and outputs to what training saw."""

    linear: Linear
    limits: Sequence[Weight]  # the input's least and most, then the output's; or none

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        low, high, least, most = self.limits
        return ops.clamp(ops.linear(ops.clamp(x, low, high), self.linear), least, most)


def _projected(ops: Ops[Value], x: Value, layers: Sequence[_Clipped]) -> list[Value]:
    if layers[0].limits:
        return [layer(ops, x) for layer in layers]
    return ops.linears(x, [layer.linear for layer in layers])


@dataclass(frozen=True)
class _Layer:
    norms: Sequence[Norm]  # before and after attention, then before and after the MLP
    projections: Sequence[_Clipped]
    head_norms: Sequence[Norm]
    rope: Rope
    attention: FullAttention
    output: _Clipped
    mlp: Sequence[_Clipped]  # gate, up and down

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        before, after, before_mlp, after_mlp = self.norms
        heads = _projected(ops, ops.rms_norm(x, before), self.projections)
        q, k, v = map(ops.head_norm, heads, self.head_norms)
        q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        (mixed,) = _projected(ops, ops.full_attention(q, k, v, self.attention), [self.output])
        x = ops.add(x, ops.rms_norm(mixed, after), 1)
        fed = self._feed_forward(ops, ops.rms_norm(x, before_mlp))
        return ops.add(x, ops.rms_norm(fed, after_mlp), 1)

    def _feed_forward(self, ops: Ops[Value], x: Value) -> Value:
        gate, up, down = self.mlp
        if not down.limits:
            return ops.gated_mlp(x, GatedMlp(gate.linear, up.linear, down.linear, GELU_TANH))
        return down(ops, ops.multiply(ops.activate(gate(ops, x), "gelu_tanh"), up(ops, x)))


@dataclass(frozen=True, kw_only=True)
class _Gemma4(Tower):
    """Its tables are the places', and perhaps a bias and a scale that standardise its states."""

    final_norm: Norm
    projection: Linear

    def look_up(self, tables: Sequence[Floats], places: Ints) -> Mapping[str, Floats]:
        (by_column, by_row), *standard = tables
        rows = by_column[places[:, COLUMN]] + by_row[places[:, ROW]]
        bias, scale = standard or (np.float32(0), np.float32(1))
        gains = np.broadcast_to(scale * np.float32(rows.shape[1] ** 0.5), rows.shape)
        return {PLACES: rows, _GAINS: gains, _OFFSETS: np.broadcast_to(-bias * scale, rows.shape)}

    def embed(self, ops: Ops[Value]) -> Value:
        return self.placed(ops, ops.float_linear(self.patches(ops), Linear(self.embedding)))

    def project(self, ops: Ops[Value], values: list[Value]) -> Value:
        gains = ops.step_input(StepInput(_GAINS, self.embedding.shape[0]))
        x = self.pooled(ops, self.placed(ops, ops.multiply(values[0], gains), _OFFSETS))
        return ops.linear(ops.rms_norm(x, self.final_norm), self.projection)


@dataclass(frozen=True, kw_only=True)
class _Unified(Tower):
    norms: Sequence[LayerNorm]  # of the pixels, their projection, and that with its place
    patch_projection: Linear
    final_norm: Norm
    projection: Linear

    def look_up(self, tables: Sequence[Floats], places: Ints) -> Mapping[str, Floats]:
        return {PLACES: tables[0][places[:, COLUMN], 0] + tables[0][places[:, ROW], 1]}

    def embed(self, ops: Ops[Value]) -> Value:
        x = ops.float_linear(
            ops.layer_norm(self.patches(ops), self.norms[0]), self.patch_projection
        )
        return ops.layer_norm(self.placed(ops, ops.layer_norm(x, self.norms[1])), self.norms[2])

    def project(self, ops: Ops[Value], values: list[Value]) -> Value:
        x = ops.rms_norm(ops.merge_rows(values[0], 1), self.final_norm)
        return ops.linear(x, self.projection)


def gemma4(config: Config, settings: ProcessorSettings) -> Tower:
    vision = config.section("vision_config").with_defaults(**_DEFAULTS)
    build = TowerBuilder(vision, vision.number("rms_norm_eps", 1e-6))
    if build.activation("hidden_activation") != "gelu_tanh":
        raise StokerError("Gemma 4 is supported only with the activation gelu_pytorch_tanh")
    build.head_size, size = vision.count("head_dim"), build.hidden_size
    merge, num_places = _merge(vision), vision.count("position_embedding_size", 10_240)
    processor = _processor(vision, settings, num_places // merge)
    processor = msgspec.structs.replace(  # the model takes pixels from -1 to 1
        processor,
        scales=tuple(2 * each for each in processor.scales),
        shifts=tuple(2 * each - 1 for each in processor.shifts),
    )
    frequencies = build.frequencies(build.head_size // 4, 100)
    rope = build.rope(frequencies, frequencies, (COLUMN, ROW))
    pixels = CHANNELS * (processor.token_side // merge) ** 2
    patches = build.linear("patch_embedder.input_proj", Role.QKV, 0, size, pixels, bias=False)
    tables = [build.weight("patch_embedder.position_embedding_table", 2, num_places, size)]
    if vision.flag("standardize"):
        tables += (build.weight(name, size) for name in ("std_bias", "std_scale"))
    width = text_width(config, DEFAULTS["hidden_size"])
    return _Gemma4(
        **build.fields(patches, processor, merge, (r"^vision_tower\.", "")),
        layers=[_layer(build, number, rope) for number in range(build.num_layers)],
        width=width,
        overflows_float16=True,
        tables=tuple(tables),
        final_norm=Norm(constant(size, 1), build.eps),
        projection=Linear(build.weight(_PROJECTION, width, size)),
    )


def gemma4_unified(config: Config, settings: ProcessorSettings) -> Tower:
    vision = config.section("vision_config")
    size, num_places = vision.count("mm_embed_dim", 3840), vision.count("mm_posemb_size", 1120)
    shape = {"hidden_size": size, "num_hidden_layers": 1, "num_attention_heads": 1}
    build = TowerBuilder(vision.with_values(**shape), _LAYER_NORM_EPS)
    processor = _processor(vision, settings, num_places)
    name, pixels = "vision_embedder", CHANNELS * processor.token_side**2
    patches = build.linear(f"{name}.patch_dense", Role.QKV, 0, size, pixels)
    width = text_width(config, DEFAULTS["hidden_size"])
    sizes = {"patch_ln1": pixels, "patch_ln2": size, "pos_norm": size}
    return _Unified(
        **build.fields(patches, processor, 1, *_UNIFIED_RENAMES),
        layers=[],
        width=width,
        tables=(build.weight(f"{name}.pos_embedding", num_places, 2, size),),
        norms=[build.norm(f"{name}.{part}", size=count) for part, count in sizes.items()],
        patch_projection=patches,
        final_norm=Norm(constant(size, 1), vision.number("rms_norm_eps", 1e-6)),
        projection=Linear(build.weight(_PROJECTION, width, size)),
    )


def _merge(vision: Config) -> int:
    return vision.count("pooling_kernel_size", 3)


def _processor(vision: Config, settings: ProcessorSettings, most: int) -> Gemma4Processor:
    """A picture may be one row of tokens, so there must be places for `most` of them."""
    if (count := settings["max_soft_tokens"].count("max_soft_tokens", 280)) > most:
        raise StokerError(f"max_soft_tokens may be at most {most}, not {count}")
    return Gemma4Processor(
        token=settings.token("image_token", "<|image|>"),
        begin=settings.token("boi_token", "<|image>"),
        end=settings.token("eoi_token", "<image|>"),
        token_side=_merge(vision) * vision.count("patch_size", 16),
        max_soft_tokens=count,
        **settings.pixels(BICUBIC, (0, 0, 0), (1, 1, 1), normalizes=False),
    )


def _layer(build: TowerBuilder, number: int, rope: Rope) -> _Layer:
    name, vision, head = f"encoder.layers.{number}", build.config, build.head_size
    queries, keys = (head * vision.count(f"num_{key}_heads") for key in ("attention", "key_value"))
    inner = vision.count("intermediate_size")
    ends = ["input_min", "input_max", "output_min", "output_max"]
    ends *= vision.flag("use_clipped_linears")
    # Each half of a stored head is paired within itself. `Rope` pairs one half with the other.
    order = np.arange(head).reshape(2, 2, -1).swapaxes(0, 1).ravel()

    def linear(part: str, role: Role, outputs: int = 0, inputs: int = 0) -> _Clipped:
        own = f"{name}.{part}_proj"
        matrix = build.linear(f"{own}.linear", role, number, outputs, inputs, bias=False)
        return _Clipped(matrix, [build.weight(f"{own}.{end}") for end in ends])

    def paired(part: str, outputs: int) -> _Clipped:
        layer = linear(f"self_attn.{part}", Role.QKV, outputs)
        rows = (np.arange(0, outputs, head)[:, None] + order).ravel()
        return replace(layer, linear=layer.linear.rows("paired", rows))

    def head_norm(part: str) -> Norm:
        norm = build.rms_norm(f"{name}.self_attn.{part}_norm", head)
        return replace(norm, weight=selected_rows(norm.weight, "paired", order))

    places = "input", "post_attention", "pre_feedforward", "post_feedforward"
    return _Layer(
        [build.rms_norm(f"{name}.{place}_layernorm") for place in places],
        [paired("q", queries), paired("k", keys), linear("self_attn.v", Role.QKV, keys)],
        [head_norm("q"), head_norm("k"), Norm(constant(head, 1), build.eps)],
        rope,
        FullAttention(head, 1),
        linear("self_attn.o", Role.OUTPUT, inputs=queries),
        [
            linear("mlp.gate", Role.GATE_UP, inner),
            linear("mlp.up", Role.GATE_UP, inner),
            linear("mlp.down", Role.DOWN, inputs=inner),
        ],
    )
