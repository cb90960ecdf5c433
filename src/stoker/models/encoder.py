"""What the encoders share: models whose tokens see later ones, and that give hidden states."""

from dataclasses import dataclass, field

from stoker.checkpoint.computed import constant
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.ops import Activation, LayerNorm, Linear, Model
from stoker.protocol.errors import StokerError

_MAX_LAYERS = 1024
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


@dataclass(frozen=True, kw_only=True)
class Encoder(Model):
    is_encoder = True

    segments: Weight | None = None  # a row for each text of a pair, if it tells them apart


def read_activation(config: Config, key: str) -> Activation:
    if (name := str(config.get(key, "gelu"))) not in _ACTIVATIONS:
        raise StokerError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


@dataclass
class EncoderBuilder:
    config: Config
    eps: float
    weights: list[Weight] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.hidden_size = self.config.count("hidden_size")
        self.num_layers = self.config.count("num_hidden_layers")
        self.head_size, left = divmod(self.hidden_size, self.config.count("num_attention_heads"))
        if left:
            raise StokerError("config.json: num_attention_heads must divide hidden_size")
        if self.num_layers > _MAX_LAYERS:
            raise StokerError(f"config.json: more than {_MAX_LAYERS} layers are not supported")

    def activation(self, key: str) -> Activation:
        return read_activation(self.config, key)

    def weight(self, name: str, *shape: int, role: Role = Role.OTHER, layer: int = 0) -> Weight:
        self.weights.append(Weight(name, shape, role=role, layer=layer))
        return self.weights[-1]

    def table(self, name: str, rows: int) -> Weight:
        return self.weight(
            f"embeddings.{name}_embeddings.weight", rows, self.hidden_size, role=Role.EMBEDDING
        )

    def linear(
        self,
        name: str,
        role: Role,
        layer: int,
        outputs: int = 0,
        inputs: int = 0,
        bias: bool = True,
    ) -> Linear:
        """Each size is the hidden size by default."""
        shape = outputs or self.hidden_size, inputs or self.hidden_size
        matrix = self.weight(f"{name}.weight", *shape, role=role, layer=layer)
        return Linear(matrix, self.weight(f"{name}.bias", shape[0]) if bias else None)

    def norm(self, name: str, bias: bool = True, size: int = 0) -> LayerNorm:
        size = size or self.hidden_size
        shift = self.weight(f"{name}.bias", size) if bias else constant(size, 0)
        return LayerNorm(self.weight(f"{name}.weight", size), shift, self.eps)
