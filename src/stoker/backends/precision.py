"""The weights' format where --weights gives none, and the matrices that need more bits."""

from typing import Literal

from stoker.checkpoint.weights import Role, Tensors, Weight
from stoker.config.engine import EngineConfig, WeightFormat
from stoker.models.ops import Model

# "stored": each matrix as near to its size in the file as the back end can hold it without
# rounding it coarsely again.
HeldFormat = WeightFormat | Literal["stored"]

PROJECTIONS = (Role.QKV, Role.OUTPUT, Role.OTHER)
_MAX_NARROW_OUTPUTS = 64


def held_format(config: EngineConfig, model: Model, tensors: Tensors) -> HeldFormat:
    """`config` names its back end. Whoever chose a file of fewer than 8 bits chose its size."""
    if config.weights:
        return config.weights
    if not any((tensors.bits(weight) or 8) < 8 for weight in model.weights):
        return "float" if config.backend == "torch" else "int8"
    return "int8" if config.backend == "torch" else "stored"


def is_narrow(matrix: Weight) -> bool:
    """Gates and decays: few bytes, and each output scales a whole head or MLP."""
    return matrix.role in PROJECTIONS and matrix.shape[0] <= _MAX_NARROW_OUTPUTS
