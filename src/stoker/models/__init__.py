"""Model families, each written once over Ops."""

from collections.abc import Callable
from typing import NamedTuple

from stoker.checkpoint.config import Config
from stoker.checkpoint.prequantized.scheme import read_scheme
from stoker.models import (
    bert,
    deepseek,
    embedding_gemma,
    gemma3,
    gemma4,
    glm,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    modernbert,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen4,
    smollm3,
)
from stoker.models.decoder import Decoder
from stoker.models.encoder import Encoder
from stoker.models.ops import Model
from stoker.protocol.errors import StokerError


class Family(NamedTuple):
    title: str
    describe: Callable[[Config], Decoder]
    model_types: tuple[str, ...]  # as config.json has them; a multimodal checkpoint's is last


LANGUAGE_FAMILIES = [
    Family("DeepSeek V3 and R1", deepseek.deepseek_v3, ("deepseek_v3",)),
    Family("Gemma 3", gemma3.gemma3, ("gemma3_text", "gemma3")),
    Family("Gemma 4", gemma4.gemma4, ("gemma4_text", "gemma4")),
    Family("Gemma 4 12B", gemma4.gemma4_unified, ("gemma4_unified_text", "gemma4_unified")),
    Family("GLM-4", glm.glm4, ("glm4",)),
    Family("GLM-4.5 to 4.7", glm.glm4_moe, ("glm4_moe",)),
    Family("GLM-4.7-Flash", glm.glm4_moe_lite, ("glm4_moe_lite",)),
    Family("gpt-oss", gpt_oss.gpt_oss, ("gpt_oss",)),
    Family("Granite 3", granite.granite, ("granite",)),
    Family("Granite 3 MoE", granite.granite_moe, ("granitemoe",)),
    Family("Granite 4", granite.granite4, ("granitemoehybrid",)),
    Family("Idefics3, SmolVLM", llama.idefics3, ("idefics3", "smolvlm")),
    Family("LFM2", lfm2.lfm2, ("lfm2",)),
    Family("LFM2 MoE", lfm2.lfm2_moe, ("lfm2_moe",)),
    Family("Llama 2 and 3, SmolLM2", llama.llama, ("llama",)),
    Family("Ministral 3", mistral.ministral3, ("ministral3",)),
    Family("Mistral, Ministral", mistral.mistral, ("mistral", "ministral")),
    Family("Mistral 3", mistral.mistral3, ("mistral3",)),
    Family("Mixtral", mistral.mixtral, ("mixtral",)),
    Family("OLMo 2", olmo.olmo2, ("olmo2",)),
    Family("OLMo 3", olmo.olmo3, ("olmo3",)),
    Family("Phi-3 and 4", phi3.phi3, ("phi3",)),
    Family("Qwen2 and 2.5", qwen.qwen2, ("qwen2",)),
    Family("Qwen3", qwen.qwen3, ("qwen3",)),
    Family("Qwen3 MoE", qwen.qwen3_moe, ("qwen3_moe",)),
    Family("Qwen3-VL", qwen.qwen3_vl, ("qwen3_vl_text", "qwen3_vl")),
    Family("Qwen3-VL MoE", qwen.qwen3_vl_moe, ("qwen3_vl_moe_text", "qwen3_vl_moe")),
    Family("Qwen3-Next", qwen3_next.qwen3_next, ("qwen3_next",)),
    Family("Qwen3.5", qwen3_5.qwen3_5, ("qwen3_5_text", "qwen3_5")),
    Family("Qwen3.5 MoE", qwen3_5.qwen3_5_moe, ("qwen3_5_moe_text", "qwen3_5_moe")),
    Family("Qwen4", qwen4.qwen4, ("qwen4_text", "qwen4")),
    Family(
        "Qwen4 MoE", qwen4.qwen4_moe, ("qwen4_moe_text", "qwen4_exp_text", "qwen4_exp", "qwen4_moe")
    ),
    Family("SmolLM3", smollm3.smollm3, ("smollm3",)),
]
FAMILIES = {name: family for family in LANGUAGE_FAMILIES for name in family.model_types}
ENCODERS: dict[str, Callable[[Config], Encoder]] = {
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "modernbert": modernbert.modernbert,
    "mpnet": bert.mpnet,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}


def is_encoder(config: Config) -> bool:
    return _encoder_family(config) is not None


def describe_encoder(config: Config) -> Encoder | None:
    """None for a decoder. Reads no weights."""
    describe = _encoder_family(config)
    return describe(config) if describe else None


def _encoder_family(config: Config) -> Callable[[Config], Encoder] | None:
    model_type = str(config.get("model_type"))
    if model_type == "gemma3_text" and config.get("use_bidirectional_attention"):
        return embedding_gemma.embedding_gemma
    return ENCODERS.get(model_type)


def architecture(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def describe_model(config: Config, takes_images: bool = False) -> Model:
    """The language model that a config describes. Reads no weights."""
    name, model_type = architecture(config), str(config.get("model_type"))
    has_other_head = name and not name.endswith(("ForCausalLM", "ForConditionalGeneration"))
    if is_encoder(config) or (model_type in FAMILIES and has_other_head):
        raise StokerError(
            f"the architecture {name or model_type} is not supported: it does not generate text"
        )
    return describe_decoder(config, takes_images)


def describe_decoder(config: Config, takes_images: bool = False) -> Decoder:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise StokerError(
            f"the architecture {architecture(config) or model_type} (model_type {model_type}) is "
            f"not supported; the supported model types are {', '.join([*FAMILIES, *ENCODERS])}"
        )
    read_scheme(config)  # refuses one that we lack, before any weights are downloaded
    text = config.language_model()
    return FAMILIES[model_type].describe(
        text if takes_images else text.with_values(vision_config=None)
    )
