"""The pre-norm decoder that the families share."""

from dataclasses import dataclass

from stoker.checkpoint.tensors import Weight
from stoker.core.backend import CacheSpec
from stoker.models.ops import Linear, Norm, Ops, Value
from stoker.models.rope import Rope


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    cache: CacheSpec
    scale: float
    rope: Rope | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def attend(self, ops: Ops[Value], x: Value) -> Value:
        """Everything before the output projection."""
        q, k, v = ops.linears(x, [self.query, self.key, self.value])
        if self.query_norm and self.key_norm:
            q, k = ops.head_norm(q, self.query_norm), ops.head_norm(k, self.key_norm)
        if self.rope:
            q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        return ops.paged_attention(q, k, v, self.cache, self.scale)


@dataclass(frozen=True)
class GatedMlp:
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.gated_mlp(x, self.gate, self.up, self.down)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMlp


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: list[Layer]
    final_norm: Norm
    head: Weight
    weights: list[Weight]
    max_len: int
    default_len: int
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def vocab_size(self) -> int:
        return self.head.shape[0]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.attention.cache for layer in self.layers]

    def __call__(self, ops: Ops[Value]) -> Value:
        x = ops.embed(self.embedding, self.embedding_scale)
        for layer in self.layers:
            attended = layer.attention.attend(ops, ops.rms_norm(x, layer.attention_norm))
            if layer is self.layers[-1]:
                # Once the last keys and values are cached, other rows affect nothing.
                x, attended = ops.wanted_rows(x), ops.wanted_rows(attended)
            x = ops.add(x, ops.linear(attended, layer.attention.output), self.residual_scale)
            x = ops.add(x, layer.mlp(ops, ops.rms_norm(x, layer.mlp_norm)), self.residual_scale)
        return ops.logits(ops.rms_norm(x, self.final_norm), self.head, self.logit_scale)
