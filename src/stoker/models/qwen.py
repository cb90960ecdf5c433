"""Qwen2 (biased projections) and Qwen3 (normalised queries and keys), also with experts."""

from collections.abc import Callable
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.models.builder import GATE_IS_ROUTER, DecoderBuilder
from stoker.models.decoder import Attention, Decoder, Mlp
from stoker.protocol.errors import StokerError


def qwen2(config: Config) -> Decoder:
    build = DecoderBuilder(config)
    windows = _windows(build)
    return build.decoder(
        attention=lambda layer: build.attention(layer, qkv_bias=True, window=windows[layer]),
        mlp=build.mlp,
    )


def qwen3(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(head_dim=128))
    return _qwen3(build, build.mlp)


def qwen3_moe(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_values(max_window_layers=0), renames=(GATE_IS_ROUTER,))

    def mlp(layer: int) -> Mlp:
        if is_dense(config, layer):
            return build.mlp(layer)
        experts = build.experts(layer, "moe_intermediate_size")
        return replace(experts, normalizes=config.flag("norm_topk_prob"))

    return _qwen3(build, mlp)


def is_dense(config: Config, layer: int) -> bool:
    """Whether that layer of a model with experts has none."""
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise StokerError("config.json: mlp_only_layers must be a list")
    return layer in dense or (layer + 1) % config.count("decoder_sparse_step", 1) > 0


def _qwen3(build: DecoderBuilder, mlp: Callable[[int], Mlp]) -> Decoder:
    windows, bias = _windows(build), build.config.flag("attention_bias")

    def attention(layer: int) -> Attention:
        return build.attention(
            layer, qkv_bias=bias, output_bias=bias, window=windows[layer], head_norms=True
        )

    return build.decoder(attention, mlp)


def _windows(build: DecoderBuilder) -> list[int | None]:
    config = build.config.with_defaults(sliding_window=4096)
    if not config.flag("use_sliding_window"):
        return build.windows(None)
    first_layer = (
        0 if config.get("max_window_layers") == 0 else config.count("max_window_layers", 28)
    )
    return build.windows(config.nullable("sliding_window"), first_layer)
