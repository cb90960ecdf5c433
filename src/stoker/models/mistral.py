"""Mistral and Ministral: Llama with optional sliding windows. Mixtral: the same with experts."""

from collections.abc import Callable
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.models.builder import GATE_IS_ROUTER, NUMBERED_PROJECTIONS, DecoderBuilder
from stoker.models.decoder import Attention, Decoder, Mlp
from stoker.models.rope import rope_settings
from stoker.protocol.errors import StokerError

_MIXTRAL_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    GATE_IS_ROUTER,
    *NUMBERED_PROJECTIONS,
)


def mistral(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(sliding_window=4096, num_key_value_heads=8))
    return _decoder(build, build.mlp)


def ministral3(config: Config) -> Decoder:
    """Past the length that it was first trained for, its queries grow."""
    config = config.with_defaults(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    build, rope = DecoderBuilder(config), rope_settings(config)
    gain = None
    if rope.get("llama_4_scaling_beta"):
        gain = rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
    return _decoder(build, build.mlp, gain)


def mistral3(config: Config) -> Decoder:
    """A vision model around either of the two above."""
    inner = config.section("text_config").get("model_type", "mistral")
    if inner not in ("mistral", "ministral", "ministral3"):
        raise StokerError(f"a Mistral 3 model around {inner} is not supported")
    return ministral3(config) if inner == "ministral3" else mistral(config)


def mixtral(config: Config) -> Decoder:
    defaults = {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    build = DecoderBuilder(config.with_defaults(**defaults), renames=_MIXTRAL_RENAMES)
    return _decoder(build, lambda layer: build.experts(layer, "intermediate_size"))


def _decoder(
    build: DecoderBuilder, mlp: Callable[[int], Mlp], query_gain: tuple[float, int] | None = None
) -> Decoder:
    windows = build.windows(build.config.nullable("sliding_window"))

    def attention(layer: int) -> Attention:
        return replace(build.attention(layer, window=windows[layer]), query_gain=query_gain)

    return build.decoder(attention, mlp)
