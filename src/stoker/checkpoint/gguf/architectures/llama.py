"""Llama, which in GGUF includes Mistral and Mixtral, and the architectures that are close to it."""

from stoker.checkpoint.gguf.rope import rope_parameters
from stoker.checkpoint.gguf.translation import Translation


def llama(model: Translation) -> None:
    if model.settings.natural("expert_count", 0):
        model.decoder("mixtral", "Mixtral")
        model.experts("num_local_experts", "intermediate_size")
    else:
        model.decoder("llama", "Llama")
    permuted_attention(model)
    model.config["mlp_bias"] = model.has("ffn_up", ".bias")


def permuted_attention(model: Translation) -> None:
    model.attention()
    model.unpermute_rope()
    model.config["rope_parameters"] = rope_parameters(model)


def phi3(model: Translation) -> None:
    model.decoder("phi3", "Phi3")
    # The converter takes a head's size to be this, whatever the checkpoint says.
    assumed = model.config["hidden_size"] // model.config["num_attention_heads"]
    if model.settings.get("rope.dimension_count") == assumed:
        model.settings = model.settings.with_values(**{"rope.dimension_count": None})
    model.config |= {
        "rope_parameters": rope_parameters(model),
        "sliding_window": model.settings.natural("attention.sliding_window", 0) or None,
    }
    model.names |= {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def gpt_oss(model: Translation) -> None:
    model.decoder("gpt_oss", "GptOss")
    model.attention()
    model.experts("num_local_experts", "intermediate_size")
    rope = rope_parameters(model)
    model.config |= {
        # Earlier converters did not record it, and the published models do not truncate.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
        "sliding_window": model.settings.count("attention.sliding_window"),
        "layer_types": model.sliding_layers(period=2),
    }
    model.names |= {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
    }
