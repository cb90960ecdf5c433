"""DeepSeek V3 and R1: latent attention, and experts that are chosen by their sigmoids."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.models.builder import GATE_IS_ROUTER, DecoderBuilder
from stoker.models.decoder import Decoder, Mlp, WithSharedExpert
from stoker.models.latent_attention import describe_latent_attention
from stoker.protocol.errors import StokerError

_DEFAULTS = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


def deepseek_v3(config: Config) -> Decoder:
    return latent_decoder(config.with_defaults(**_DEFAULTS))


def latent_decoder(config: Config) -> Decoder:
    config = config.with_values(
        head_dim=config.count("qk_rope_head_dim"), num_key_value_heads=1, partial_rotary_factor=1
    )
    build = DecoderBuilder(config, renames=(GATE_IS_ROUTER,))
    return build.decoder(describe_latent_attention(build), describe_mlp(build))


def describe_mlp(build: DecoderBuilder) -> Callable[[int], Mlp]:
    """Dense in the first layers; after them, routed experts and a shared one."""
    config = build.config
    for key, known in (
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("moe_layer_freq", 1),
    ):
        if config.get(key, known) != known:
            raise StokerError(f"config.json: only {known} is supported for {key}")
    if config.get("mlp_layer_types") is None:
        count = config.get("first_k_dense_replace", 1) and config.count("first_k_dense_replace", 1)
        kinds = ["dense"] * min(count, build.num_layers) + ["sparse"] * build.num_layers
    else:
        kinds = config.items("mlp_layer_types", build.num_layers, (str,))

    def mlp(layer: int) -> Mlp:
        if kinds[layer] != "sparse":
            return build.mlp(layer)
        experts = build.sigmoid_experts(layer, "mlp.router.e_score_correction_bias", 1e-20)
        if config.get("n_shared_experts") == 0:
            return experts
        width = config.count("n_shared_experts", 1) * config.count("moe_intermediate_size")
        return WithSharedExpert(experts, build.named_mlp(layer, "mlp.shared_experts", width))

    return mlp
