"""What a host is told of a model whose own config it should not read: that it is a plain one."""

from typing import Any

from transformers import PretrainedConfig

from stoker.checkpoint.config import Config
from stoker.models import describe_model

ARCHITECTURE = "StokerForCausalLM"
# Chat formats go by the model type.
_KEPT = ("model_type", "bos_token_id", "eos_token_id", "pad_token_id")
_SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 64}


def plain_config(config: Config) -> Any:
    """With full attention in one layer, and the model's own vocabulary and context."""
    described, text = describe_model(config), config.language_model()
    plain = PretrainedConfig(architectures=[ARCHITECTURE])
    plain.update(_SHAPE | {key: text.get(key) for key in _KEPT})
    plain.vocab_size, plain.max_position_embeddings = described.vocab_size, described.max_len
    return plain
