"""Mistral: Llama with an optional sliding window."""

from stoker.checkpoint.config import Config
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Decoder


def mistral(config: Config) -> Decoder:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    build = DecoderBuilder(config)
    windows = build.windows(config.nullable("sliding_window"))
    return build.decoder(
        attention=lambda layer: build.attention(layer, window=windows[layer]), mlp=build.mlp
    )
