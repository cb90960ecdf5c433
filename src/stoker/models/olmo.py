"""OLMo 2 and 3: norms after each part and not before it. OLMo 3 has windows in most layers."""

from dataclasses import dataclass, replace

from stoker.checkpoint.config import Config
from stoker.models.builder import FULL, SLIDING, DecoderBuilder
from stoker.models.decoder import Decoder, Kept, Layer
from stoker.models.ops import Ops, Value


@dataclass(frozen=True)
class PostNormLayer(Layer):
    def mix(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> list[Value]:
        return [self.mixer(ops, x, kept)]

    def finish(self, ops: Ops[Value], x: Value, mixed: list[Value]) -> Value:
        x = ops.add(x, ops.rms_norm(ops.linear(mixed[0], self.mixer.output), self.mixer_norm), 1)
        return ops.add(x, ops.rms_norm(self.mlp(ops, x), self.mlp_norm), 1)


def olmo2(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(rms_norm_eps=1e-5))
    return build.stack(lambda layer: _layer(build, layer, None))


def olmo3(config: Config) -> Decoder:
    """Only the layers without a window stretch their rope."""
    config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5)
    ropes = config.section("rope_parameters")
    full = DecoderBuilder(config.with_values(rope_parameters=ropes.get(FULL, ropes.values)))
    plain = ropes.get(SLIDING, {"rope_theta": ropes.get("rope_theta", config.get("rope_theta"))})
    sliding = full.variant(config.with_values(rope_parameters=plain, rope_scaling=None))
    kinds = full.layer_types(lambda layer: SLIDING if (layer + 1) % 4 else FULL)

    def layer(number: int) -> Layer:
        if kinds[number] == FULL:
            return _layer(full, number, None)
        return _layer(sliding, number, config.count("sliding_window", 4096))

    return full.stack(layer)


def _layer(build: DecoderBuilder, layer: int, window: int | None) -> Layer:
    name, bias = f"model.layers.{layer}", build.config.flag("attention_bias")
    attention = replace(
        build.attention(layer, qkv_bias=bias, output_bias=bias, window=window),
        # Each is over all heads at once.
        query_norm=build.norm(f"{name}.self_attn.q_norm", build.query_size),
        key_norm=build.norm(f"{name}.self_attn.k_norm", build.kv_size),
    )
    return PostNormLayer(
        build.norm(f"{name}.post_attention_layernorm"),
        attention,
        build.norm(f"{name}.post_feedforward_layernorm"),
        build.mlp(layer),
    )
