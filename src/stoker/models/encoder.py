"""The post-norm encoder of BERT and XLM-RoBERTa."""

from dataclasses import dataclass, field

import numpy as np

from stoker.checkpoint.weights import Weight
from stoker.models.cache_specs import CacheSpec, StateSpec
from stoker.models.ops import Activation, LayerNorm, Linear, Ops, Value
from stoker.models.weights_mapper import WeightsMapper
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
    weights_mapper: WeightsMapper
    classifier: tuple[Linear, Linear]  # a cross-encoder's, with tanh between; not in `weights`
    padding_id: int | None = None  # RoBERTa counts positions from just after it
    cache_specs: list[CacheSpec] = field(default_factory=list)
    state_specs: list[StateSpec] = field(default_factory=list)

    is_encoder = True
    has_experts = overflows_float16 = False

    @property
    def vocab_size(self) -> int:
        return self.tokens.shape[0]

    @property
    def output_size(self) -> int:
        return self.tokens.shape[1]

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def max_len(self) -> int:
        return self.positions.shape[0] - (0 if self.padding_id is None else self.padding_id + 1)

    @property
    def default_len(self) -> int:
        return self.max_len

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
