"""From hidden states to an embedding or a score. It is little work, so NumPy does it for all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.checkpoint.sentence_files import Recipe
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.ops import Linear
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError
from stoker.protocol.pooling import PoolingRequest
from stoker.runtime.pooling.inputs import PoolingInput

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "ReLU": lambda x: np.maximum(x, 0),
}


class _Dense(NamedTuple):
    weight: Floats
    bias: Floats | float
    activation: str


class PoolerHead:
    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        self._recipe = recipe
        self._layers: list[_Dense] = []
        self._size = hidden_size * len(recipe.pooling)
        for dense in recipe.dense:
            weight = Weight("linear.weight", (dense.outputs, self._size))
            bias = Weight("linear.bias", (dense.outputs,)) if dense.has_bias else None
            self.add_layer(dense.tensors(), Linear(weight, bias), dense.activation)

    def add_layer(self, tensors: Tensors, layer: Linear, activation: str) -> None:
        tensors.check(filter(None, (layer.weight, layer.bias)))
        bias = tensors.read(layer.bias) if layer.bias else 0.0
        self._layers.append(_Dense(tensors.read(layer.weight), bias, activation))
        self._size = layer.weight.shape[0]

    def add_logit_score(self, rows: Floats, scale: float, cap: float | None) -> None:
        """The logit of the first of these rows of an LM head, less that of any second."""
        signs = np.array([[1, -1][: len(rows)]], np.float32)
        self._layers += [
            _Dense(rows * (scale / (cap or 1)), 0.0, "Tanh" if cap else "Identity"),
            _Dense(signs * (cap or 1), 0.0, "Identity"),
        ]
        self._size = 1

    def check(self, request: PoolingRequest) -> None:
        if request.dimensions is not None and not 0 < request.dimensions <= self._size:
            raise RequestError(
                f"dimensions must be from 1 to this model's {self._size}, not {request.dimensions}",
                "dimensions",
            )

    def wanted(self, sequence: PoolingInput) -> range:
        """The tokens whose hidden states `pool` needs."""
        first, end = sequence.first_pooled, len(sequence.token_ids)
        match self._recipe.pooling:
            case ("cls",):
                return range(first, first + 1)
            case ("lasttoken",):
                return range(end - 1, end)
        return range(first, end)

    def pool(self, sequence: PoolingInput, rows: Floats) -> Floats:
        return np.concatenate([_pool(mode, rows, sequence) for mode in self._recipe.pooling])

    def finish(self, pooled: Floats, request: PoolingRequest) -> Floats:
        """`pooled` has a row for each input."""
        x = pooled
        for weight, bias, activation in self._layers:
            # Not through BLAS, whose threads would go on spinning on the model's cores.
            x = _ACTIVATIONS[activation](np.einsum("ni,oi->no", x, weight) + bias)
        x = x[:, : request.dimensions or self._recipe.dimensions]
        if request.use_activation and request.task == "rerank":
            x = _ACTIVATIONS[self._recipe.score_activation](x)
        elif request.use_activation and self._recipe.normalizes:
            x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
        return np.ascontiguousarray(x, np.float32)


def _pool(mode: str, rows: Floats, sequence: PoolingInput) -> Floats:
    pooled: Floats
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(0)
        case "weightedmean":
            ranks = np.arange(len(rows), dtype=np.float32) + sequence.first_pooled + 1
            pooled = np.average(rows, 0, ranks)
        case _:
            pooled = rows.sum(0) / (len(rows) if mode == "mean" else len(rows) ** 0.5)
    return pooled
