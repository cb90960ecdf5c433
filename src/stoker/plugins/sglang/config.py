"""What SGLang is told of a model: that it is a plain one, with full attention in one layer.

Given the real config, SGLang would choose GPU kernels by the architecture and the quantisation,
take back pages that leave a window, and build Mamba pools and image processors of its own.
"""

from pathlib import Path
from typing import Any

from sglang.srt.configs.model_config_parser_registry import ModelConfigParserBase
from transformers import PretrainedConfig

from stoker.models import describe_model
from stoker.plugins.runner import read_config

PARSER = "stoker"
# Chat formats go by the model type.
_KEPT = ("model_type", "bos_token_id", "eos_token_id", "pad_token_id")
_SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 64}


class PlainConfigParser(ModelConfigParserBase):
    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, **_: Any
    ) -> PretrainedConfig:
        config = read_config(str(model), revision)
        described, text = describe_model(config), config.language_model()
        plain = PretrainedConfig(architectures=["StokerForCausalLM"])
        plain.update(_SHAPE | {key: text.get(key) for key in _KEPT})
        plain.vocab_size, plain.max_position_embeddings = described.vocab_size, described.max_len
        return plain
