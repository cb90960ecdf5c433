"""How many bits each matrix gets. Decoding reads every one of them for each token."""

from enum import Enum, auto

from stoker.core.config import WeightFormat


class Role(Enum):
    TABLE = auto()  # the embedding and the head
    QKV = auto()
    OUTPUT = auto()
    GATE_UP = auto()
    DOWN = auto()


def choose_bits(weight_format: WeightFormat, role: Role, layer: int, num_layers: int) -> int:
    """Bits go where they lower the KL divergence most per byte (benchmarks/accuracy.py)."""
    if weight_format == "int8":
        return 8 if role in (Role.QKV, Role.GATE_UP) else 7
    is_sensitive = (
        role is Role.TABLE
        or (role is Role.QKV and layer < num_layers / 2)
        or (role is Role.DOWN and layer < num_layers / 8)
    )
    return 7 if is_sensitive else 4
