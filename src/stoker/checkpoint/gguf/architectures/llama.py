"""Llama, which in GGUF includes Mistral and Mixtral, and the architectures that are close to it."""

from stoker.checkpoint.gguf.rope import rope_parameters
from stoker.checkpoint.gguf.translation import FULL, HEAD_NORM_NAMES, SLIDING, Translation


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


def mistral3(model: Translation) -> None:
    """Mistral Small 3 has this architecture too, but is a plain Llama."""
    settings = model.settings
    if settings.get("rope.scaling.type") != "yarn":
        llama(model)
        return
    model.decoder("ministral3", "Ministral3")
    permuted_attention(model)
    rope = model.config["rope_parameters"]
    if settings.get(key := "rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": settings.number(key)}
    key = "attention.temperature_scale"
    rope["llama_4_scaling_beta"] = settings.number(key) if settings.get(key) else 0.0
    model.config["sliding_window"] = None


def smollm3(model: Translation) -> None:
    model.decoder("smollm3", "SmolLM3")
    permuted_attention(model)
    model.config["mlp_bias"] = model.has("ffn_up", ".bias")
    if model.settings.get(key := "attention.rope_pattern") is not None:
        has_rope = model.settings.array(key, bool, model.num_layers)
        model.config["no_rope_layers"] = list(map(int, has_rope))


def olmo(model: Translation) -> None:
    """OLMo 3 is OLMo 2 with windows, whose layers do not stretch their rope."""
    window = model.settings.natural("attention.sliding_window", 0)
    model.decoder(*(("olmo3", "Olmo3") if window else ("olmo2", "Olmo2")))
    model.attention()
    rope = model.config["rope_parameters"] = rope_parameters(model)
    if window:
        theta = model.settings.number("rope.freq_base_swa", rope["rope_theta"])
        model.config |= {
            "sliding_window": window,
            "layer_types": model.sliding_layers(period=4),
            "rope_parameters": {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": theta}},
        }
    model.names |= HEAD_NORM_NAMES | {
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
