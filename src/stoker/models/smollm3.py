"""SmolLM3: Llama with no rope in every fourth layer."""

from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.models.builder import FULL, SLIDING, DecoderBuilder
from stoker.models.decoder import Attention, Decoder


def smollm3(config: Config) -> Decoder:
    config = config.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    build = DecoderBuilder(config)
    if config.get("no_rope_layers") is None:
        period = config.count("no_rope_layer_interval", 4)
        has_rope = [(layer + 1) % period for layer in range(build.num_layers)]
    else:  # despite its name, a 1 is a layer with rope
        has_rope = config.items("no_rope_layers", build.num_layers, (int, bool))
    window = config.nullable("sliding_window") if config.flag("use_sliding_window") else None
    kinds = build.layer_types(lambda layer: FULL if has_rope[layer] else SLIDING)
    bias = config.flag("attention_bias")

    def attention(layer: int) -> Attention:
        own = window if kinds[layer] == SLIDING else None
        plain = build.attention(layer, qkv_bias=bias, output_bias=bias, window=own)
        return plain if has_rope[layer] else replace(plain, rope=None)

    return build.decoder(attention, lambda layer: build.mlp(layer, config.flag("mlp_bias")))
