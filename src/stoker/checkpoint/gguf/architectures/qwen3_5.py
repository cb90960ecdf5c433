"""Qwen3.5 and Qwen3-Next."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.gguf import layouts
from stoker.checkpoint.gguf.architectures.qwen import experts
from stoker.checkpoint.gguf.rope import partial_rope_parameters
from stoker.checkpoint.gguf.translation import (
    FULL,
    HEAD_NORM_NAMES,
    Translation,
    shared_expert_names,
)
from stoker.checkpoint.views import View

_SHARED_EXPERT_NAMES = shared_expert_names("mlp.shared_expert") | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate"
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


def qwen3_5(model: Translation) -> None:
    if model.has("ffn_gate_inp"):
        model.decoder("qwen3_5_moe_text", "Qwen3_5Moe")
    else:
        model.decoder("qwen3_5_text", "Qwen3_5")
    hybrid(model)
    group_value_heads(model)


def qwen3_next(model: Translation) -> None:
    """Its q, k, v and z are stored together by key head, which the converter undoes."""
    model.decoder("qwen3_next", "Qwen3Next")
    hybrid(model)
    num_key_heads, key_size = (
        model.config[f"linear_{key}"] for key in ("num_key_heads", "key_head_dim")
    )
    group_size = model.size("ssm.inner_size") // num_key_heads
    sizes = np.array([key_size, key_size, group_size, group_size])
    starts = np.cumsum(sizes) - sizes

    def stored(rows: NDArray[Any]) -> NDArray[Any]:
        head, within = np.divmod(rows, sizes.sum())
        part = np.searchsorted(starts, within, "right") - 1
        moved: NDArray[Any] = (num_key_heads - 1) * starts[part] + head * sizes[part] + within
        return moved

    def by_key_head(parts: list[View]) -> View:
        joined = layouts.joined_rows(parts)
        layouts.require(joined.shape[0] == num_key_heads * sizes.sum())
        return layouts.reordered_rows(joined, stored)

    model.join("ssm_in", "ssm_qkv", "attn_gate", how=by_key_head)  # as earlier files have it
    model.names |= {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}


def hybrid(model: Translation) -> None:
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
    }
    if (num_mtp_layers := model.num_blocks - model.num_layers) and model.has("nextn.eh_proj"):
        model.config["mtp_num_hidden_layers"] = num_mtp_layers
    # Later converters merge the projections that have the same input.
    channels = 2 * num_key_heads * key_size + width
    model.split("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": width})
    model.split("ssm_beta_alpha", {"ssm_beta": num_heads, "ssm_alpha": num_heads})
    # A DeltaNet's projection has the name of attention's fused one.
    for layer in np.flatnonzero(is_linear):
        if view := model.stored.pop(f"blk.{layer}.attn_qkv.weight", None):
            model.stored[f"blk.{layer}.ssm_qkv.weight"] = view
    model.attention(query_parts=2)
    model.config["rope_parameters"] = partial_rope_parameters(model)
    if model.has("ffn_gate_inp"):
        experts(model)
        model.config["shared_expert_intermediate_size"] = model.shape("ffn_down_shexp")[1]
        model.change("ffn_gate_inp_shexp", layouts.as_matrix)
        model.names |= _SHARED_EXPERT_NAMES
    model.change("ssm_conv1d", layouts.as_depthwise_kernel)
    model.change("ssm_a", layouts.log_of_negative)
    for stem in *_SHIFTED_NORM_NAMES, "attn_norm", "output_norm":
        model.change(stem, layouts.less_one)
    model.names |= _DELTA_NET_NAMES | _SHIFTED_NORM_NAMES | {"nextn.eh_proj": "/mtp.fc"}


def group_value_heads(model: Translation) -> None:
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
