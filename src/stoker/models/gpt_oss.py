"""gpt-oss: windows in alternate layers, attention sinks, and experts with clamped gates."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.views import Index, View
from stoker.models.builder import FULL, SLIDING, DecoderBuilder
from stoker.models.decoder import Attention, Decoder
from stoker.models.ops import Gating


def gpt_oss(config: Config) -> Decoder:
    config = config.with_defaults(head_dim=64, rope_theta=150_000, rms_norm_eps=1e-5)
    build = DecoderBuilder(config, unstack=alternating_parts)
    build.gating = Gating(
        config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7), up_offset=1
    )
    kinds = build.layer_types(lambda layer: FULL if layer % 2 else SLIDING)
    bias = config.flag("attention_bias", True)

    def attention(layer: int) -> Attention:
        window = config.count("sliding_window", 128) if kinds[layer] == SLIDING else None
        return replace(
            build.attention(layer, qkv_bias=bias, output_bias=bias, window=window),
            sinks=build.weight(f"model.layers.{layer}.self_attn.sinks", build.num_heads),
        )

    decoder = build.decoder(
        attention, lambda layer: build.experts(layer, "intermediate_size", True)
    )
    return replace(decoder, overflows_float16=True)


def alternating_parts(view: View, expert: int, part: int, num_parts: int) -> View:
    """Unstacks `[experts, in, out]` or a bias, where the outputs of gate and up alternate."""
    inputs = view.shape[1:-1]

    def read(index: Index) -> NDArray[Any]:
        outputs = slice(index[0].start * num_parts + part, index[0].stop * num_parts, num_parts)
        stored = view.read((slice(expert, expert + 1), *(slice(0, n) for n in inputs), outputs))
        return np.ascontiguousarray(stored[0].T)

    return View(view.dtype, (view.shape[-1] // num_parts, *inputs), read, view.bits)
