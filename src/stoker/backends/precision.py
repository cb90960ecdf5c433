"""The weights' format where --weights gives none."""

from typing import Literal

from stoker.checkpoint.weights import Tensors
from stoker.config.engine import EngineConfig, WeightFormat
from stoker.models.ops import Model

# "stored": each matrix as near to its size in the file as the back end can hold it without
# rounding it coarsely again.
HeldFormat = WeightFormat | Literal["stored"]


def held_format(config: EngineConfig, model: Model, tensors: Tensors) -> HeldFormat:
    """`config` names its back end. Whoever chose a file of fewer than 8 bits chose its size."""
    if config.weights:
        return config.weights
    if not any((tensors.bits(weight) or 8) < 8 for weight in model.weights):
        return "float" if config.backend == "torch" else "int8"
    return "int8" if config.backend == "torch" else "stored"
