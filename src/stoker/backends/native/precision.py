"""How many bits each matrix gets. Decoding reads every one of them for each token."""

from stoker.checkpoint.weights import Role, Weight
from stoker.config.engine import WeightFormat

_MAX_NARROW_OUTPUTS = 64  # gates and decays: few bytes, and each output scales a whole head or MLP
_PROJECTIONS = (Role.QKV, Role.OUTPUT, Role.OTHER)


def choose_bits(
    weight_format: WeightFormat, matrix: Weight, num_layers: int, follows_experts: bool
) -> int:
    """Bits go where they lower the KL divergence most per byte (benchmarks/accuracy.py)."""
    role, layer = matrix.role, matrix.layer
    is_narrow = role in _PROJECTIONS and matrix.shape[0] <= _MAX_NARROW_OUTPUTS
    if weight_format == "int8":
        return 8 if is_narrow or role in (Role.QKV, Role.GATE_UP) else 7
    is_sensitive = (
        is_narrow
        or role is Role.EMBEDDING
        or (role in _PROJECTIONS and follows_experts)
        or (role is Role.QKV and layer < num_layers / 2)
        or (role is Role.DOWN and layer < num_layers / 8)
    )
    return 7 if is_sensitive else 4
