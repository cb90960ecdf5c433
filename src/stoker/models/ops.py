"""The operations that a model is written over, and that each back end implements.

A model function runs once, at load, on symbolic values. It may branch on its configuration, never
on a value, the batch size or the back end. Every value is a matrix with one row per token.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.computed import selected_rows
from stoker.checkpoint.weights import Weight
from stoker.models.cache_specs import CacheSpec, StateSpec
from stoker.models.rope import Rope
from stoker.models.weights_mapper import WeightsMapper
from stoker.protocol.arrays import Ints

Value = TypeVar("Value")
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "sigmoid"]
MAX_NGRAM = 8  # tokens


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None

    def rows(self, label: str, rows: NDArray[np.intp]) -> "Linear":
        """Some of its outputs, in any order. `label` tells them from any other choice."""
        bias = selected_rows(self.bias, label, rows) if self.bias else None
        return Linear(selected_rows(self.weight, label, rows), bias)


@dataclass(frozen=True)
class Norm:
    weight: Weight
    eps: float


@dataclass(frozen=True)
class LayerNorm:
    weight: Weight
    bias: Weight
    eps: float


@dataclass(frozen=True)
class Gating:
    """`g * sigmoid(linear * g + cubic * g**3) * (u + up_offset)`, of a gate `g` and an up `u`.

    First `g` is cut off at `limit`, and `u` at plus and minus `limit`.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = Gating()
GELU_TANH = Gating(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class GatedMlp:
    """`down(gating(gate(x), up(x)))`."""

    gate: Linear
    up: Linear
    down: Linear
    gating: Gating = SILU

    def __call__(self, ops: "Ops[Value]", x: Value) -> Value:
        return ops.gated_mlp(x, self)


@dataclass(frozen=True)
class PlainMlp:
    """`down(activation(up(x)))`."""

    up: Linear
    activation: Activation
    down: Linear

    def __call__(self, ops: "Ops[Value]", x: Value) -> Value:
        return ops.plain_mlp(x, self)


@dataclass(frozen=True)
class StepInput:
    """Rows that a step may bring for some of its tokens. The other tokens' are all `default`."""

    name: str
    width: int
    default: float = 0


@dataclass(frozen=True)
class FullAttention:
    """Each token sees its own sequence both ways. Keys and values may have fewer heads."""

    head_size: int
    scale: float
    radius: int | None = None  # it sees only this many tokens on each side
    # [heads, 2 * reach + 1]: added to a scaled score, by the key's offset from the query. A key
    # that is further off takes the first or the last.
    bias: Weight | None = None


@dataclass(frozen=True)
class SigmoidChoice:
    """An expert's weight is its score's sigmoid, and it is ranked by that plus its `bias`.

    Experts are divided into runs, of which only those whose best two rank highest may be chosen.
    """

    bias: Weight  # [experts]
    eps: float  # is added to the sum that `Experts.normalizes` divides by
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, eq=False)
class Experts:
    """Each token takes a weighted sum of the `top_k` MLPs that the router scores highest."""

    router: Linear  # never quantised: a small error would choose another expert
    mlps: tuple[GatedMlp, ...]  # alike in their shapes, biases and gating
    top_k: int
    normalizes: bool = True  # the weights are a softmax over the chosen; else over all
    scales: Weight | None = None  # [experts]: multiplies each one's weight
    choice: SigmoidChoice | None = None  # in place of the softmax

    def __call__(self, ops: "Ops[Value]", x: Value) -> Value:
        return ops.sigmoid_experts(x, self) if self.choice else ops.experts(x, x, self)


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Gated DeltaNet's recurrence, as `Ops.gated_delta` states it."""

    state: StateSpec
    convolution: Weight  # [channels, taps]; the last tap multiplies the newest token
    decay_rate: Weight  # [value heads]; positive
    decay_bias: Weight  # [value heads]


