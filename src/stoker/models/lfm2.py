"""LFM2, dense and with experts: a gated short convolution in most layers, and attention between."""

from collections.abc import Callable
from dataclasses import dataclass

from stoker.checkpoint.computed import squeezed
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.builder import FULL, GATE_IS_ROUTER, NUMBERED_PROJECTIONS, DecoderBuilder
from stoker.models.cache_specs import StateSpec
from stoker.models.decoder import Decoder, Kept, Mixer, Mlp
from stoker.models.ops import Convolution, Linear, Ops, Value
from stoker.protocol.errors import StokerError

_CONV = "conv"
_RENAMES = (
    (r"\.feed_forward\.", ".mlp."),
    GATE_IS_ROUTER,
    *NUMBERED_PROJECTIONS,
    (r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
    (r"\.([qk])_layernorm\.", r".\1_norm."),
    (r"\.operator_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"^(model\.)?embedding_norm\.", "model.norm."),
)


@dataclass(frozen=True)
class ShortConvolution:
    projection: Linear  # to the input's gate, the output's gate and the input
    convolution: Convolution
    output: Linear

    @property
    def cache(self) -> StateSpec:
        return self.convolution.state

    def __call__(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> Value:
        joined, size = ops.linear(x, self.projection), self.cache.channels
        before, after, x = (ops.columns(joined, at * size, (at + 1) * size) for at in range(3))
        return ops.multiply(after, ops.convolve(ops.multiply(before, x), self.convolution))


def lfm2(config: Config) -> Decoder:
    build = _builder(config)
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if config.with_defaults(block_ffn_dim_multiplier=1).get("block_ffn_dim_multiplier"):
            width = int(config.number("block_ffn_dim_multiplier", 1) * width)
            width += -width % config.count("block_multiple_of", 256)
    return _decoder(build, lambda layer: build.named_mlp(layer, "mlp", width))


def lfm2_moe(config: Config) -> Decoder:
    build = _builder(config)
    num_dense = config.get("num_dense_layers", 2) and config.count("num_dense_layers", 2)
    bias = "mlp.expert_bias" if config.flag("use_expert_bias", True) else None

    def mlp(layer: int) -> Mlp:
        return build.mlp(layer) if layer < num_dense else build.sigmoid_experts(layer, bias, 1e-6)

    return _decoder(build, mlp)


def _builder(config: Config) -> DecoderBuilder:
    config = config.with_defaults(rope_theta=1e6, num_key_value_heads=8).with_values(
        rms_norm_eps=config.number("norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
    return DecoderBuilder(config, renames=_RENAMES)


def _decoder(build: DecoderBuilder, mlp: Callable[[int], Mlp]) -> Decoder:
    config, size = build.config, build.hidden_size
    attending = config.get("full_attn_idxs", list(range(build.num_layers)))
    if not isinstance(attending, list):
        raise StokerError("config.json: full_attn_idxs must be a list")
    kinds = build.layer_types(lambda layer: FULL if layer in attending else _CONV, _CONV)
    bias, taps = config.flag("conv_bias"), config.count("conv_L_cache", 3)

    def mixer(layer: int) -> Mixer:
        if kinds[layer] == FULL:
            return build.attention(layer, head_norms=True)
        name = f"model.layers.{layer}.conv.conv"
        return ShortConvolution(
            build.linear(layer, "conv.in_proj", Role.QKV, 3 * size, bias=bias),
            Convolution(
                StateSpec.of_convolution(size, taps),
                squeezed(build.weight(f"{name}.weight", size, 1, taps)),
                build.weight(f"{name}.bias", size) if bias else None,
            ),
            build.linear(layer, "conv.out_proj", Role.OUTPUT, size, bias=bias),
        )

    return build.decoder(mixer, mlp)
