"""Model families, each written once over Ops."""

from collections.abc import Callable

from stoker.checkpoint.config import Config
from stoker.core.errors import StokerError
from stoker.models import bert, granite, llama, mistral, phi3, qwen
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
from stoker.models.ops import Model

# By config.json's model_type.
FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "granite": granite.granite,
    "granitemoehybrid": granite.granite4,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
}
ENCODERS: dict[str, Callable[[Config], Encoder]] = {
    "bert": bert.bert,
    "xlm-roberta": bert.xlm_roberta,
}


def architecture(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def describe_model(config: Config) -> Model:
    """The language model that a config describes. Reads no weights."""
    name, model_type = architecture(config), str(config.get("model_type"))
    has_other_head = name and not name.endswith("ForCausalLM")
    if model_type in ENCODERS or (model_type in FAMILIES and has_other_head):
        raise StokerError(
            f"the architecture {name or model_type} is not supported: it does not generate text"
        )
    return describe_decoder(config)


def describe_decoder(config: Config) -> Decoder:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise StokerError(
            f"the architecture {architecture(config) or model_type} (model_type {model_type}) is "
            f"not supported; the supported model types are {', '.join([*FAMILIES, *ENCODERS])}"
        )
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "an unknown method")
        raise StokerError(
            f"checkpoints quantised with {method} are not supported; use the bf16 or f16 original"
        )
    return FAMILIES[model_type](config)
