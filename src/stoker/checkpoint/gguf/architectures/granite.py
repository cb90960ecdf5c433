"""Granite 3 and 4, dense or with experts."""

from stoker.checkpoint.gguf.architectures.llama import permuted_attention
from stoker.checkpoint.gguf.translation import Translation


def granite(model: Translation) -> None:
    """Granite 4 without Mamba layers is converted to Granite 3's architectures."""
    settings = model.settings
    has_rope = settings.flag("rope.scaling.finetuned", True)  # the converter's switch for it
    has_experts = model.has("ffn_gate_inp")
    if model.has("ffn_up_shexp") or not has_rope:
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
        "layer_types": ["attention"] * model.num_layers,
    }
