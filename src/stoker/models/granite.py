"""Granite: Llama with four multipliers, dense or with experts. Granite 4 adds Mamba-2."""

from collections.abc import Callable, Container
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.models.builder import GATE_IS_ROUTER, DecoderBuilder
from stoker.models.decoder import Attention, Decoder, Layer, Mlp, WithSharedExpert
from stoker.models.mamba2 import mamba2
from stoker.protocol.errors import StokerError

_MAMBA = ("mamba", "linear_attention")  # as transformers 4 and 5 call such a layer
_EXPERT_RENAMES = (
    (r"\.block_sparse_moe\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
    (r"\.block_sparse_moe\.output_linear\.weight", ".mlp.experts.down_proj"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router\.layer\.", ".mlp.router."),
    GATE_IS_ROUTER,
)


def granite(config: Config) -> Decoder:
    build = DecoderBuilder(config)
    return _decoder(build, lambda layer: build.mlp(layer, config.flag("mlp_bias")), has_rope=True)


def granite_moe(config: Config) -> Decoder:
    build = DecoderBuilder(config, renames=_EXPERT_RENAMES)
    return _decoder(build, lambda layer: build.experts(layer, "intermediate_size"), has_rope=True)


def granite4(config: Config) -> Decoder:
    config = config.with_defaults(num_local_experts=8)
    build = DecoderBuilder(config, renames=_EXPERT_RENAMES)
    key = "layer_types" if config.get("layer_types") else "layers_block_type"
    kinds = config.items(key, build.num_layers, (str,))
    if unknown := set(kinds) - {"attention", "full_attention", *_MAMBA}:
        raise StokerError(f"layers of type {min(unknown)} are not supported")
    recurrent = [layer for layer, kind in enumerate(kinds) if kind in _MAMBA]

    def mlp(layer: int) -> Mlp:
        width = config.count("shared_intermediate_size")
        shared = build.fused_mlp(
            layer, "shared_mlp.input_linear", "shared_mlp.output_linear", width
        )
        if not config.get("num_local_experts"):
            return shared
        return WithSharedExpert(build.experts(layer, "intermediate_size"), shared)

    return _decoder(build, mlp, config.get("position_embedding_type") == "rope", recurrent)


def _decoder(
    build: DecoderBuilder, mlp: Callable[[int], Mlp], has_rope: bool, recurrent: Container[int] = ()
) -> Decoder:
    config = build.config
    bias = config.flag("attention_bias")

    def attention(layer: int) -> Attention:
        return replace(
            build.attention(layer, qkv_bias=bias, output_bias=bias),
            scale=config.number("attention_multiplier", 1),
            rope=build.rope if has_rope else None,
        )

    def layer(number: int) -> Layer:
        mixer = mamba2(build, number) if number in recurrent else attention(number)
        plain = build.layer(number, mixer, mlp(number))
        return replace(plain, residual_scale=config.number("residual_multiplier", 1))

    return replace(
        build.stack(layer),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
