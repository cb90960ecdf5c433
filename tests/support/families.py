"""The settings of a tiny checkpoint for each family, and for each way in which one can vary."""

import numpy as np

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(2, 9, 12).tolist(),
    "partial_rotary_factor": 0.75,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 4.0,
}
GRANITE4 = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 40,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
}
# Attention sees 32 of the earlier tokens, which is far fewer than the prompts have.
QWEN4 = QWEN3_5 | {
    "layer_types": [LINEAR, "indexed_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "hc_count": 4,
    "hc_lowrank": 96,
    "indexer_n_heads": 18,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}
LATENT = SIGMOID_EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 96,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 48,
}
FAMILIES = {
    "llama2": {"num_key_value_heads": 4, "dtype": "float16", "shard_size": "200KB"},
    "llama3": {
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama-biased-linear-rope": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0},
    },
    "llama-odd-sizes": {
        "hidden_size": 120,
        "intermediate_size": 100,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 48,
    },
    "mistral-window": {"model_type": "mistral", "sliding_window": 40, "head_dim": 64},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2-yarn": {
        "model_type": "qwen2",
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen2-late-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    "phi3-window": {"model_type": "phi3", "sliding_window": 47, "head_dim": 96},
    "phi4-longrope": {
        "model_type": "phi3",
        "original_max_position_embeddings": 256,
        "rope_parameters": LONGROPE,
    },
    "granite": GRANITE | {"model_type": "granite"},
    "granite4": GRANITE4 | {"position_embedding_type": "rope", "tie_word_embeddings": True},
    "granite4-no-rope": GRANITE4 | {"position_embedding_type": "nope"},
    "mixtral": EXPERTS | {"model_type": "mixtral", "sliding_window": 70},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 96,
        "norm_topk_prob": False,
    },
    "granite-moe": GRANITE | EXPERTS | {"model_type": "granitemoe", "dtype": "bfloat16"},
    "granite4-moe": GRANITE4 | EXPERTS | {"position_embedding_type": "rope"},
    "gpt-oss": EXPERTS
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 128,  # as wide as the hidden state, like the published ones
        "sliding_window": 24,
        "swiglu_limit": 1.5,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "query_pre_attn_scalar": 48,
        "sliding_window": 40,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 20_000.0},
        },
    },
    "gemma4-edge": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": 403,
    },
    "gemma4-moe": GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4-unified": GEMMA4
    | {
        "model_type": "gemma4_unified_text",
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "qwen3.5": QWEN3_5 | {"num_hidden_layers": 3, "layer_types": [LINEAR, LINEAR, FULL]},
    "qwen3.5-moe": QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "layer_types": [FULL, LINEAR],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
    },
    "qwen3-next": QWEN3_5
    | {
        "model_type": "qwen3_next",
        "layer_types": [LINEAR, FULL],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
    },
    "qwen4": QWEN4 | {"model_type": "qwen4_text", "output_gate_type": "sigmoid"},
    "qwen4-moe": QWEN4
    | {
        "model_type": "qwen4_moe_text",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
        "ple_layer_ids": [1],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 4,
        "eos_token_id": 127,  # which the prompts have
    },
    "ministral": {
        "model_type": "ministral",
        "head_dim": 32,
        "sliding_window": 40,
        "layer_types": [FULL, SLIDING],
    },
    "ministral3": MINISTRAL3,
    "mistral3": {
        "model_type": "mistral3",
        "text_config": MINISTRAL3 | {"tie_word_embeddings": True},
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 28,
            "patch_size": 14,
        },
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "gain": 1.1},
    "olmo2": {"model_type": "olmo2"},
    "olmo3": {
        "model_type": "olmo3",
        "sliding_window": 40,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 500_000.0},
            FULL: YARN | {"rope_theta": 500_000.0},
        },
    },
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "block_multiple_of": 96,
    },
    "lfm2-moe": {
        "model_type": "lfm2_moe",
        "layer_types": ["conv", FULL],
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "granite4-mamba": GRANITE4
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "residual_multiplier": 1.5,
        "gain": 1.0,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 32,
        "mamba_chunk_size": 32,
    },
    "deepseek-v3": LATENT
    | {
        "model_type": "deepseek_v3",
        "gain": 1.1,
        "q_lora_rank": 64,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4": {"model_type": "glm4", "head_dim": 64},
    "glm4-moe": SIGMOID_EXPERTS
    | {"model_type": "glm4_moe", "head_dim": 64, "attention_bias": True, "use_qk_norm": True},
    # Its head is as large as the published ones'.
    "glm4-moe-lite": LATENT
    | {
        "model_type": "glm4_moe_lite",
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    },
}
