"""The tower of Qwen3-VL and Qwen3.5."""

from typing import Any

from stoker.checkpoint.gguf.layouts import stacked
from stoker.checkpoint.gguf.towers.tower import BICUBIC, Tower

# The model type and the start of the class's name, by the language model's architecture.
FAMILIES = {
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_MIN_PIXELS, _MAX_PIXELS = 256**2, 4096**2  # as published
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")  # the converter parts the kernel by time
_PREFIX = "model.visual"


def qwen3_vl(tower: Tower) -> None:
    model, settings = tower.model, tower.settings
    model_type, class_name = FAMILIES[model.architecture]
    text_width, merge = tower.text_width("mm.2.weight"), settings.count("spatial_merge_size", 2)
    vision = _blocks(tower) | {
        "model_type": f"{model_type}_vision",
        "spatial_merge_size": merge,
        "out_hidden_size": text_width,
    }
    deepstack_layers = _mergers(tower, tower.width * merge**2, text_width)
    if model_type.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = deepstack_layers
    model.config["model_type"] = f"{model_type}_text"
    model.config["rope_parameters"] |= {
        "mrope_section": model.settings.array("rope.dimension_sections", int, 4)[:3],
        "mrope_interleaved": True,
    }
    token_ids = {key: tower.token_id(token) for key, token in _TOKENS.items()}
    tower.describe(model_type, class_name, vision_config=vision, **token_ids)
    tower.describe_processor(
        "Qwen2VL",
        BICUBIC,
        size={
            "shortest_edge": settings.count("image_min_pixels", _MIN_PIXELS),
            "longest_edge": settings.count("image_max_pixels", _MAX_PIXELS),
        },
        patch_size=tower.patch_size,
        temporal_patch_size=len(_FRAMES),
        merge_size=merge,
    )


def _blocks(tower: Tower) -> dict[str, Any]:
    """Moves the tensors that come before the mergers, and gives their part of the config."""
    width, mlp_width = tower.width, tower.shape("v.blk.0.ffn_up.weight")[0]
    num_positions = tower.shape("v.position_embd.weight")[0]
    frames = [tower.take(name, *tower.kernel_shape) for name in _FRAMES]
    tower.views[f"{_PREFIX}.patch_embed.proj.weight"] = stacked(frames, axis=2)
    tower.views[f"{_PREFIX}.patch_embed.proj.bias"] = tower.take("v.patch_embd.bias", width)
    tower.move("v.position_embd", f"{_PREFIX}.pos_embed", num_positions, width)
    for layer in range(tower.num_layers):
        block, own = f"v.blk.{layer}", f"{_PREFIX}.blocks.{layer}"
        for number in 1, 2:
            tower.move(f"{block}.ln{number}", f"{own}.norm{number}", width, bias=True)
        tower.move(f"{block}.attn_qkv", f"{own}.attn.qkv", 3 * width, width, bias=True)
        tower.move(f"{block}.attn_out", f"{own}.attn.proj", width, width, bias=True)
        tower.move(f"{block}.ffn_up", f"{own}.mlp.linear_fc1", mlp_width, width, bias=True)
        tower.move(f"{block}.ffn_down", f"{own}.mlp.linear_fc2", width, mlp_width, bias=True)
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "depth": tower.num_layers,
        "num_heads": width // tower.head_size,
        "patch_size": tower.patch_size,
        "temporal_patch_size": len(_FRAMES),
        "num_position_embeddings": num_positions,
        "hidden_act": "gelu_pytorch_tanh",
    }


def _mergers(tower: Tower, merged_width: int, text_width: int) -> list[int]:
    """Moves the mergers' tensors, and gives the layers that DeepStack's mergers follow."""

    def move_mlp(first: str, second: str, own: str) -> None:
        tower.move(first, f"{own}.linear_fc1", merged_width, merged_width, bias=True)
        tower.move(second, f"{own}.linear_fc2", text_width, merged_width, bias=True)

    tower.move("v.post_ln", f"{_PREFIX}.merger.norm", tower.width, bias=True)
    move_mlp("mm.0", "mm.2", f"{_PREFIX}.merger")
    layers = [
        at for at in range(tower.num_layers) if f"v.deepstack.{at}.fc1.weight" in tower.stored
    ]
    if len(layers) != (wanted := tower.model.settings.natural("n_deepstack_layers", 0)):
        raise tower.mismatch(f"it has {len(layers)} DeepStack layers, and the model takes {wanted}")
    for number, layer in enumerate(layers):
        stem, own = f"v.deepstack.{layer}", f"{_PREFIX}.deepstack_merger_list.{number}"
        tower.move(f"{stem}.norm", f"{own}.norm", merged_width, bias=True)
        move_mlp(f"{stem}.fc1", f"{stem}.fc2", own)
    return layers
