"""Idefics3, which includes SmolVLM, and Gemma 3. Both have SigLIP's tower."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.layouts import joined_rows, less_one
from stoker.checkpoint.gguf.towers.tower import BILINEAR, LANCZOS, Tower
from stoker.checkpoint.gguf.translation import Translation
from stoker.checkpoint.views import DTYPES, View

_ATTENTION_NAMES = {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
_TILES_A_SIDE = 4  # in all published Idefics3 and SmolVLM models
_GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


def idefics3(tower: Tower) -> None:
    text_width = tower.text_width("mm.model.fc.weight")
    vision = _siglip(tower, "model.vision_model")
    scale, tile_side = _scale_factor(tower, 2), vision["image_size"]
    projection = "model.connector.modality_projection.proj"
    tower.move("mm.model.fc", projection, text_width, tower.width * scale**2)
    tower.token_id("<fake_token_around_image>")
    tower.describe(
        "idefics3",
        "Idefics3",
        vision_config=vision | {"model_type": "idefics3_vision"},
        scale_factor=scale,
        image_token_id=tower.token_id("<image>"),
    )
    longest_edge = tower.settings.count("preproc_image_size", _TILES_A_SIDE * tile_side)
    tower.describe_processor(
        "Idefics3",
        LANCZOS,
        size={"longest_edge": longest_edge},
        max_image_size={"longest_edge": tile_side},
        do_image_splitting=True,
    )


def gemma3(tower: Tower) -> None:
    text_width = tower.text_width("mm.input_projection.weight", axis=1)
    vision = _siglip(tower, "vision_tower.vision_model")
    side = vision["image_size"]
    num_tokens = (side // tower.patch_size // _scale_factor(tower, 4)) ** 2
    projection = tower.take("mm.input_projection.weight", tower.width, text_width)
    norm = tower.take("mm.soft_emb_norm.weight", tower.width)
    tower.views |= {
        "multi_modal_projector.mm_input_projection_weight": projection,
        "multi_modal_projector.mm_soft_emb_norm.weight": less_one(norm),
    }
    _restore_token(tower.model, _GEMMA3_TOKENS["image_token"])
    tower.named_tokens = _GEMMA3_TOKENS
    tower.describe(
        "gemma3",
        "Gemma3",
        vision_config=vision | {"model_type": "siglip_vision_model", "vision_use_head": False},
        mm_tokens_per_image=num_tokens,
        **{f"{role}_index": tower.token_id(token) for role, token in _GEMMA3_TOKENS.items()},
    )
    tower.describe_processor(
        "Gemma3", BILINEAR, size={"height": side, "width": side}, image_seq_length=num_tokens
    )


def _restore_token(model: Translation, token: str) -> None:
    """Gemma 3's image token is its last, which many files leave out, with its embedding."""
    if token in model.vocabulary.tokens:
        return
    if model.vocabulary.append(token) < model.config["vocab_size"]:
        return
    for stem in "token_embd", "output":
        model.change(stem, _with_row_of_zeros, ".weight")
    model.config["vocab_size"] += 1


def _with_row_of_zeros(view: View) -> View:
    shape, dtype = (1, *view.shape[1:]), DTYPES[view.dtype]
    row = replace(view, shape=shape, read=lambda index: np.zeros(shape, dtype)[index], gather=None)
    return joined_rows([view, row])


def _scale_factor(tower: Tower, default: int) -> int:
    """The patches along one side of a token."""
    scale = tower.settings.count("projector.scale_factor", default)
    if tower.settings.count("image_size") // tower.patch_size % scale:
        raise tower.error(f"the scale factor {scale} does not divide a side's patches")
    return scale


def _siglip(tower: Tower, prefix: str) -> dict[str, Any]:
    """Moves the tower's tensors, and gives its config."""
    width, side = tower.width, tower.settings.count("image_size")
    # Earlier converters, which made many published files, gave each of the two the other's name.
    is_swapped = tower.shape("v.blk.0.ffn_up.weight")[1] != width
    up, down = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
    mlp_width = tower.shape(f"v.blk.0.{up}.weight")[0]
    embeddings = f"{prefix}.embeddings"
    tower.move("v.patch_embd", f"{embeddings}.patch_embedding", *tower.kernel_shape, bias=True)
    num_patches = (side // tower.patch_size) ** 2
    tower.move("v.position_embd", f"{embeddings}.position_embedding", num_patches, width)
    for layer in range(tower.num_layers):
        block, own = f"v.blk.{layer}", f"{prefix}.encoder.layers.{layer}"
        for number in 1, 2:
            tower.move(f"{block}.ln{number}", f"{own}.layer_norm{number}", width, bias=True)
        for stem, name in _ATTENTION_NAMES.items():
            tower.move(f"{block}.{stem}", f"{own}.{name}", width, width, bias=True)
        tower.move(f"{block}.{up}", f"{own}.mlp.fc1", mlp_width, width, bias=True)
        tower.move(f"{block}.{down}", f"{own}.mlp.fc2", width, mlp_width, bias=True)
    tower.move("v.post_ln", f"{prefix}.post_layernorm", width, bias=True)
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": tower.num_layers,
        "num_attention_heads": width // tower.head_size,
        "image_size": side,
        "patch_size": tower.patch_size,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": tower.eps,
    }
