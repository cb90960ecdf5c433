"""The layers that each family of encoder puts on its hidden states to classify a text or tokens."""

from collections.abc import Callable
from typing import NamedTuple

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Weight
from stoker.models.ops import Linear
from stoker.protocol.errors import StokerError

_MODERNBERT_ACTIVATIONS = {"gelu": "GELU", "relu": "ReLU", "silu": "SiLU", "tanh": "Tanh"}


class HeadNorm(NamedTuple):
    weight: Weight
    bias: Weight | None
    eps: float


class HeadLayer(NamedTuple):
    linear: Linear
    activation: str = "Identity"  # the name of PyTorch's module
    norm: HeadNorm | None = None  # a layer norm, after the activation

    @property
    def weights(self) -> list[Weight]:
        of_norm = (self.norm.weight, self.norm.bias) if self.norm else ()
        return [each for each in (self.linear.weight, self.linear.bias, *of_norm) if each]


class ClassifierHead(NamedTuple):
    pooling: str  # a mode of sentence-transformers, or "all" for a row for each token
    layers: tuple[HeadLayer, ...]


def describe_head(config: Config, size: int, num_labels: int, per_token: bool) -> ClassifierHead:
    """`size` is that of the encoder's hidden states."""
    model_type = str(config.get("model_type"))
    if model_type not in _SEQUENCE_HEADS:
        raise StokerError(f"classifiers built on a bidirectional {model_type} are not supported")
    head = _SEQUENCE_HEADS[model_type](config, size, num_labels)
    if not per_token:
        return head
    if model_type == "modernbert":
        return ClassifierHead("all", head.layers)
    return ClassifierHead("all", (HeadLayer(_linear("classifier", num_labels, size)),))


def _linear(name: str, outputs: int, inputs: int, has_bias: bool = True) -> Linear:
    bias = Weight(f"{name}.bias", (outputs,)) if has_bias else None
    return Linear(Weight(f"{name}.weight", (outputs, inputs)), bias)


_Describe = Callable[[Config, int, int], ClassifierHead]


def _two_layers(first: str, activation: str, last: str) -> _Describe:
    def describe(_config: Config, size: int, num_labels: int) -> ClassifierHead:
        hidden = HeadLayer(_linear(first, size, size), activation)
        return ClassifierHead("cls", (hidden, HeadLayer(_linear(last, num_labels, size))))

    return describe


def _modernbert(config: Config, size: int, num_labels: int) -> ClassifierHead:
    if (pooling := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise StokerError(f"config.json: classifier_pooling must be cls or mean, not {pooling!r}")
    activation = str(config.get("classifier_activation", "gelu"))
    if activation not in _MODERNBERT_ACTIVATIONS:
        raise StokerError(f"the classifier_activation {activation!r} is not supported")
    norm = HeadNorm(
        Weight("head.norm.weight", (size,)),
        Weight("head.norm.bias", (size,)) if config.flag("norm_bias") else None,
        config.number("norm_eps", 1e-5),
    )
    dense = _linear("head.dense", size, size, config.flag("classifier_bias"))
    hidden = HeadLayer(dense, _MODERNBERT_ACTIVATIONS[activation], norm)
    return ClassifierHead(pooling, (hidden, HeadLayer(_linear("classifier", num_labels, size))))


_roberta = _two_layers("classifier.dense", "Tanh", "classifier.out_proj")
_SEQUENCE_HEADS: dict[str, _Describe] = {
    "bert": _two_layers("pooler.dense", "Tanh", "classifier"),
    "distilbert": _two_layers("pre_classifier", "ReLU", "classifier"),
    "modernbert": _modernbert,
    "mpnet": _roberta,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}
