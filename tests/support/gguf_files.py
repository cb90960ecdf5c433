"""GGUF files of a tiny Llama, made with the `gguf` package's writer, without llama.cpp."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from safetensors.numpy import load_file

from support.tiny import CHAT_TEMPLATE


def llama_contents(folder):
    """The metadata and the tensors of a tiny checkpoint, as llama.cpp's converter lays them out."""
    config = json.loads((folder / "config.json").read_text())
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    padding = [f"[PAD{at}]" for at in range(len(tokens), config["vocab_size"])]
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3) + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, (".weight",))] = values
    return metadata, tensors


def write_gguf(path, metadata, tensors, kind="F32", **options):
    """Gives the first file. Matrices get the type `kind`, but for those given as (bytes, type)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if isinstance(values, np.ndarray):
            own = Type[kind if values.ndim > 1 else "F32"]
            values = gguf.quantize(values, own), own
        writer.add_tensor(name, values[0], raw_dtype=values[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def save_llama_gguf(path, folder, kind="F32", **options):
    return write_gguf(path, *llama_contents(folder), kind, **options)


def with_tokens(metadata, *tokens):
    """Metadata that has ordinary tokens in place of the first rows of padding."""
    keys = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
    texts, types = (list(metadata[key]) for key in keys)
    first = types.index(5)
    texts[first : first + len(tokens)], types[first : first + len(tokens)] = (
        tokens,
        [1] * len(tokens),
    )
    return dict(zip(keys, (texts, types), strict=True))


def idefics3_contents(text_width, seed=0):
    """The metadata and the tensors of an mmproj file with one layer."""
    metadata = {
        "general.architecture": "clip",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.vision.image_size": 8,
        "clip.vision.patch_size": 2,
        "clip.vision.embedding_length": 32,
        "clip.vision.block_count": 1,
        "clip.vision.attention.head_count": 2,
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
    }
    biased = {
        "v.patch_embd": (32, 3, 2, 2),
        "v.blk.0.ffn_up": (64, 32),
        "v.blk.0.ffn_down": (32, 64),
        **{f"v.blk.0.attn_{part}": (32, 32) for part in ("q", "k", "v", "out")},
        **dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (32,)),
    }
    shapes = {"v.position_embd.weight": (16, 32), "mm.model.fc.weight": (text_width, 128)}
    for stem, shape in biased.items():
        shapes |= {f"{stem}.weight": shape, f"{stem}.bias": shape[:1]}
    rng = np.random.default_rng(seed)
    return metadata, {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
