"""Mistral 3, which has Pixtral's tower."""

from typing import Any

from stoker.checkpoint.gguf.layouts import with_rope_halves
from stoker.checkpoint.gguf.towers.tower import BICUBIC, Tower

_PROJECTOR = "multi_modal_projector"


def mistral3(tower: Tower) -> None:
    text_width, width = tower.text_width("mm.2.weight"), tower.width
    if "mm.patch_merger.weight" not in tower.stored:
        raise tower.error("a pixtral projector without a patch merger is not supported")
    vision = _pixtral(tower)
    merge, has_bias = tower.settings.count("spatial_merge_size", 2), "mm.1.bias" in tower.stored
    merger = f"{_PROJECTOR}.patch_merger.merging_layer"
    tower.move("mm.input_norm", f"{_PROJECTOR}.norm", width)
    tower.move("mm.patch_merger", merger, width, width * merge**2)
    tower.move("mm.1", f"{_PROJECTOR}.linear_1", text_width, width, bias=has_bias)
    tower.move("mm.2", f"{_PROJECTOR}.linear_2", text_width, text_width, bias=has_bias)
    tower.stored.pop("v.token_embd.img_break", None)  # a copy of a row of the model's embeddings
    for token in "[IMG_BREAK]", "[IMG_END]":
        tower.token_id(token)
    if tower.model.config["model_type"] == "llama":
        tower.model.config |= {"model_type": "mistral", "sliding_window": None}
    tower.describe(
        "mistral3",
        "Mistral3",
        vision_config=vision,
        spatial_merge_size=merge,
        multimodal_projector_bias=has_bias,
        projector_hidden_act="gelu",
        vision_feature_layer=-1,
        image_token_index=tower.token_id("[IMG]"),
    )
    longest_edge = tower.settings.count("preproc_image_size", vision["image_size"])
    tower.describe_processor(
        "Pixtral", BICUBIC, size={"longest_edge": longest_edge}, patch_size=tower.patch_size
    )


def _pixtral(tower: Tower) -> dict[str, Any]:
    """Moves the tower's tensors, and gives its config."""
    width, mlp_width = tower.width, tower.shape("v.blk.0.ffn_gate.weight")[0]
    if tower.head_size % 4:
        raise tower.error(f"rope on two axes cannot turn a head of {tower.head_size} values")
    tower.move("v.patch_embd", "vision_tower.patch_conv", *tower.kernel_shape)
    tower.move("v.pre_ln", "vision_tower.ln_pre", width)
    for layer in range(tower.num_layers):
        block, own = f"v.blk.{layer}", f"vision_tower.transformer.layers.{layer}"
        tower.move(f"{block}.ln1", f"{own}.attention_norm", width)
        tower.move(f"{block}.ln2", f"{own}.ffn_norm", width)
        for part in "qk":
            permuted = tower.take(f"{block}.attn_{part}.weight", width, width)
            name = f"{own}.attention.{part}_proj.weight"
            tower.views[name] = with_rope_halves(permuted, tower.head_size)
        tower.move(f"{block}.attn_v", f"{own}.attention.v_proj", width, width)
        tower.move(f"{block}.attn_out", f"{own}.attention.o_proj", width, width)
        for part in "gate", "up":
            tower.move(f"{block}.ffn_{part}", f"{own}.feed_forward.{part}_proj", mlp_width, width)
        tower.move(f"{block}.ffn_down", f"{own}.feed_forward.down_proj", width, mlp_width)
    return {
        "model_type": "pixtral",
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": tower.num_layers,
        "num_attention_heads": tower.num_heads,
        "head_dim": tower.head_size,
        "image_size": tower.settings.count("image_size"),
        "patch_size": tower.patch_size,
        "hidden_act": "gelu" if tower.metadata.flag("clip.use_gelu") else "silu",
        "rope_parameters": {"rope_type": "axial", "rope_theta": 10_000.0},
    }
