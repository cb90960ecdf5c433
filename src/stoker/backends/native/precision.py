"""How many bits each matrix gets. Decoding reads every one of them for each token."""

from enum import Enum, auto

from stoker.config.engine import WeightFormat
from stoker.models.ops import Linear

_MAX_NARROW_OUTPUTS = 64


class Role(Enum):
    TABLE = auto()  # the embedding and the head
    QKV = auto()  # the projections into attention or a recurrence
    OUTPUT = auto()
    GATE_UP = auto()
    DOWN = auto()
    NARROW = auto()  # gates and decays: few bytes, and each output scales a whole head or MLP


def role_of(layer: Linear, usual: Role) -> Role:
    return Role.NARROW if layer.weight.shape[0] <= _MAX_NARROW_OUTPUTS else usual


def choose_bits(
    weight_format: WeightFormat, role: Role, layer: int, num_layers: int, has_experts: bool
) -> int:
    """Bits go where they lower the KL divergence most per byte (benchmarks/accuracy.py)."""
    if weight_format == "int8":
        return 8 if role in (Role.QKV, Role.GATE_UP, Role.NARROW) else 7
    is_sensitive = (
        role in (Role.TABLE, Role.NARROW)
        or (role in (Role.QKV, Role.OUTPUT) and has_experts)
        or (role is Role.QKV and layer < num_layers / 2)
        or (role is Role.DOWN and layer < num_layers / 8)
    )
    return 7 if is_sensitive else 4
