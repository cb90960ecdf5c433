"""Pixtral, the tower of Mistral 3: any size, RMS norms, and a rope over rows and columns."""

from dataclasses import dataclass

from stoker.checkpoint.computed import rearranged
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.encoder import read_activation
from stoker.models.ops import (
    GELU_TANH,
    SILU,
    Activation,
    GatedMlp,
    Linear,
    Norm,
    Ops,
    PlainMlp,
    Value,
)
from stoker.models.vision.settings import BICUBIC, ProcessorSettings
from stoker.models.vision.tower import COLUMN, ROW, PreNormLayer, Tower, TowerBuilder, text_width
from stoker.multimodal.processors import PixtralProcessor
from stoker.protocol.errors import StokerError

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
}
_GATINGS = {"silu": SILU, "gelu_tanh": GELU_TANH}


@dataclass(frozen=True)
class _UnfusedMlp:
    """A gated MLP whose activation no `Gating` can state."""

    mlp: GatedMlp
    activation: Activation

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        gate, up = ops.linears(x, [self.mlp.gate, self.mlp.up])
        return ops.linear(ops.multiply(ops.activate(gate, self.activation), up), self.mlp.down)


@dataclass(frozen=True, kw_only=True)
class _Pixtral(Tower):
    first_norm: Norm
    final_norm: Norm
    merger: Linear
    projector: PlainMlp

    def embed(self, ops: Ops[Value]) -> Value:
        return ops.rms_norm(
            ops.float_linear(self.patches(ops), Linear(self.embedding)), self.first_norm
        )

    def project(self, ops: Ops[Value], values: list[Value]) -> Value:
        merged = ops.merge_rows(ops.rms_norm(values[0], self.final_norm), self.merge**2)
        return self.projector(ops, ops.linear(merged, self.merger))


def mistral3(config: Config, settings: ProcessorSettings) -> Tower:
    build = TowerBuilder(config.section("vision_config").with_defaults(**_DEFAULTS), 1e-5)
    if config.get("vision_feature_layer", -1) not in (-1, build.num_layers):
        raise StokerError("config.json: only the last vision_feature_layer is supported")
    merge, size = config.count("spatial_merge_size", 2), build.hidden_size
    processor = PixtralProcessor(
        token=settings.token("image_token", "[IMG]"),
        row_break=settings.token("image_break_token", "[IMG_BREAK]"),
        end=settings.token("image_end_token", "[IMG_END]"),
        token_side=merge * build.config.count("patch_size"),
        longest_edge=settings.edge("size", build.config.count("image_size")),
        **settings.pixels(BICUBIC, _MEAN, _STD),
    )
    frequencies = build.frequencies(build.head_size // 2, 1e4)
    rope = build.rope(frequencies[::2], frequencies[1::2], (ROW, COLUMN))
    inner, activation = build.config.count("intermediate_size"), build.activation("hidden_act")

    def layer(number: int) -> PreNormLayer:
        name = f"transformer.layers.{number}"

        def linear(part: str, role: Role, outputs: int = 0, inputs: int = 0) -> Linear:
            return build.linear(f"{name}.{part}_proj", role, number, outputs, inputs, bias=False)

        mlp = GatedMlp(
            linear("feed_forward.gate", Role.GATE_UP, outputs=inner),
            linear("feed_forward.up", Role.GATE_UP, outputs=inner),
            linear("feed_forward.down", Role.DOWN, inputs=inner),
            _GATINGS.get(activation, SILU),
        )
        return PreNormLayer(
            build.rms_norm(f"{name}.attention_norm"),
            [linear(f"attention.{part}", Role.QKV) for part in "qkv"],
            build.attention(),
            linear("attention.o", Role.OUTPUT),
            build.rms_norm(f"{name}.ffn_norm"),
            mlp if activation in _GATINGS else _UnfusedMlp(mlp, activation),
            rope,
        )

    name, width = "multi_modal_projector", text_width(config, 4096)
    bias, joined = config.flag("multimodal_projector_bias"), size * merge**2
    merger = build.weight(f"{name}.patch_merger.merging_layer.weight", size, joined)
    eps = config.language_model().number("rms_norm_eps", 1e-6)
    patches = build.convolution("patch_conv", bias=False)
    return _Pixtral(
        **build.fields(patches, processor, merge, (r"^vision_tower\.", "")),
        layers=[layer(number) for number in range(build.num_layers)],
        width=width,
        first_norm=build.rms_norm("ln_pre"),
        final_norm=Norm(build.weight(f"{name}.norm.weight", size), eps),
        merger=Linear(
            rearranged(
                merger, "by patch", joined, lambda w: w.reshape(len(w), size, -1).swapaxes(1, 2)
            )
        ),
        projector=PlainMlp(
            build.linear(f"{name}.linear_1", Role.OTHER, 0, width, size, bias),
            read_activation(config, "projector_hidden_act"),
            build.linear(f"{name}.linear_2", Role.OTHER, 0, width, width, bias),
        ),
    )
