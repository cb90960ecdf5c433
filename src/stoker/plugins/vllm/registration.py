"""What runs first in each of vLLM's processes."""

from typing import Any

import torch
from transformers import CONFIG_MAPPING
from vllm import ModelRegistry
from vllm.config import ModelConfig
from vllm.config import model as model_config
from vllm.engine import arg_utils
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.platforms import current_platform
from vllm.transformers_utils.config import HFConfigParser

from stoker.models import FAMILIES
from stoker.plugins.plain_config import ARCHITECTURE, plain_config
from stoker.plugins.runner import gguf_folder, read_config, refuse_other_models
from stoker.plugins.startup import enter_host
from stoker.plugins.vllm.options import hide_quantization, replace_gguf
from stoker.protocol.errors import StokerError


class Placeholder(torch.nn.Module):
    """Never built: vLLM reads from these signatures that the model generates text."""

    # vLLM would blame the model for pipelines, before the plugin can refuse them.
    supports_lora = supports_pp = True
    packed_modules_mapping = embedding_modules = make_empty_intermediate_tensors = None

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any, intermediate_tensors: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


def register() -> None:
    enter_host("vllm")
    if not type(current_platform).__module__.startswith("stoker."):
        raise StokerError(
            f"STOKER_PLUGIN is set, but vLLM chose {type(current_platform).__name__}; "
            "unset VLLM_TARGET_DEVICE"
        )
    # vLLM would import its own model in a subprocess, just to inspect it. That is slow, and fails
    # where GPU libraries are missing. Which models are supported is for Stoker to say.
    for architecture in (*ModelRegistry.get_supported_archs(), ARCHITECTURE):
        ModelRegistry.register_model(architecture, Placeholder)
    # The platform is asked only after vLLM has acted on all of these.
    ModelConfig._verify_quantization = hide_quantization
    ModelConfig.is_prefix_caching_supported = True
    for suffix in "ForCausalLM", "ForConditionalGeneration", "UnifiedForConditionalGeneration":
        MODELS_CONFIG_MAP.pop(f"Gemma4{suffix}", None)  # it only chooses among GPU kernels
    # To ask for audio, it would import the model's processor, which may need torchvision.
    model_config.processor_has_attr = lambda *_, **__: False
    _accept_gguf()
    _accept_newer_families()


def _accept_newer_families() -> None:
    """vLLM pins a transformers that may not know all of Stoker's."""
    parse = HFConfigParser.parse

    def parse_any(
        parser: Any, model: Any, trust_remote_code: bool, revision: str | None = None, **others: Any
    ) -> Any:
        try:
            return parse(parser, model, trust_remote_code, revision, **others)
        except ValueError:
            config = read_config(str(model), revision)
            if (kind := config.get("model_type")) in CONFIG_MAPPING or kind not in FAMILIES:
                raise
            plain = plain_config(config)
            return plain.to_dict(), plain

    HFConfigParser.parse = parse_any


def _accept_gguf() -> None:
    """vLLM reads no GGUF, and reads a model's files before it asks the platform anything."""
    create_config, find_offline = (
        arg_utils.EngineArgs.create_engine_config,
        arg_utils.get_model_path,
    )

    def create_engine_config(args: Any, *others: Any, **options: Any) -> Any:
        refuse_other_models(args.model, args.revision)
        replace_gguf(args)
        return create_config(args, *others, **options)

    def get_model_path(model: str, revision: str | None = None) -> Any:
        return model if gguf_folder(model, revision) else find_offline(model, revision)

    arg_utils.EngineArgs.create_engine_config = create_engine_config
    arg_utils.get_model_path = get_model_path
