"""Qwen2 (biased projections) and Qwen3 (normalised queries and keys), with experts or images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.views import Index, View
from stoker.models.builder import GATE_IS_ROUTER, DecoderBuilder
from stoker.models.decoder import Attention, Decoder, Mlp
from stoker.models.weights_mapper import consecutive_parts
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
    return _qwen3(build, _sparse_mlp(build, config.flag("norm_topk_prob")))


def qwen3_vl(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(head_dim=128, rope_theta=5e5))
    return _qwen3_vl(build, build.mlp)


def qwen3_vl_moe(config: Config) -> Decoder:
    size = config.count("hidden_size")

    def unstack(view: View, expert: int, part: int, num_parts: int) -> View:
        """The published checkpoints stack `[experts, in, out]`, and later ones the usual way."""
        if view.shape[2 if num_parts > 1 else 1] == size:
            return consecutive_parts(view, expert, part, num_parts)
        count = view.shape[2] // num_parts

        def read(index: Index) -> NDArray[Any]:
            rows = slice(part * count + index[0].start, part * count + index[0].stop)
            values = view.read((slice(expert, expert + 1), slice(0, view.shape[1]), rows))
            return np.ascontiguousarray(values[0].T)

        return View(view.dtype, (count, view.shape[1]), read, view.bits)

    config = config.with_defaults(rope_theta=5e5)
    build = DecoderBuilder(config, renames=(GATE_IS_ROUTER,), unstack=unstack)
    return _qwen3_vl(build, _sparse_mlp(build, normalizes=True))


def deepstack_layers(config: Config) -> list[int]:
    """The layers of Qwen3-VL's tower whose states the decoder's first layers take."""
    key = "deepstack_visual_indexes"
    listed = config.section("vision_config").get(key, [8, 16, 24])
    if not isinstance(listed, list) or set(map(type, listed)) - {int}:
        raise StokerError(f"config.json: {key} must be a list of integers")
    return listed


def _qwen3_vl(build: DecoderBuilder, mlp: Callable[[int], Mlp]) -> Decoder:
    build.rope_over_images([24, 20, 20])
    decoder = _qwen3(build, mlp)
    if decoder.images is None:
        return decoder
    if (count := len(deepstack_layers(build.config))) >= build.num_layers:
        raise StokerError("config.json: deepstack_visual_indexes must be fewer than the layers")
    return replace(decoder, images=replace(decoder.images, num_deep=count))


def _sparse_mlp(build: DecoderBuilder, normalizes: bool) -> Callable[[int], Mlp]:
    def mlp(layer: int) -> Mlp:
        if is_dense(build.config, layer):
            return build.mlp(layer)
        experts = build.experts(layer, "moe_intermediate_size")
        return replace(experts, normalizes=normalizes)

    return mlp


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
