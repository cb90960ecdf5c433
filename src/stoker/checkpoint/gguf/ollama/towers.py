"""The vision tower that Ollama's converter puts in a model's own file, as an mmproj file has it."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stoker.checkpoint.gguf.header import Header, Metadata
from stoker.checkpoint.gguf.layouts import MisfitError, joined_rows, reshaped, with_rope_pairs
from stoker.checkpoint.gguf.ollama.models import as_array
from stoker.checkpoint.views import View, Views
from stoker.protocol.errors import StokerError

PREFIXES = ("v.", "mm.")

# What the file leaves out is as the published models have it.
_HALVES = [0.5] * 3
_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_GEMMA3_IMAGE_TOKENS = 256

_GEMMA3_NAMES = {
    r"(patch|position)_embedding": r"\1_embd",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"^mm\.mm_": "mm.",
}
_PIXTRAL_NAMES = {
    "patch_conv": "patch_embd",
    "encoder_norm": "pre_ln",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn_output": "attn_out",
    r"^mm\.norm": "mm.input_norm",
    r"\.merging_layer": "",
    r"^mm\.linear_": "mm.",
}
_QWEN_NAMES = {
    "patch_embed": "patch_embd",
    "pos_embed": "position_embd",
    r"\.norm([12])": r".ln\1",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"^v\.merger\.norm": "v.post_ln",
    r"^v\.merger\.linear_fc1": "mm.0",
    r"^v\.merger\.linear_fc2": "mm.2",
    "linear_fc": "fc",
}

_Settings = dict[str, Any]  # those under clip.vision
_Change = Callable[[Metadata, Views], tuple[_Settings, Views]]


def has_tower(header: Header) -> bool:
    return any(name.startswith("v.") for name in header.entries)


def as_mmproj(metadata: Metadata, stored: Views, origin: str) -> tuple[Metadata, Views]:
    architecture = metadata.text("general.architecture")
    if architecture not in _TOWERS:
        raise StokerError(f"{origin}: the vision tower of a {architecture} model is not supported")
    kind, change = _TOWERS[architecture]
    model = metadata.under(architecture)
    try:
        own, stored = change(model, stored)
    except (MisfitError, KeyError):
        raise StokerError(f"{origin}: the vision tower's tensors do not fit its metadata") from None
    settings: _Settings = {"image_mean": as_array(_HALVES), "image_std": as_array(_HALVES)}
    settings |= {**model.under("vision").values, **own, "projector_type": kind}
    values = {f"clip.vision.{key}": value for key, value in settings.items()}
    values |= {"general.architecture": "clip", "clip.has_vision_encoder": True}
    return Metadata(values, origin), stored


def _renamed(stored: Views, names: dict[str, str]) -> Views:
    for pattern, replacement in names.items():
        stored = {re.sub(pattern, replacement, name): view for name, view in stored.items()}
    return stored


def _gemma3(model: Metadata, stored: Views) -> tuple[_Settings, Views]:
    side = model.count("vision.image_size") // model.count("vision.patch_size")
    scale = side // math.isqrt(model.count("mm.tokens_per_image", _GEMMA3_IMAGE_TOKENS))
    return {"projector.scale_factor": scale}, _renamed(stored, _GEMMA3_NAMES)


def _gemma4(model: Metadata, stored: Views) -> tuple[_Settings, Views]:
    stored = dict(stored)
    stored.pop("v.clamp_data", None)  # a copy of the limits that are stored with each matrix
    return {"image_mean": as_array([0.0] * 3), "image_std": as_array([1.0] * 3)}, stored


def _pixtral(model: Metadata, stored: Views) -> tuple[_Settings, Views]:
    size = model.count("vision.embedding_length") // model.count("vision.attention.head_count")
    stored = {
        name: with_rope_pairs(view, size) if re.search(r"\.attn_[qk]\.", name) else view
        for name, view in _renamed(stored, _PIXTRAL_NAMES).items()
    }
    settings = {"image_mean": as_array(_CLIP_MEAN), "image_std": as_array(_CLIP_STD)}
    return settings | {"spatial_merge_size": model.count("spatial_merge_size", 2)}, stored


def _qwen(model: Metadata, stored: Views) -> tuple[_Settings, Views]:
    vision, stored = model.under("vision"), _renamed(stored, _QWEN_NAMES)
    if vision.get(key := "deepstack_visual_indexes"):
        for number, layer in enumerate(vision.array(key, int)):
            stored = _renamed(stored, {rf"deepstack_merger\.{number}\.": f"deepstack.{layer}."})
    for name in [name for name in stored if ".attn_q." in name]:
        parts = [stored.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        stored[name.replace("attn_q", "attn_qkv")] = joined_rows(parts)
    # Its first axis is the width and the channels together.
    width, patch = vision.count("embedding_length"), vision.count("patch_size")
    kernel = reshaped(stored["v.patch_embd.weight"], width, 3, 2, patch, patch)
    stored |= {"v.patch_embd.weight": _frame(kernel, 0), "v.patch_embd.weight.1": _frame(kernel, 1)}
    return {
        "image_min_pixels": vision.get("shortest_edge") or None,
        "image_max_pixels": vision.get("longest_edge") or None,
    }, stored


def _frame(kernel: View, time: int) -> View:
    shape = (*kernel.shape[:2], *kernel.shape[3:])
    return replace(kernel, shape=shape, read=lambda index: kernel.read_all()[:, :, time][index])


_TOWERS: dict[str, tuple[str, _Change]] = {
    "gemma3": ("gemma3", _gemma3),
    "gemma4": ("gemma4v", _gemma4),
    "mistral3": ("pixtral", _pixtral),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), ("qwen3vl_merger", _qwen)),
}
