"""For each of llama.cpp's architectures, a function that undoes what its converter did."""

from collections.abc import Callable

from stoker.checkpoint.gguf.architectures import (
    bert,
    deepseek,
    gemma,
    granite,
    lfm2,
    llama,
    qwen,
    qwen3_5,
    qwen4,
)
from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.ollama.models import ARCHITECTURE_NAMES, as_llama_cpps
from stoker.checkpoint.gguf.translation import Translation
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError

ARCHITECTURES: dict[str, Callable[[Translation], None]] = {
    "bert": bert.bert,
    "deepseek2": deepseek.deepseek2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4": deepseek.glm4,
    "glm4moe": deepseek.glm4_moe,
    "gpt-oss": llama.gpt_oss,
    "granite": granite.granite,
    "granitehybrid": granite.granite,
    "granitemoe": granite.granite,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2,
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "olmo2": llama.olmo,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen35": qwen3_5.qwen3_5,
    "qwen35moe": qwen3_5.qwen3_5,
    "qwen3moe": qwen.qwen3_moe,
    "qwen3next": qwen3_5.qwen3_next,
    # Without an image, the three axes of their rope have the same positions.
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3_moe,
    "qwen4exp": qwen4.qwen4,
    "smollm3": llama.smollm3,
}
_OTHER_KINDS = {
    "adapter": "is a LoRA adapter in GGUF, which is not supported; use the PEFT adapter",
    "imatrix": "is an importance matrix for llama-quantize, not a model",
    "mmproj": "is a vision or audio tower (an mmproj file); give the language model's file",
}


def check_architecture(metadata: Metadata, origin: str) -> None:
    kind = metadata.text("general.type", "model")
    if kind in _OTHER_KINDS:
        raise StokerError(f"{origin} {_OTHER_KINDS[kind]}")
    if (name := metadata.text("general.architecture")) == "clip":
        raise StokerError(f"{origin} {_OTHER_KINDS['mmproj']}")
    if ARCHITECTURE_NAMES.get(name, name) not in ARCHITECTURES:
        raise StokerError(
            f"{origin}: the GGUF architecture {name} is not supported; "
            f"the supported ones are {', '.join(ARCHITECTURES)}"
        )
    if rotated := [key for key in metadata.values if ".hadamard." in key]:
        raise StokerError(f"{origin}: rotated weights ({rotated[0]}) are not supported")


def translate(metadata: Metadata, stored: Views, origin: str) -> Translation:
    check_architecture(metadata, origin)
    if not stored:
        raise StokerError(f"{origin} holds no weights, only a vocabulary")
    metadata, stored = as_llama_cpps(metadata, stored, origin)
    model = Translation(metadata, stored, origin)
    has_first_layer = any(name.startswith("blk.0.") for name in stored)
    if model.settings.get("nextn_predict_layers") and not has_first_layer:
        raise StokerError(f"{origin} holds only an MTP head; give the model's own file")
    ARCHITECTURES[model.architecture](model)
    return model
