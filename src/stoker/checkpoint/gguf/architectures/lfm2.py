"""LFM2, dense or with experts."""

from stoker.checkpoint.gguf.layouts import as_depthwise_kernel
from stoker.checkpoint.gguf.rope import rope_parameters
from stoker.checkpoint.gguf.translation import FULL, HEAD_NORM_NAMES, Translation

_NAMES = HEAD_NORM_NAMES | {
    "token_embd_norm": "model.norm",  # despite its name, it is the last
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "exp_probs_b.bias": "mlp.expert_bias",
}


def lfm2(model: Translation) -> None:
    config = model.config
    if model.has("ffn_gate_inp"):
        model.decoder("lfm2_moe", "Lfm2Moe")
        model.experts("num_experts", "moe_intermediate_size")
        config |= {
            "num_dense_layers": model.settings.natural("leading_dense_block_count"),
            "use_expert_bias": model.has("exp_probs_b"),
            "routed_scaling_factor": model.settings.number("expert_weights_scale", 1),
        }
    else:
        model.decoder("lfm2", "Lfm2")
        config["block_auto_adjust_ff_dim"] = False  # the file has the adjusted width
    model.attention()
    model.change("shortconv.conv", as_depthwise_kernel, ".weight")
    config |= {
        "norm_eps": config.pop("rms_norm_eps"),
        "layer_types": ["conv" if each else FULL for each in model.layers_with("shortconv.conv")],
        "conv_L_cache": model.size("shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv", ".bias"),
        "rope_parameters": rope_parameters(model),
    }
    model.names |= _NAMES
