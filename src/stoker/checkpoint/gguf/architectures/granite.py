"""Granite 3 and 4, dense or with experts, and with or without Mamba-2."""

from stoker.checkpoint.gguf import layouts
from stoker.checkpoint.gguf.architectures.llama import permuted_attention
from stoker.checkpoint.gguf.translation import Translation

_MAMBA_NAMES = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


def granite(model: Translation) -> None:
    """Granite 4 without Mamba layers is converted to Granite 3's architectures."""
    settings = model.settings
    has_rope = settings.flag("rope.scaling.finetuned", True)  # the converter's switch for it
    has_experts = model.has("ffn_gate_inp")
    if model.has("ffn_up_shexp") or model.has("ssm_in") or not has_rope:
        _granite4(model, has_experts, has_rope)
    elif has_experts:
        model.decoder("granitemoe", "GraniteMoe")
    else:
        model.decoder("granite", "Granite")
    if has_experts:
        model.experts("num_local_experts", "intermediate_size")
    permuted_attention(model)
    scale = model.config["head_dim"] ** -0.5
    model.config |= {
        "mlp_bias": model.has("ffn_up", ".bias"),
        "attention_multiplier": settings.number("attention.scale", scale),
        "embedding_multiplier": settings.number("embedding_scale", 1),
        "residual_multiplier": settings.number("residual_scale", 1),
        "logits_scaling": settings.number("logit_scale", 1),
    }


def _granite4(model: Translation, has_experts: bool, has_rope: bool) -> None:
    model.decoder("granitemoehybrid", "GraniteMoeHybrid")
    gate, up, down = (f"ffn_{part}{'_shexp' * has_experts}" for part in ("gate", "up", "down"))
    model.join(up, gate, up)
    model.names |= {up: "shared_mlp.input_linear", down: "shared_mlp.output_linear"}
    model.config |= {
        "shared_intermediate_size": model.shape(down)[1],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope" if has_rope else "nope",
        "layer_types": ["mamba" if each else "attention" for each in model.layers_with("ssm_in")],
    }
    if model.has("ssm_in"):
        _mamba(model)


def _mamba(model: Translation) -> None:
    width, num_heads = model.size("ssm.inner_size"), model.size("ssm.time_step_rank")
    model.config |= {
        "mamba_expand": width // model.config["hidden_size"],
        "mamba_n_heads": num_heads,
        "mamba_d_head": width // num_heads,
        "mamba_n_groups": model.size("ssm.group_count"),
        "mamba_d_state": model.size("ssm.state_size"),
        "mamba_d_conv": model.size("ssm.conv_kernel"),
        "mamba_conv_bias": model.has("ssm_conv1d", ".bias"),
        "mamba_proj_bias": model.has("ssm_in", ".bias"),
    }
    model.change("ssm_conv1d", layouts.as_depthwise_kernel, ".weight")
    model.change("ssm_a", layouts.log_of_negative)
    for stem in "ssm_d", "ssm_norm":
        model.change(stem, layouts.flattened)
    model.names |= _MAMBA_NAMES
