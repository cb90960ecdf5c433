"""Qwen2 (biased projections) and Qwen3 (normalised queries and keys)."""

from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Attention, Decoder


def qwen2(config: Config) -> Decoder:
    build = DecoderBuilder(config)
    windows = _windows(build)
    return build.decoder(
        attention=lambda layer: build.attention(layer, qkv_bias=True, window=windows[layer]),
        mlp=build.mlp,
    )


def qwen3(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(head_dim=128))
    windows = _windows(build)
    bias = config.flag("attention_bias")

    def attention(layer: int) -> Attention:
        name = f"model.layers.{layer}.self_attn"
        return replace(
            build.attention(layer, qkv_bias=bias, output_bias=bias, window=windows[layer]),
            query_norm=build.norm(f"{name}.q_norm", build.head_size),
            key_norm=build.norm(f"{name}.k_norm", build.head_size),
        )

    return build.decoder(attention, build.mlp)


def _windows(build: DecoderBuilder) -> list[int | None]:
    config = build.config.with_defaults(sliding_window=4096)
    if not config.flag("use_sliding_window"):
        return build.windows(None)
    first_layer = (
        0 if config.get("max_window_layers") == 0 else config.count("max_window_layers", 28)
    )
    return build.windows(config.nullable("sliding_window"), first_layer)
