"""Mistral: Llama with an optional sliding window. Mixtral: the same with experts."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.models.builder import GATE_IS_ROUTER, DecoderBuilder
from stoker.models.decoder import Decoder, Mlp

_MIXTRAL_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    GATE_IS_ROUTER,
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def mistral(config: Config) -> Decoder:
    build = DecoderBuilder(config.with_defaults(sliding_window=4096, num_key_value_heads=8))
    return _decoder(build, build.mlp)


def mixtral(config: Config) -> Decoder:
    defaults = {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    build = DecoderBuilder(config.with_defaults(**defaults), renames=_MIXTRAL_RENAMES)
    return _decoder(build, lambda layer: build.experts(layer, "intermediate_size"))


def _decoder(build: DecoderBuilder, mlp: Callable[[int], Mlp]) -> Decoder:
    windows = build.windows(build.config.nullable("sliding_window"))
    return build.decoder(lambda layer: build.attention(layer, window=windows[layer]), mlp)
