"""From hidden states to an embedding, a score or classes. It is little work, so NumPy does it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.checkpoint.sentence_files import Recipe
from stoker.checkpoint.weights import Tensors, Weight
from stoker.models.encoder_heads import HeadLayer
from stoker.models.ops import Linear
from stoker.models.pooling import Classes
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.pooling import Pooled, PoolingRequest
from stoker.runtime.pooling.entities import label_tokens
from stoker.runtime.pooling.inputs import PoolingInput

# Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf. NumPy has no erf.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_MAX_TOKEN_VALUES = 2**21  # tokens times labels in a request, which bounds the size of its answer
_FEWEST_VALUES = 16  # that a token counts as, since it also has a label and a span


def _sigmoid(x: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -x))
    return result


def _softmax(x: Floats) -> Floats:
    powers = np.exp(x - x.max(1, keepdims=True))
    result: Floats = powers / powers.sum(1, keepdims=True)
    return result


def _gelu(x: Floats) -> Floats:
    z = np.abs(x) * 0.5**0.5
    tail = np.polyval(_ERF_TERMS, 1 / (1 + _ERF_SCALE * z)) * np.exp(-z * z) / 2
    result: Floats = (x * np.where(x < 0, tail, 1 - tail)).astype(np.float32)
    return result


def _unit(x: Floats) -> Floats:
    result: Floats = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    return result


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": _gelu,
    "SiLU": lambda x: x * _sigmoid(x),
    "Softmax": _softmax,
}


class _Dense(NamedTuple):
    weight: Floats
    bias: Floats | float
    activation: str
    norm: tuple[Floats, Floats | float, float] | None = None  # a layer norm's scale, bias and eps

    def __call__(self, x: Floats) -> Floats:
        # Not through BLAS, whose threads would go on spinning on the model's cores.
        x = _ACTIVATIONS[self.activation](np.einsum("ni,oi->no", x, self.weight) + self.bias)
        if self.norm:
            scale, bias, eps = self.norm
            spread = np.sqrt(x.var(1, keepdims=True) + eps)
            x = (x - x.mean(1, keepdims=True)) / spread * scale + bias
        return x


class PoolerHead:
    def __init__(self, recipe: Recipe, hidden_size: int, classes: Classes | None = None) -> None:
        """An embedder has no `classes`."""
        self._recipe = recipe
        self._classes = classes
        self._layers: list[_Dense] = []
        self._size = hidden_size * len(recipe.pooling)
        for dense in recipe.dense:
            weight = Weight("linear.weight", (dense.outputs, self._size))
            bias = Weight("linear.bias", (dense.outputs,)) if dense.has_bias else None
            self.add_layer(dense.tensors(), HeadLayer(Linear(weight, bias), dense.activation))

    @property
    def embeds(self) -> bool:
        return self._classes is None

    @property
    def max_tokens(self) -> int | None:
        """In one request, where the answer grows with its tokens."""
        is_per_token = self._recipe.pooling == ("all",)
        return _MAX_TOKEN_VALUES // max(self._size, _FEWEST_VALUES) if is_per_token else None

    def add_layer(self, tensors: Tensors, layer: HeadLayer) -> None:
        def read(bias: Weight | None) -> Floats | float:
            return tensors.read(bias) if bias else 0.0

        tensors.check(layer.weights)
        linear, activation, norm = layer
        values = (tensors.read(norm.weight), read(norm.bias), norm.eps) if norm else None
        self._layers.append(
            _Dense(tensors.read(linear.weight), read(linear.bias), activation, values)
        )
        self._size = linear.weight.shape[0]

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
        """One row; or for a token classifier the logits of each, which take far less memory."""
        if self._recipe.pooling == ("all",):
            return self._project(rows)
        return np.concatenate([_pool(mode, rows, sequence) for mode in self._recipe.pooling])[None]

    def finish(
        self, pooled: list[Floats], inputs: list[PoolingInput], request: PoolingRequest, model: str
    ) -> Pooled:
        """`pooled` has what `pool` gave for each input."""
        x = np.concatenate(pooled)
        x = x if request.task == "token_classify" else self._project(x)
        if not np.isfinite(x).all():
            raise StokerError("the model's output is not finite")
        num_tokens = sum(len(each.token_ids) for each in inputs)
        if self._classes is None:
            return Pooled(model, self._embeddings(x, request), num_tokens)
        labels, is_pair = self._classes.labels, request.query is not None
        activation = self._recipe.score_activation
        probs = _ACTIVATIONS[activation if is_pair else self._classes.activation or activation](x)
        values = np.ascontiguousarray(probs if request.use_activation else x, np.float32)
        if request.task != "token_classify":
            return Pooled(model, values, num_tokens, labels=[labels[at] for at in x.argmax(1)])
        parts = np.split(probs, np.cumsum([len(each) for each in pooled[:-1]], dtype=np.intp))
        token_labels = [
            label_tokens(rows, labels, each.spans, text if isinstance(text, str) else "", request)
            for rows, each, text in zip(parts, inputs, request.inputs, strict=True)
        ]
        return Pooled(model, values, num_tokens, token_labels=token_labels)

    def _project(self, x: Floats) -> Floats:
        for layer in self._layers:
            x = layer(x)
        return x

    def _embeddings(self, x: Floats, request: PoolingRequest) -> Floats:
        x = x[:, : request.dimensions or self._recipe.dimensions]
        if request.task == "score":  # the rows are the queries', and then the documents'
            queries, documents = np.split(_unit(x), [len(x) - len(request.inputs)])
            x = (queries * documents).sum(1, keepdims=True)
        elif request.use_activation and self._recipe.normalizes:
            x = _unit(x)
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
