"""Llama 2 and 3, and the many models that use their architecture."""

from stoker.checkpoint.config import Config
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Decoder


def llama(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(max_position_embeddings=2048))
    bias = config.flag("attention_bias")
    return build.decoder(
        attention=lambda layer: build.attention(layer, qkv_bias=bias, output_bias=bias),
        mlp=lambda layer: build.mlp(layer, config.flag("mlp_bias")),
    )
