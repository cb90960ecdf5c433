"""DeepSeek V3, whose architecture GLM-4.7-Flash shares, and the other GLM models."""

from dataclasses import replace
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType
from numpy.typing import NDArray

from stoker.checkpoint.gguf import layouts
from stoker.checkpoint.gguf.rope import partial_rope_parameters, rope_parameters
from stoker.checkpoint.gguf.translation import HEAD_NORM_NAMES, Translation, shared_expert_names
from stoker.checkpoint.views import Index, View

_LATENT_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}
_GLM4_NAMES = {
    "ffn_up": "mlp.gate_up_proj",
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}
_V3_SHAPE, _V3_GROUPS = (61, 256), (8, 4)  # layers and experts; all groups, and those chosen


def deepseek2(model: Translation) -> None:
    model.drop_mtp_head()
    model.decoder("deepseek_v3", "DeepseekV3")
    config, settings = model.config, model.settings
    suffix = "_mla" if model.has("attn_k_b") else ""  # earlier files have kv_b_proj whole
    rotary_size = model.size("rope.dimension_count")
    config |= {
        "head_dim": rotary_size,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": settings.natural("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": model.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_size,
        "qk_nope_head_dim": model.size(f"attention.key_length{suffix}") - rotary_size,
        "v_head_dim": model.size(f"attention.value_length{suffix}"),
        "attention_bias": model.has("attn_kv_a_mqa", ".bias"),
    }
    rope = config["rope_parameters"] = rope_parameters(model)
    if settings.get(key := "rope.scaling.yarn_log_multiplier"):
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * settings.number(key), 6)
    model.join("attn_kv_b", "attn_k_b", "attn_v_b", how=_keys_and_values)
    _experts(model)
    model.names |= _LATENT_NAMES


def _keys_and_values(parts: list[View]) -> View:
    """From `[heads, latent, key]` and `[heads, value, latent]` to each head's rows in turn."""
    keys, values = parts
    layouts.require(len(keys.shape) == len(values.shape) == 3)
    num_heads, latent, key_size = keys.shape
    layouts.require(values.shape[::2] == (num_heads, latent))

    def transposed(head: View) -> View:
        def read(index: Index) -> NDArray[Any]:
            return np.ascontiguousarray(head.read_all().T[index])

        return replace(head, shape=(key_size, latent), read=read)

    layouts.require(num_heads <= 1024)
    heads = ((transposed(keys.member(at)), values.member(at)) for at in range(num_heads))
    return layouts.joined_rows([part for head in heads for part in head])


def glm4(model: Translation) -> None:
    if model.settings.get("rope.dimension_sections") is not None:
        raise model.error("GLM-4V is not supported")
    model.decoder("glm4", "Glm4")
    model.attention()
    model.config["rope_parameters"] = partial_rope_parameters(model)
    model.names |= _GLM4_NAMES


def glm4_moe(model: Translation) -> None:
    model.drop_mtp_head()
    model.decoder("glm4_moe", "Glm4Moe")
    model.attention()
    model.config["rope_parameters"] = partial_rope_parameters(model)
    _experts(model)
    model.config["use_qk_norm"] = model.has("attn_q_norm")
    model.names |= HEAD_NORM_NAMES | {"post_attention_norm": "post_attention_layernorm"}


def _experts(model: Translation) -> None:
    config, settings = model.config, model.settings
    sigmoid = ExpertGatingFuncType.SIGMOID.value
    # A file may leave the function out. Only those with sigmoids have a bias.
    if settings.natural("expert_gating_func", sigmoid * model.has("exp_probs_b")) != sigmoid:
        raise model.error(
            "experts that are not chosen by sigmoids, as in DeepSeek V2, are not supported"
        )
    model.experts("n_routed_experts", "moe_intermediate_size")
    # Files of V3 and R1 were made before the converter recorded groups.
    is_v3 = (model.num_layers, config["n_routed_experts"]) == _V3_SHAPE
    num_groups, num_chosen = _V3_GROUPS if is_v3 else (1, 1)
    config |= {
        "first_k_dense_replace": model.layers_with("ffn_gate_inp").count(False),
        "n_shared_experts": settings.natural("expert_shared_count", 0),
        "n_group": settings.natural("expert_group_count", 0) or num_groups,
        "topk_group": settings.natural("expert_group_used_count", 0) or num_chosen,
        "norm_topk_prob": settings.flag("expert_weights_norm"),
        "routed_scaling_factor": settings.number("expert_weights_scale", 1),
    }
    model.names |= shared_expert_names("mlp.shared_experts")
    model.names["exp_probs_b.bias"] = "mlp.router.e_score_correction_bias"
