"""Llama 2 and 3, and the many models that use their architecture."""

from stoker.checkpoint.config import Config
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Decoder
from stoker.protocol.errors import StokerError


def llama(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(max_position_embeddings=2048))
    bias = config.flag("attention_bias")
    return build.decoder(
        attention=lambda layer: build.attention(layer, qkv_bias=bias, output_bias=bias),
        mlp=lambda layer: build.mlp(layer, config.flag("mlp_bias")),
    )


def idefics3(config: Config) -> Decoder:
    """A vision model around Llama, as SmolVLM is too."""
    if (inner := config.section("text_config").get("model_type", "llama")) != "llama":
        raise StokerError(f"an Idefics3 model around {inner} is not supported")
    return llama(config)
