"""Gemma 3: mostly windows, a rope for each type of layer, and norms after each part too."""

from dataclasses import dataclass, replace
from typing import Any

from stoker.checkpoint.config import Config
from stoker.models.builder import FULL, SLIDING, DecoderBuilder
from stoker.models.decoder import Attention, Decoder, Layer, Mlp
from stoker.models.image_inputs import takes_images
from stoker.models.ops import Norm, Ops, Value
from stoker.protocol.errors import StokerError

# Multimodal checkpoints list only the settings that differ from these.
DEFAULTS: dict[str, Any] = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, kw_only=True)
class GemmaLayer(Layer):
    after_mixer: Norm
    after_mlp: Norm

    def finish(self, ops: Ops[Value], x: Value, mixed: list[Value]) -> Value:
        x = ops.add(x, ops.rms_norm(ops.linear(mixed[0], self.mixer.output), self.after_mixer), 1)
        return ops.add(x, ops.rms_norm(self.feed_forward(ops, x), self.after_mlp), 1)

    def feed_forward(self, ops: Ops[Value], x: Value) -> Value:
        return self.mlp(ops, ops.rms_norm(x, self.mlp_norm))


def gemma3(config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    if config.get("attn_logit_softcapping") or config.get("use_bidirectional_attention"):
        raise StokerError("Gemma 3 with capped or bidirectional attention is not supported")
    ropes = config.section("rope_parameters")
    full = config.with_defaults(rope_theta=1e6).with_values(rope_parameters=ropes.get(FULL))
    sliding = config.with_values(
        rope_parameters=ropes.get(SLIDING),
        rope_scaling=None,
        rope_theta=config.get("rope_local_base_freq"),
    )
    build = DecoderBuilder(sliding, norms_add_one=True)
    builders = {SLIDING: build, FULL: build.variant(full)}
    period = config.count("sliding_window_pattern", 6)
    kinds = build.layer_types(lambda layer: SLIDING if (layer + 1) % period else FULL)
    bias = config.flag("attention_bias")

    def layer(number: int) -> Layer:
        window = config.count("sliding_window", 4096) if kinds[number] == SLIDING else None
        attention = builders[kinds[number]].attention(
            number,
            qkv_bias=bias,
            output_bias=bias,
            window=window,
            head_norms=True,
            looks_ahead=takes_images(config),
        )
        attention = replace(attention, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)
        return gemma_layer(build, number, attention, build.mlp(number))

    return with_gemma_scales(build.stack(layer), config)


def gemma_layer(build: DecoderBuilder, layer: int, attention: Attention, mlp: Mlp) -> GemmaLayer:
    def norm(place: str) -> Norm:
        return build.norm(f"model.layers.{layer}.{place}_layernorm")

    return GemmaLayer(
        *(norm("input"), attention, norm("pre_feedforward"), mlp),
        after_mixer=norm("post_attention"),
        after_mlp=norm("post_feedforward"),
    )


def with_gemma_scales(decoder: Decoder, config: Config) -> Decoder:
    key = "final_logit_softcapping"
    cap = None if config.get(key) is None else config.number(key)
    scale = config.count("hidden_size") ** 0.5
    return replace(decoder, embedding_scale=scale, logit_cap=cap, overflows_float16=True)
