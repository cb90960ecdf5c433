"""The post-norm encoder of BERT and XLM-RoBERTa."""

from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.weights import Weight
from stoker.models.ops import Activation, LayerNorm, Linear, Model, Ops, Value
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


@dataclass(frozen=True, kw_only=True)
class Encoder(Model):
    is_encoder = True

    positions: Weight
    segments: Weight
    embedding_norm: LayerNorm
    layers: list[EncoderLayer]
    head_size: int
    activation: Activation
    classifier: tuple[Linear, Linear]  # a cross-encoder's, with tanh between; not in `weights`
    padding_id: int | None = None  # RoBERTa counts positions from just after it

    def position_ids(self, token_ids: Ints, positions: Ints) -> Ints:
        """RoBERTa does not count a padding token, and gives it the position `padding_id`."""
        if self.padding_id is None:
            return positions
        is_real = token_ids != self.padding_id
        counts = np.cumsum(is_real, dtype=np.int32)
        in_earlier_sequences = (counts - is_real)[np.arange(len(positions)) - positions]
        ids: Ints = (counts - in_earlier_sequences) * is_real + np.int32(self.padding_id)
        return ids

    def __call__(self, ops: Ops[Value]) -> Value:
        x = ops.embed_inputs(self.embedding, self.positions, self.segments)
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