@dataclass(frozen=True, eq=False)
class SelectiveScan:
    """Mamba-2's recurrence, as `Ops.selective_scan` states it."""

    state: StateSpec
    convolution: Weight  # as in `DeltaRule`
    convolution_bias: Weight  # [channels]
    decay_rate: Weight  # [value heads]; positive
    step_bias: Weight  # [value heads]
    skip: Weight  # [value heads]


@dataclass(frozen=True, eq=False)
class Convolution:
    state: StateSpec
    weight: Weight  # as `DeltaRule.convolution`
    bias: Weight | None = None


@dataclass(frozen=True, eq=False)
class Indexer:
    """Chooses the keys that a token attends to, in groups of consecutive tokens.

    A group's key is the mean of its tokens', normalised, and rotated as its first token. Its score
    is the sum, over the query's heads, of `relu(query . key)`. A token sees its `top_groups` best
    whole groups, and the tokens after the last whole one.
    """

    query: Linear
    key: Linear
    query_norm: Norm
    key_norm: Norm
    rope: Rope
    group_size: int
    top_groups: int


@dataclass(frozen=True)
class NgramTable:
    """Each head hashes the last 2, or more up to `order`, tokens to a row of its own part."""

    name: str  # of the module that holds the table, and the hashes' constants
    order: int
    num_heads: int  # the same number for each length
    head_size: int
    end_token: int  # stands for all tokens before the start, or before an earlier one of it

    @property
    def width(self) -> int:
        return self.num_heads * self.head_size


class Ops(Protocol[Value]):
    def embed(self, table: Weight, scale: float) -> Value:
        """The step's tokens, looked up and multiplied by `scale`."""

    def rms_norm(self, x: Value, norm: Norm) -> Value: ...

    def head_norm(self, x: Value, norm: Norm) -> Value:
        """RMS norm of each attention head apart; the norm's width is the head size."""

    def linear(self, x: Value, layer: Linear) -> Value: ...

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]:
        """Several projections of one input, which a back end may run as one product."""

    def rope(self, x: Value, rope: Rope) -> Value:
        """Rotates each head by its token's position, or by those on the rope's axes."""

    def paged_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        cache: CacheSpec,
        scale: float,
        sinks: Weight | None = None,
    ) -> Value:
        """Causal attention over the cached and the new tokens.

        Calls with one `cache` object share its memory, and pass the same `k` and `v`. `sinks` has
        a score for each head, which joins the softmax unscaled and brings no value.
        """

    def gated_delta(self, qkv: Value, decay: Value, strength: Value, rule: DeltaRule) -> Value:
        """`[value heads * value size]` for each token, from a state that each sequence carries.

        `qkv` goes through the causal convolution and silu, and is then split. Each head of `q` and
        `k` is divided by `sqrt(its sum of squares + 1e-6)`, and `q` by `sqrt(key size)` too. Value
        head `h` uses key head `h // (value heads / key heads)`, and for each token does:

            S *= exp(-decay_rate[h] * softplus(decay[h] + decay_bias[h]))
            S += outer(k, sigmoid(strength[h]) * (v - k @ S))
            output = q @ S
        """

    def gated_mlp(self, x: Value, mlp: GatedMlp) -> Value: ...

    def experts(self, x: Value, routed: Value, experts: Experts) -> Value:
        """The router reads `routed`, and the MLPs `x`. Only chosen experts' weights are read."""

    def activate(self, x: Value, activation: Activation) -> Value: ...

    def multiply(self, x: Value, y: Value) -> Value:
        """Element by element. `y` may also be one column wide."""

    def scale(self, x: Value, factor: Weight) -> Value:
        """By a weight of shape `[1]`. `x` must not be used again."""

    def columns(self, x: Value, start: int, stop: int) -> Value: ...

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        """`residual + scale * x`. `residual` must not be used again."""

    def wanted_rows(self, x: Value) -> Value:
        """Only the rows whose output the step asks for."""

    def logits(self, x: Value, head: Weight, scale: float, cap: float | None) -> Value:
        """The projection onto the vocabulary, times `scale`; then `cap * tanh(that / cap)`."""

    # Release 0.1 had none of the rest. A back end that lacks one cannot run the models that use it.

    def sigmoid_experts(self, x: Value, experts: Experts) -> Value:
        """As `experts`, for those that have a `choice`."""

    def selective_scan(self, qkv: Value, step: Value, scan: SelectiveScan) -> Value:
        """As `gated_delta`, but the convolution has a bias, no head is normalised, and each does:

        dt = softplus(step[h] + step_bias[h])
        S = S * exp(-decay_rate[h] * dt) + outer(k, dt * v)
        output = q @ S + skip[h] * v
        """

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        """Causally, each channel over its own sequence's tokens, with no activation."""

    def head_linear(self, x: Value, weight: Weight, num_heads: int) -> Value:
        """Each head times a matrix of its own. `weight` has their rows end to end."""

    def join(self, parts: Sequence[Value], num_heads: int) -> Value:
        """Each head of the result is that head of every part, side by side."""

    def position_gain(self, growth: float, period: int) -> Value:
        """One column: `1 + growth * log(1 + position // period)`."""

    def sparse_attention(
        self,
        qkv: Sequence[Value],
        index: Sequence[Value],
        cache: CacheSpec,
        scale: float,
        indexer: Indexer,
    ) -> Value:
        """As `paged_attention`. `index` is the indexer's query and key, as they were projected."""

    def embed_ngrams(self, table: NgramTable) -> Value:
        """Each head's row for each token, side by side."""

    def match_heads(self, x: Value, y: Value, num_heads: int) -> Value:
        """For each head, `sigmoid(sign(s) * sqrt(max(|s|, 1e-6)))`, of `s = x . y / sqrt(size)`."""

    def step_input(self, spec: StepInput) -> Value: ...

    # Only encoders and vision towers use the rest, so a back end for text may refuse them.

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight | None) -> Value:
        """The sum of each token's rows in the tables: by id, `Model.position_ids` and segment."""

    def layer_norm(self, x: Value, norm: LayerNorm) -> Value: ...

    def plain_mlp(self, x: Value, mlp: PlainMlp) -> Value: ...

    def full_attention(self, q: Value, k: Value, v: Value, attention: FullAttention) -> Value: ...

    def float_linear(self, x: Value, layer: Linear) -> Value:
        """As `linear`, but never quantised."""

    def clamp(self, x: Value, low: Weight, high: Weight) -> Value:
        """Between two scalars."""

    def merge_rows(self, x: Value, count: int) -> Value:
        """Each `count` rows side by side, as one. The step must want the first of each."""


