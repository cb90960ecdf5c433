"""Qwen4 with experts: Qwen3.5's mixers, with hyper-connections, an indexer and n-gram tables."""

import numpy as np

from stoker.checkpoint.gguf import layouts
from stoker.checkpoint.gguf.architectures.qwen3_5 import group_value_heads, hybrid
from stoker.checkpoint.gguf.translation import FULL, Translation
from stoker.checkpoint.views import View

_CONNECTIONS = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "model.hyper_connection_mixer",
}
_CONNECTION_PARTS = {
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_NAMES = {
    f"{stem}_{part}": f"{name}.{own}"
    for stem, name in _CONNECTIONS.items()
    for part, own in _CONNECTION_PARTS.items()
} | {
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_conv1d": "ple.conv1d",
}
_SHIFTED_NORM_NAMES = (
    {f"{stem}_norm": f"{name}.hc_norm" for stem, name in _CONNECTIONS.items()}
    | {f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"}
    | {f"ple_norm_{part}": f"ple.norm_{part}" for part in ("key", "query", "conv")}
)
# These are 64-bit integers, which the converter moves from tensors into the metadata.
_HASH_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def qwen4(model: Translation) -> None:
    model.drop_mtp_head()
    model.decoder("qwen4_exp_text", "Qwen4Exp")
    hybrid(model)
    group_value_heads(model)
    config = model.config
    if not any(model.per_layer("attention.compress_ratios")):
        raise model.error(
            "attention.compress_ratios is 0 in every layer; llama.cpp's converter writes that "
            "under a transformers that says indexed_attention in place of full_attention"
        )
    config |= {
        "layer_types": ["indexed_attention" if k == FULL else k for k in config["layer_types"]],
        "output_gate_type": "sigmoid",  # which the file does not record, and llama.cpp assumes
        "hc_count": model.size("hyper_connection.count"),
        "hc_lowrank": model.size("hyper_connection.low_rank"),
        "indexer_n_heads": model.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": model.size("attention.indexer.key_length"),
        "indexer_budget": model.size("attention.indexer.top_k"),
        "indexer_compress_ratio": model.uniform("attention.compress_ratios"),
        "ple_layer_ids": [],
    }
    for stem in "hc_attn", "hc_ffn":
        sizes = {f"{stem}_down": config["hc_lowrank"], f"{stem}_inject": config["hc_count"]}
        model.split(f"{stem}_down_inject", sizes)
    model.join("indexer.qk_proj", "indexer.q_proj", "indexer.k_proj")
    for stem in _SHIFTED_NORM_NAMES:
        model.change(stem, layouts.less_one)
    model.names |= _NAMES | _SHIFTED_NORM_NAMES
    if model.settings.get("ple.layers") is not None:
        _ngram_table(model)


def _ngram_table(model: Translation) -> None:
    settings = model.settings.under("ple")
    (layer,) = settings.array("layers", int, 1)
    order, num_heads = settings.count("ngram_size"), settings.count("heads_per_ngram")
    model.config |= {
        "ple_layer_ids": [layer + 1],
        "ngram_size": order,
        "heads_per_ngram": num_heads,
        "ple_embed_dim": model.shape("per_layer_token_embd")[1] * (order - 1) * num_heads,
        "ple_conv_kernel_size": settings.count("conv_kernel"),
        "eos_token_id": settings.natural("eos_token_id"),  # where an n-gram starts anew
    }
    model.change("ple_conv1d", layouts.as_depthwise_kernel)
    table = f"model.layers.{layer}.ple.ple_embedding"
    model.names["per_layer_token_embd"] = f"{table}.ngram_embedding"
    for key, name in _HASH_CONSTANTS.items():
        model.stored[key] = _integers(settings.array(key, int))
        model.names[key] = f"{table}.{name}"


def _integers(values: list[int]) -> View:
    wrapped = np.array([value % 2**64 for value in values], np.uint64).view(np.int64)
    return View("I64", wrapped.shape, lambda index: wrapped[index].copy())
