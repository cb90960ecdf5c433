"""Dense Granite: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.core.errors import StokerError
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Attention, Decoder, GatedMlp


def granite(config: Config) -> Decoder:
    build = DecoderBuilder(config)
    return _decoder(build, lambda layer: build.mlp(layer, config.flag("mlp_bias")), has_rope=True)


def granite4(config: Config) -> Decoder:
    """The checkpoints of the hybrid model type that have only attention and a shared MLP."""
    build = DecoderBuilder(config)
    key = "layer_types" if config.get("layer_types") else "layers_block_type"
    kinds = config.items(key, build.num_layers, (str,)) if config.get(key) else ["mamba"]
    if set(kinds) - {"attention", "full_attention"}:
        raise StokerError("Granite models with Mamba layers are not supported, only dense ones")
    if config.get("num_local_experts", 8):
        raise StokerError("Granite models with experts are not supported, only dense ones")

    def mlp(layer: int) -> GatedMlp:
        name = f"model.layers.{layer}.shared_mlp"
        width = config.count("shared_intermediate_size")
        return build.fused_mlp(f"{name}.input_linear", f"{name}.output_linear", width)

    return _decoder(build, mlp, has_rope=config.get("position_embedding_type") == "rope")


def _decoder(build: DecoderBuilder, mlp: Callable[[int], GatedMlp], has_rope: bool) -> Decoder:
    config = build.config
    bias = config.flag("attention_bias")

    def attention(layer: int) -> Attention:
        return replace(
            build.attention(layer, qkv_bias=bias, output_bias=bias),
            scale=config.number("attention_multiplier", 1),
            rope=build.rope if has_rope else None,
        )

    return replace(
        build.decoder(attention, mlp),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
