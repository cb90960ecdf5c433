"""Vision towers, each written once over Ops, and the settings of their image processors."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.models.vision import gemma4, pixtral, qwen, siglip
from stoker.models.vision.settings import ProcessorSettings
from stoker.models.vision.tower import Tower
from stoker.protocol.errors import StokerError

TOWERS: dict[str, Callable[[Config, ProcessorSettings], Tower]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_unified,
    "idefics3": siglip.idefics3,
    "mistral3": pixtral.mistral3,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
    "smolvlm": siglip.idefics3,
}


def describe_tower(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Tower:
    """Reads no weights. `overrides` are `--mm-processor-kwargs`."""
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in TOWERS:
        raise StokerError(f"the vision tower of {model_type} is not supported")
    settings = ProcessorSettings(checkpoint, overrides)
    tower = TOWERS[model_type](checkpoint.config, settings)
    settings.check_overrides()
    return tower
