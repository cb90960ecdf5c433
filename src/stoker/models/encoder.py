"""The post-norm encoder of BERT and XLM-RoBERTa."""

from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.tensors import Weight
from stoker.models.ops import Activation, EncoderOps, LayerNorm, Linear, Value
from stoker.protocol.arrays import Ints


@dataclass(frozen=True)
class EncoderLayer:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    mlp_norm: LayerNorm


@dataclass(frozen=True)
class Encoder:
    tokens: Weight
    positions: Weight
    segments: Weight
    embedding_norm: LayerNorm
    layers: list[EncoderLayer]
    head_size: int
    activation: Activation
    weights: list[Weight]  # every tensor that it reads
    classifier: tuple[Linear, Linear]  # a cross-encoder's, with tanh between; not in `weights`
    padding_id: int | None = None  # RoBERTa counts positions from just after it

    @property
    def vocab_size(self) -> int:
        return self.tokens.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.tokens.shape[1]

    @property
    def max_len(self) -> int:
        return self.positions.shape[0] - (0 if self.padding_id is None else self.padding_id + 1)

    def position_ids(self, token_ids: Ints) -> Ints:
        if self.padding_id is None:
            return np.arange(len(token_ids), dtype=np.int32)
        is_real = token_ids != self.padding_id
        counts: Ints = np.cumsum(is_real, dtype=np.int32) * is_real
        return counts + np.int32(self.padding_id)

    def __call__(self, ops: EncoderOps[Value]) -> Value:
        """Hidden states for the wanted rows."""
        x = ops.embed_inputs(self.tokens, self.positions, self.segments)
        x = ops.layer_norm(x, self.embedding_norm)
        for layer in self.layers:
            q, k, v = ops.linears(x, [layer.query, layer.key, layer.value])
            attended = ops.full_attention(q, k, v, self.head_size)
            if layer is self.layers[-1]:
                x, attended = ops.wanted_rows(x), ops.wanted_rows(attended)
            x = ops.add(x, ops.linear(attended, layer.output), 1)
            x = ops.layer_norm(x, layer.attention_norm)
            widened = ops.activate(ops.linear(x, layer.up), self.activation)
            x = ops.layer_norm(ops.add(x, ops.linear(widened, layer.down), 1), layer.mlp_norm)
        return x
