"""Llama 2 and 3, and the many models that use their architecture."""

from stoker.checkpoint.config import Config
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Decoder
from stoker.protocol.errors import StokerError

# Multimodal checkpoints list only the settings that differ from these.
_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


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
    return llama(config.with_defaults(**_DEFAULTS))
