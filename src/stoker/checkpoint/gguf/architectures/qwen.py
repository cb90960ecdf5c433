"""Qwen2, Qwen3 and Qwen3.5."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.gguf import layouts
from stoker.checkpoint.gguf.rope import rope_parameters
from stoker.checkpoint.gguf.translation import FULL, HEAD_NORM_NAMES, Translation
from stoker.checkpoint.views import View

_SHARED_EXPERT_NAMES = {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"} | {
    f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")
}
_DELTA_NET_NAMES = {
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_SHIFTED_NORM_NAMES = HEAD_NORM_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "nextn.enorm": "/mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "/mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "/mtp.norm",
}


def qwen2(model: Translation) -> None:
    model.decoder("qwen2", "Qwen2")
    _attention(model)


def qwen3(model: Translation) -> None:
    model.decoder("qwen3", "Qwen3")
    _attention(model)
    model.names |= HEAD_NORM_NAMES


def qwen3_moe(model: Translation) -> None:
    model.decoder("qwen3_moe", "Qwen3Moe")
    _attention(model)
    _experts(model)
    model.names |= HEAD_NORM_NAMES


def _attention(model: Translation, query_parts: int = 1) -> None:
    model.attention(query_parts)
    model.config["rope_parameters"] = rope_parameters(model)


def _experts(model: Translation) -> None:
    model.experts("num_experts", "moe_intermediate_size")
    is_sparse = model.layers_with("ffn_gate_inp")
    model.config |= {
        "norm_topk_prob": model.settings.flag("expert_weights_norm", True),
        "mlp_only_layers": [layer for layer, each in enumerate(is_sparse) if not each],
    }


def qwen3_5(model: Translation) -> None:
    if model.has("ffn_gate_inp"):
        model.decoder("qwen3_5_moe_text", "Qwen3_5Moe")
    else:
        model.decoder("qwen3_5_text", "Qwen3_5")
    _hybrid(model)
    _group_value_heads(model)
    model.change("ssm_conv1d", layouts.as_depthwise_kernel)


def _hybrid(model: Translation) -> None:
    """Gated DeltaNet in most layers, and gated attention in the others."""
    is_linear = model.layers_with("ssm_out")
    num_key_heads, key_size = model.size("ssm.group_count"), model.size("ssm.state_size")
    num_heads, width = model.size("ssm.time_step_rank"), model.size("ssm.inner_size")
    if width % num_heads or num_heads % num_key_heads:
        raise model.error("ssm.group_count, ssm.time_step_rank and ssm.inner_size do not divide")
    model.config |= {
        "layer_types": ["linear_attention" if each else FULL for each in is_linear],
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": width // num_heads,
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "mtp_num_hidden_layers": model.num_blocks - model.num_layers or None,
    }
    # Later converters merge the projections that have the same input.
    channels = 2 * num_key_heads * key_size + width
    model.split("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": width})
    model.split("ssm_beta_alpha", {"ssm_beta": num_heads, "ssm_alpha": num_heads})
    # A DeltaNet's projection has the name of attention's fused one.
    for layer in np.flatnonzero(is_linear):
        if view := model.stored.pop(f"blk.{layer}.attn_qkv.weight", None):
            model.stored[f"blk.{layer}.ssm_qkv.weight"] = view
    _attention(model, query_parts=2)
    if model.has("ffn_gate_inp"):
        _experts(model)
        model.config["shared_expert_intermediate_size"] = model.shape("ffn_down_shexp")[1]
        model.change("ffn_gate_inp_shexp", layouts.as_matrix)
        model.names |= _SHARED_EXPERT_NAMES
    model.change("ssm_a", layouts.log_of_negative)
    for stem in *_SHIFTED_NORM_NAMES, "attn_norm", "output_norm":
        model.change(stem, layouts.less_one)
    model.names |= _DELTA_NET_NAMES | _SHIFTED_NORM_NAMES | {"nextn.eh_proj": "/mtp.fc"}


def _group_value_heads(model: Translation) -> None:
    """The file has the first value head of each key head, then the second of each, and so on."""
    config = model.config
    num_key_heads, num_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    value_size = config["linear_value_head_dim"]
    num_before = 2 * num_key_heads * config["linear_key_head_dim"]  # the queries and the keys

    def order(length: int, size: int, first: int = 0) -> layouts.Order:
        layouts.require(length == first + num_heads * size)

        def stored(numbers: NDArray[Any]) -> NDArray[Any]:
            head, within = np.divmod(numbers - first, size)
            key_head, rank = np.divmod(head, num_heads // num_key_heads)
            moved = first + (rank * num_key_heads + key_head) * size + within
            return np.where(numbers < first, numbers, moved)

        return stored

    def group_rows(stems: tuple[str, ...], size: int, first: int = 0) -> None:
        def grouped(view: View) -> View:
            return layouts.reordered_rows(view, order(view.shape[0], size, first))

        for stem in stems:
            model.change(stem, grouped)

    group_rows(("ssm_qkv", "ssm_conv1d"), value_size, num_before)
    group_rows(("attn_gate",), value_size)
    group_rows(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), 1)
    model.change(
        "ssm_out", lambda view: layouts.reordered_columns(view, order(view.shape[-1], value_size))
    )
