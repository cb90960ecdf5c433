"""The settings of published checkpoints that matter to their text model, as sparse as theirs."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _multimodal(model_type, name, text, **outer):
    return {
        "model_type": model_type,
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": {"model_type": f"{model_type}_text", **text},
        **outer,
    }


def _gemma4(period, layers, hidden, width, heads, kv_heads, **own):
    return {
        "num_hidden_layers": layers,
        "layer_types": ([SLIDING] * (period - 1) + [FULL]) * (layers // period),
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "num_experts": None,
        "top_k_experts": None,
    } | own


def _qwen3_5(layers, hidden, heads, value_heads, **own):
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    return {
        "num_hidden_layers": layers,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * (layers // 4),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "max_position_embeddings": 262_144,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "vocab_size": 248_320,
    } | own


_GEMMA3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 10_240,
    "num_hidden_layers": 34,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}
_EDGE = {
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131_072,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 20,
    "sliding_window": 512,
    "use_bidirectional_attention": None,
    "use_double_wide_mlp": True,
}
_LARGE = {"hidden_size_per_layer_input": 0, "num_global_key_value_heads": 4}
_ROUTED = _LARGE | {
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "num_global_key_value_heads": 2,
    "top_k_experts": 8,
}
_QWEN_EXPERTS = {
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "shared_expert_intermediate_size": 512,
}
PUBLISHED = {
    "gemma-3-4b": _multimodal("gemma3", "Gemma3", _GEMMA3_4B),
    "gemma-4-E2B": _multimodal("gemma4", "Gemma4", _gemma4(5, 35, 1536, 6144, 8, 1, **_EDGE)),
    "gemma-4-12B": _multimodal(
        "gemma4_unified",
        "Gemma4Unified",
        _gemma4(6, 48, 3840, 15_360, 16, 8, num_global_key_value_heads=1),
    ),
    "gemma-4-26B": _multimodal("gemma4", "Gemma4", _gemma4(6, 30, 2816, 2112, 16, 8, **_ROUTED)),
    "gemma-4-31B": _multimodal("gemma4", "Gemma4", _gemma4(6, 60, 5376, 21_504, 32, 16, **_LARGE)),
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "experts_per_token": 4,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "layer_types": [SLIDING, FULL] * 12,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "rope_scaling": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "rope_type": "yarn",
            "truncate": False,
        },
        "rope_theta": 150_000,
        "sliding_window": 128,
        "vocab_size": 201_088,
    },
    "Qwen3.5-0.8B": _multimodal(
        "qwen3_5",
        "Qwen3_5",
        _qwen3_5(24, 1024, 8, 16, intermediate_size=3584, tie_word_embeddings=True),
        tie_word_embeddings=True,
    ),
    "Qwen3.5-35B-A3B": _multimodal(
        "qwen3_5_moe",
        "Qwen3_5Moe",
        _qwen3_5(40, 2048, 16, 32, **_QWEN_EXPERTS),
        tie_word_embeddings=False,
    ),
}
