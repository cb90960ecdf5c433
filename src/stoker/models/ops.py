"""The operations that a model is written over, and that each back end implements.

A model function runs once, at load, on symbolic values. It may branch on its configuration, never
on a value, the batch size or the back end. Every value is a matrix with one row per token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from stoker.checkpoint.tensors import Weight
from stoker.core.backend import CacheSpec
from stoker.models.rope import Rope

Value = TypeVar("Value")
Activation = Literal["gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    weight: Weight
    eps: float


@dataclass(frozen=True)
class LayerNorm:
    weight: Weight
    bias: Weight
    eps: float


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
        """Rotates each head by its token's position."""

    def paged_attention(
        self, q: Value, k: Value, v: Value, cache: CacheSpec, scale: float
    ) -> Value:
        """Causal attention over the cached and the new tokens. Each call has its own cache."""

    def gated_mlp(self, x: Value, gate: Linear, up: Linear, down: Linear) -> Value:
        """`down(silu(gate(x)) * up(x))`."""

    def add(self, residual: Value, x: Value, scale: float) -> Value:
        """`residual + scale * x`. `residual` must not be used again."""

    def wanted_rows(self, x: Value) -> Value:
        """Only the rows whose logits the step asks for."""

    def logits(self, x: Value, head: Weight, scale: float) -> Value:
        """The projection onto the vocabulary, multiplied by `scale`."""


class EncoderOps(Protocol[Value]):
    """For models that read a whole sequence at once, and so have no cache."""

    def embed_inputs(self, tokens: Weight, positions: Weight, segments: Weight) -> Value:
        """The sum of each token's rows in the three tables."""

    def layer_norm(self, x: Value, norm: LayerNorm) -> Value: ...

    def activate(self, x: Value, activation: Activation) -> Value: ...

    def full_attention(self, q: Value, k: Value, v: Value, head_size: int) -> Value:
        """Each token sees all of its own sequence. Scores are divided by `sqrt(head_size)`."""

    # The rest are as in Ops.
    def linear(self, x: Value, layer: Linear) -> Value: ...

    def linears(self, x: Value, layers: Sequence[Linear]) -> list[Value]: ...

    def add(self, residual: Value, x: Value, scale: float) -> Value: ...

    def wanted_rows(self, x: Value) -> Value: ...


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_len(self) -> int:
        """The longest sequence that it was trained or scaled for."""

    @property
    def default_len(self) -> int:
        """The context to serve unless the user asks for more."""

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """One for each `paged_attention` call, in order."""

    @property
    def weights(self) -> list[Weight]:
        """Every tensor that it reads, whole."""

    def __call__(self, ops: Ops[Value]) -> Value:
        """Logits for the wanted rows."""
