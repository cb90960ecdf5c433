"""GLM-4, which has norms on both sides of each part, and the later ones with DeepSeek's experts."""

import numpy as np

from stoker.checkpoint.config import Config
from stoker.models.builder import GATE_IS_ROUTER, DecoderBuilder
from stoker.models.decoder import Decoder, Layer
from stoker.models.deepseek import describe_mlp, latent_decoder
from stoker.models.gemma3 import GemmaLayer
from stoker.models.ops import Linear, Norm
from stoker.models.rope import halves_order


def glm4(config: Config) -> Decoder:
    defaults = {"head_dim": 128, "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-07}
    build = DecoderBuilder(config.with_defaults(num_key_value_heads=2, **defaults))
    bias, width = config.flag("attention_bias", True), config.count("intermediate_size")
    order = halves_order(build.head_size, build.rope.rotary_size)

    def layer(number: int) -> Layer:
        def norm(place: str) -> Norm:
            return build.norm(f"model.layers.{number}.{place}_layernorm")

        def in_halves(stored: Linear) -> Linear:
            rows = np.arange(stored.weight.shape[0]).reshape(-1, build.head_size)
            return stored.rows("in halves", rows[:, order].ravel())

        q, k, v = (build.projection(number, part, bias) for part in "qkv")
        return GemmaLayer(
            norm("input"),
            build.attention(number, qkv=[in_halves(q), in_halves(k), v]),
            norm("post_attention"),
            build.fused_mlp(number, "mlp.gate_up_proj", "mlp.down_proj", width),
            after_mixer=norm("post_self_attn"),
            after_mlp=norm("post_mlp"),
        )

    return build.stack(layer)


def glm4_moe(config: Config) -> Decoder:
    config = config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5)
    build = DecoderBuilder(config, renames=(GATE_IS_ROUTER,))
    bias, head_norms = config.flag("attention_bias"), config.flag("use_qk_norm")
    return build.decoder(
        lambda layer: build.attention(layer, qkv_bias=bias, head_norms=head_norms),
        describe_mlp(build),
    )


def glm4_moe_lite(config: Config) -> Decoder:
    return latent_decoder(
        config.with_defaults(q_lora_rank=768, routed_scaling_factor=1.8, rms_norm_eps=1e-5)
    )
