"""Model families, each written once over Ops."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.core.errors import StokerError
from stoker.models import granite, llama, mistral, phi3, qwen
from stoker.models.ops import Model

# By config.json's model_type.
FAMILIES: dict[str, Callable[[Config], Model]] = {
    "granite": granite.granite,
    "granitemoehybrid": granite.granite4,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
}


def describe_model(config: Config) -> Model:
    """The model that a config describes. Reads no weights."""
    model_type = str(config.get("model_type"))
    architectures = config.get("architectures") or []
    name = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    if model_type not in FAMILIES:
        raise StokerError(
            f"the architecture {name or model_type} (model_type {model_type}) is not supported; "
            f"the supported model types are {', '.join(FAMILIES)}"
        )
    if name and not name.endswith("ForCausalLM"):
        raise StokerError(f"the architecture {name} is not supported: it does not generate text")
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unknown method")
        raise StokerError(
            f"checkpoints quantised with {method} are not supported; use the bf16 or f16 original"
        )
    return FAMILIES[model_type](config)
