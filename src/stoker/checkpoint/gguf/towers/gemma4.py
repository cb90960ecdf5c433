"""Gemma 4's tower, and the 12B's embedder of patches, which has no layers."""

import math
from typing import Any

from stoker.checkpoint.gguf.layouts import reshaped, stacked, with_channels_last
from stoker.checkpoint.gguf.towers.tower import BICUBIC, NUM_CHANNELS, Tower

_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_NORM_NAMES = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_CLIP_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_MAX_SOFT_TOKENS = 280  # as published
_TOWER, _EMBEDDER = "model.vision_tower", "model.vision_embedder"


def gemma4(tower: Tower) -> None:
    _projection(tower)
    width, embedder = tower.width, f"{_TOWER}.patch_embedder"
    num_positions = tower.shape("v.position_embd.weight", 3)[1]
    kernel = tower.take("v.patch_embd.weight", *tower.kernel_shape)
    table = tower.take("v.position_embd.weight", 2, num_positions, width)
    tower.views[f"{embedder}.input_proj.weight"] = with_channels_last(kernel, NUM_CHANNELS)
    tower.views[f"{embedder}.position_embedding_table"] = table
    standardizes = "v.std_bias" in tower.stored
    for name in ("std_bias", "std_scale") if standardizes else ():
        tower.views[f"{_TOWER}.{name}"] = tower.take(f"v.{name}", width)
    vision = _layers(tower) | {
        "pooling_kernel_size": tower.settings.count("projector.scale_factor", 3),
        "position_embedding_size": num_positions,
        "standardize": standardizes,
    }
    _describe(tower, "gemma4", "Gemma4", vision)


def gemma4_unified(tower: Tower) -> None:
    _projection(tower)
    width, (_, num_values) = tower.width, tower.shape("v.patch_embd.weight")
    pooling = max(math.isqrt(num_values // NUM_CHANNELS) // tower.patch_size, 1)
    num_values = NUM_CHANNELS * (pooling * tower.patch_size) ** 2
    num_positions = tower.shape("v.position_embd.weight", 3)[1]
    dense = tower.take("v.patch_embd.weight", width, num_values)
    table = tower.take("v.position_embd.weight", 2, num_positions, width)
    tower.views |= {
        f"{_EMBEDDER}.patch_dense.weight": with_channels_last(dense, NUM_CHANNELS),
        f"{_EMBEDDER}.patch_dense.bias": tower.take("v.patch_embd.bias", width),
        f"{_EMBEDDER}.pos_embedding": stacked([table.member(0), table.member(1)], axis=1),
    }
    for suffix in "weight", "bias":
        row = reshaped(tower.take(f"v.patch_norm.1.{suffix}", num_values), 1, num_values)
        norm = with_channels_last(row, NUM_CHANNELS).member(0)
        tower.views[f"{_EMBEDDER}.patch_ln1.{suffix}"] = norm
    tower.move("v.patch_norm.2", f"{_EMBEDDER}.patch_ln2", width, bias=True)
    tower.move("v.patch_norm.3", f"{_EMBEDDER}.pos_norm", width, bias=True)
    vision = {
        "pooling_kernel_size": pooling,
        "mm_embed_dim": width,
        "mm_posemb_size": num_positions,
        "output_proj_dims": width,
    }
    _describe(tower, "gemma4_unified", "Gemma4Unified", vision)


def _projection(tower: Tower) -> None:
    shape = tower.text_width("mm.input_projection.weight"), tower.width
    tower.move("mm.input_projection", "model.embed_vision.embedding_projection", *shape)


def _layers(tower: Tower) -> dict[str, Any]:
    """Moves the layers' tensors, and gives their part of the config."""
    width, mlp_width = tower.width, tower.shape("v.blk.0.ffn_up.weight")[0]
    (head_size,) = tower.shape("v.blk.0.attn_q_norm.weight", 1)
    num_kv_heads = tower.shape("v.blk.0.attn_k.weight")[0] // head_size
    matrices = {
        "attn_q": ("self_attn.q_proj", tower.num_heads * head_size, width),
        "attn_k": ("self_attn.k_proj", num_kv_heads * head_size, width),
        "attn_v": ("self_attn.v_proj", num_kv_heads * head_size, width),
        "attn_out": ("self_attn.o_proj", width, tower.num_heads * head_size),
        "ffn_gate": ("mlp.gate_proj", mlp_width, width),
        "ffn_up": ("mlp.up_proj", mlp_width, width),
        "ffn_down": ("mlp.down_proj", width, mlp_width),
    }
    is_clipped = "v.blk.0.attn_q.input_min" in tower.stored
    for layer in range(tower.num_layers):
        block, own = f"v.blk.{layer}", f"{_TOWER}.encoder.layers.{layer}"
        for stem, name in _NORM_NAMES.items():
            tower.move(f"{block}.{stem}", f"{own}.{name}", width)
        for part in "qk":
            tower.move(f"{block}.attn_{part}_norm", f"{own}.self_attn.{part}_norm", head_size)
        for stem, (name, num_rows, num_columns) in matrices.items():
            tower.move(f"{block}.{stem}", f"{own}.{name}.linear", num_rows, num_columns)
            for limit in _CLIP_LIMITS if is_clipped else ():
                scalar = reshaped(tower.take(f"{block}.{stem}.{limit}", 1))
                tower.views[f"{own}.{name}.{limit}"] = scalar
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": tower.num_layers,
        "num_attention_heads": tower.num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_size,
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_parameters": {"rope_type": "axial", "rope_theta": 100.0},
        "use_clipped_linears": is_clipped,
    }


def _describe(tower: Tower, model_type: str, class_name: str, vision: dict[str, Any]) -> None:
    text = tower.model.config
    # Neither file records it. Of the published models, only those with per-layer inputs are causal.
    text["use_bidirectional_attention"] = None if text["hidden_size_per_layer_input"] else "vision"
    text["model_type"] = f"{model_type}_text"
    shared = {"patch_size": tower.patch_size, "rms_norm_eps": tower.eps}
    tower.named_tokens = _TOKENS
    tower.describe(
        model_type,
        class_name,
        vision_config=vision | shared | {"model_type": f"{model_type}_vision"},
        **{f"{role}_id": tower.token_id(token) for role, token in _TOKENS.items()},
    )
    tower.describe_processor(
        class_name,
        BICUBIC,
        patch_size=tower.patch_size,
        pooling_kernel_size=vision["pooling_kernel_size"],
        max_soft_tokens=_MAX_SOFT_TOKENS,
    )