class HiddenStateOps(Ops[Value], Protocol[Value]):
    """What a model and its MTP head need besides, to pass hidden states from one to the other."""

    def input_hidden(self, width: int) -> Value:
        """A row for each token, from the back end's `hidden_inputs`."""

    def output_hidden(self, x: Value) -> None:
        """Into its `hidden_outputs`."""


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A decoder or an encoder, described from its config. It holds no weights, only their names."""

    # Whether tokens see later ones, so that it has no cache and takes whole sequences.
    is_encoder: ClassVar[bool] = False

    weights: list[Weight]  # every stored tensor that it reads, whole
    weights_mapper: WeightsMapper  # gives a checkpoint's tensors the names in `weights`
    embedding: Weight  # a row for each token
    layers: Sequence[object]
    max_len: int  # the longest sequence that it was trained or scaled for
    default_len: int  # the context to serve unless the user asks for more
    overflows_float16: bool = False  # its activations can pass float16's largest value

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def output_size(self) -> int:
        """The width of its output: the vocabulary, or a pooling model's hidden size."""
        return self.embedding.shape[1]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """Each cache once, in the order of first use."""
        return []

    @property
    def state_specs(self) -> list[StateSpec]:
        """One for each recurrence or convolution."""
        return []

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(weight.is_expert for weight in self.weights)

    def position_ids(self, token_ids: Ints, positions: Ints) -> Ints:
        """The positions that the model was trained with, from a step's, which count from 0."""
        return positions

    @abstractmethod
    def __call__(self, ops: Ops[Value]) -> Value:
        """For the wanted rows: logits, or a pooling model's hidden states."""
