"""SigLIP, the tower of Idefics3, SmolVLM and Gemma 3: square tiles, and a table of places."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stoker.checkpoint.computed import mapped, transposed
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.gemma3 import DEFAULTS
from stoker.models.ops import LayerNorm, Linear, Norm, Ops, PlainMlp, Value
from stoker.models.vision.settings import BILINEAR, LANCZOS, ProcessorSettings
from stoker.models.vision.tower import (
    COLUMN,
    PLACES,
    ROW,
    PreNormLayer,
    Tower,
    TowerBuilder,
    text_width,
)
from stoker.multimodal.processors import Gemma3Processor, Idefics3Processor, ImageProcessor
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.errors import StokerError

_HALF = (0.5, 0.5, 0.5)
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}
_IDEFICS_DEFAULTS = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_PREFIX = (r"^(vision_tower\.)?(vision_model\.)?", "")


@dataclass(frozen=True, kw_only=True)
class _Siglip(Tower):
    patch_projection: Linear
    final_norm: LayerNorm
    pooled_norm: Norm | None  # with it, a token's patches are averaged; else they are joined
    projection: Linear

    def look_up(self, tables: Sequence[Floats], places: Ints) -> Mapping[str, Floats]:
        side = math.isqrt(len(tables[0]))
        return {PLACES: tables[0][places[:, ROW] * side + places[:, COLUMN]]}

    def embed(self, ops: Ops[Value]) -> Value:
        return self.placed(ops, ops.float_linear(self.patches(ops), self.patch_projection))

    def project(self, ops: Ops[Value], values: list[Value]) -> Value:
        x = ops.layer_norm(values[0], self.final_norm)
        if self.pooled_norm:
            return ops.linear(ops.rms_norm(self.pooled(ops, x), self.pooled_norm), self.projection)
        return ops.linear(ops.merge_rows(x, self.merge**2), self.projection)


def idefics3(config: Config, settings: ProcessorSettings) -> Tower:
    build = _builder(config, _IDEFICS_DEFAULTS)
    merge, side = config.count("scale_factor", 2), build.config.count("image_size")
    if settings.edge("max_image_size", side) != side:
        raise StokerError(f"the image processor's max_image_size must be the tower's, {side}")
    processor = Idefics3Processor(
        token="<image>",
        token_side=merge * build.config.count("patch_size"),
        longest_edge=settings.edge("size", 4 * side),
        tile_side=side,
        splits=settings["do_image_splitting"].flag("do_image_splitting", True),
        **settings.pixels(LANCZOS, _HALF, _HALF),
    )
    shape = text_width(config, 4096), build.hidden_size * merge**2
    projection = Linear(build.weight("connector.modality_projection.proj.weight", *shape))
    return _siglip(build, processor, merge, None, projection)


def gemma3(config: Config, settings: ProcessorSettings) -> Tower:
    build = _builder(config, _DEFAULTS)
    patch, tokens = build.config.count("patch_size"), config.count("mm_tokens_per_image", 256)
    merge = max(build.config.count("image_size") // patch // math.isqrt(tokens), 1)
    settings.refuse("do_pan_and_scan", False)
    processor = Gemma3Processor(
        token=settings.token("image_token", "<image_soft_token>"),
        begin=settings.token("boi_token", "<start_of_image>"),
        end=settings.token("eoi_token", "<end_of_image>"),
        token_side=merge * patch,
        side=math.isqrt(tokens),
        **settings.pixels(BILINEAR, _HALF, _HALF),
    )
    name, width = "multi_modal_projector.mm", text_width(config, DEFAULTS["hidden_size"])
    gain = build.weight(f"{name}_soft_emb_norm.weight", build.hidden_size)
    norm = Norm(mapped(gain, "plus one", lambda values: values + 1), build.eps)
    stored = build.weight(f"{name}_input_projection_weight", build.hidden_size, width)
    return _siglip(build, processor, merge, norm, Linear(transposed(stored)))


def _builder(config: Config, defaults: Mapping[str, object]) -> TowerBuilder:
    vision = config.section("vision_config").with_defaults(**defaults)
    return TowerBuilder(vision, vision.number("layer_norm_eps", 1e-6))


def _siglip(
    build: TowerBuilder,
    processor: ImageProcessor,
    merge: int,
    pooled_norm: Norm | None,
    projection: Linear,
) -> Tower:
    side, patch = build.config.count("image_size"), build.config.count("patch_size")
    if math.isqrt(processor.max_tile_tokens) * merge != side // patch:
        raise StokerError(f"config.json: image tokens do not divide a tile of {side} pixels")
    inner, attention = build.config.count("intermediate_size"), build.attention()

    def layer(number: int) -> PreNormLayer:
        name = f"encoder.layers.{number}"
        return PreNormLayer(
            build.norm(f"{name}.layer_norm1"),
            [build.linear(f"{name}.self_attn.{part}_proj", Role.QKV, number) for part in "qkv"],
            attention,
            build.linear(f"{name}.self_attn.out_proj", Role.OUTPUT, number),
            build.norm(f"{name}.layer_norm2"),
            PlainMlp(
                build.linear(f"{name}.mlp.fc1", Role.GATE_UP, number, outputs=inner),
                build.activation("hidden_act"),
                build.linear(f"{name}.mlp.fc2", Role.DOWN, number, inputs=inner),
            ),
        )

    patches = build.convolution("embeddings.patch_embedding")
    places = "embeddings.position_embedding.weight", (side // patch) ** 2, build.hidden_size
    return _Siglip(
        **build.fields(patches, processor, merge, _PREFIX),
        layers=[layer(number) for number in range(build.num_layers)],
        width=projection.weight.shape[0],
        tables=(build.weight(*places),),
        patch_projection=patches,
        final_norm=build.norm("post_layernorm"),
        pooled_norm=pooled_norm,
        projection=projection,
    )
