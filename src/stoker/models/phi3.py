"""Phi-3 and Phi-4: stacked projections, partial rotation and LongRoPE."""

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.builder import DecoderBuilder
from stoker.models.decoder import Attention, Decoder
from stoker.models.ops import GatedMlp


def phi3(config: Config) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    # Early checkpoints gave LongRoPE other names.
    build = DecoderBuilder(config, rope_aliases={"su": "longrope", "yarn": "longrope"})

    def attention(layer: int) -> Attention:
        sizes = (build.query_size, build.kv_size, build.kv_size)
        qkv = build.fused_linears(layer, "self_attn.qkv_proj", Role.QKV, *sizes)
        return build.attention(layer, qkv=qkv, window=config.nullable("sliding_window"))

    def mlp(layer: int) -> GatedMlp:
        width = config.count("intermediate_size")
        return build.fused_mlp(layer, "mlp.gate_up_proj", "mlp.down_proj", width)

    return build.decoder(attention, mlp)
