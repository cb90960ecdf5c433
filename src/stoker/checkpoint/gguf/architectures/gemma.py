"""Gemma 3 and 4."""

from typing import Any

from stoker.checkpoint.gguf.layouts import less_one
from stoker.checkpoint.gguf.rope import rope_parameters, take_factors
from stoker.checkpoint.gguf.translation import FULL, HEAD_NORM_NAMES, SLIDING, Translation

_NORM_NAMES = HEAD_NORM_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = {
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_LAYERS_OF_27B = 62


def gemma3(model: Translation) -> None:
    model.decoder("gemma3_text", "Gemma3")
    model.attention()
    config = model.config
    _shared(model, rope_parameters(model, theta=1e6))
    # The file does not record this. Of the published models, only the 27B has another value.
    is_27b = model.num_layers == _LAYERS_OF_27B
    scalar = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = scalar if is_27b else config["head_dim"]
    for stem in *_NORM_NAMES, "attn_norm", "output_norm":
        model.change(stem, less_one)


def gemma4(model: Translation) -> None:
    model.decoder("gemma4_text", "Gemma4")
    config, settings = model.config, model.settings
    # Only the layers with full attention use the factors, which stop the slowest pairs.
    factors = take_factors(model, "rope_freqs")
    num_turning = factors.count(1)
    if not num_turning or min(factors[num_turning:], default=1e30) < 1e20:
        raise model.error("rope_freqs is not that of Gemma 4's proportional rope")
    rope = {"rope_type": "proportional", "partial_rotary_factor": num_turning / len(factors)}
    _shared(model, rope | {"rope_theta": settings.number("rope.freq_base", 1e6)})
    kinds = config["layer_types"]
    counts = model.per_layer("attention.head_count_kv")
    num_kv_heads = dict(zip(kinds, counts, strict=True))
    lacks_values = zip(model.layers_with("attn_k"), model.layers_with("attn_v"), strict=True)
    config |= {
        "global_head_dim": config["head_dim"],
        "head_dim": model.size("attention.key_length_swa"),
        "num_key_value_heads": num_kv_heads.get(SLIDING, counts[0]),
        "num_global_key_value_heads": num_kv_heads.get(FULL),
        "attention_k_eq_v": any(has_keys and not has_own for has_keys, has_own in lacks_values),
        "attention_bias": model.has("attn_q", ".bias"),
        "num_kv_shared_layers": settings.natural("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(model.per_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": settings.natural("embedding_length_per_layer_input", 0),
        "enable_moe_block": model.has("ffn_gate_inp"),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = model.shape("per_layer_token_embd")[0]
    if config["enable_moe_block"]:
        model.experts("num_experts", "moe_intermediate_size", "top_k_experts")
    model.names |= _GEMMA4_NAMES


def _shared(model: Translation, full_rope: dict[str, Any]) -> None:
    settings = model.settings
    window = settings.natural("attention.sliding_window", 0)
    sliding_rope = {
        "rope_type": "default",
        "rope_theta": settings.number("rope.freq_base_swa", 1e4),
    }
    model.config |= {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": window or model.config["max_position_embeddings"],
        "layer_types": model.sliding_layers(period=6 if window else 1),
        "rope_parameters": {FULL: full_rope, SLIDING: sliding_rope},
    }
    if settings.get("final_logit_softcapping"):
        model.config["final_logit_softcapping"] = settings.number("final_logit_softcapping")
    model.names |= _NORM_NAMES
