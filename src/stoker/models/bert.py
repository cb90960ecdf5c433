"""BERT, and the post-norm encoders that differ from it in their positions and their names."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Computed, Role, Weight
from stoker.models.encoder import Encoder, EncoderBuilder
from stoker.models.ops import FullAttention, LayerNorm, Linear, Ops, PlainMlp, Value
from stoker.models.weights_mapper import Renames, WeightsMapper
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.errors import StokerError

_RENAMES = (
    (r"^(bert|roberta|distilbert|mpnet)\.", ""),  # a model that was saved with a head has a prefix
    # The first BERT checkpoints kept TensorFlow's names.
    (r"Norm\.gamma", "Norm.weight"),
    (r"Norm\.beta", "Norm.bias"),
)
_PARTS = {"q": "query", "k": "key", "v": "value"}
_DISTILBERT_RENAMES = (
    (r"^transformer\.", "encoder."),
    *((rf"\.{short}_lin\.", f".self.{part}.") for short, part in _PARTS.items()),
    (r"\.out_lin\.", ".output.dense."),
    (r"\.sa_layer_norm\.", ".attention.output.LayerNorm."),
    (r"\.ffn\.lin1\.", ".intermediate.dense."),
    (r"\.ffn\.lin2\.", ".output.dense."),
    (r"\.output_layer_norm\.", ".output.LayerNorm."),
)
_MPNET_RENAMES = (
    *((rf"\.attn\.{short}\.", f".self.{part}.") for short, part in _PARTS.items()),
    (r"\.attn\.o\.", ".output.dense."),
    (r"\.attention\.LayerNorm\.", ".attention.output.LayerNorm."),
)
# The distance at which each of MPNet's buckets begins. Those for later keys follow the 16th.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


@dataclass(frozen=True)
class BertLayer:
    projections: tuple[Linear, ...]
    output: Linear
    attention_norm: LayerNorm
    mlp: PlainMlp
    mlp_norm: LayerNorm


@dataclass(frozen=True, kw_only=True)
class Bert(Encoder):
    positions: Weight
    embedding_norm: LayerNorm
    layers: list[BertLayer]
    attention: FullAttention
    padding_id: int | None = None  # RoBERTa counts positions from just after it
    begins_in_floats: bool = False  # its first queries, keys and values are never quantised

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
            if self.begins_in_floats and layer is self.layers[0]:
                q, k, v = (ops.float_linear(x, each) for each in layer.projections)
            else:
                q, k, v = ops.linears(x, layer.projections)
            attended = ops.full_attention(q, k, v, self.attention)
            if layer is self.layers[-1]:
                x, attended = ops.wanted_rows(x), ops.wanted_rows(attended)
            x = ops.add(x, ops.linear(attended, layer.output), 1)
            x = ops.layer_norm(x, layer.attention_norm)
            x = ops.layer_norm(ops.add(x, ops.plain_mlp(x, layer.mlp), 1), layer.mlp_norm)
        return x


def bert(config: Config) -> Bert:
    return _encoder(config, config.count("type_vocab_size", 2))


def roberta(config: Config) -> Bert:
    """XLM-RoBERTa too."""
    encoder = _encoder(config, config.count("type_vocab_size", 2))
    return _counting_past(config.get("pad_token_id", 1), encoder)


def distilbert(config: Config) -> Bert:
    keys = {"hidden_size": "dim", "intermediate_size": "hidden_dim"}
    keys |= {"num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    sizes = {ours: config.count(theirs) for ours, theirs in keys.items()}
    config = config.with_values(**sizes, hidden_act=config.get("activation"), layer_norm_eps=None)
    return _encoder(config, 0, _DISTILBERT_RENAMES)


def mpnet(config: Config) -> Bert:
    encoder = _counting_past(1, _encoder(config, 0, _MPNET_RENAMES))
    shape = config.count("relative_attention_num_buckets", 32), config.count("num_attention_heads")
    stored = Weight("encoder.relative_attention_bias.weight", shape)
    if shape[0] < 2 * len(_BUCKET_STARTS):
        raise StokerError("config.json: relative_attention_num_buckets must be at least 32")
    offsets = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)
    buckets = np.searchsorted(_BUCKET_STARTS, abs(offsets), "right") - 1
    buckets += len(_BUCKET_STARTS) * (offsets > 0)

    def compute(read: Callable[[Weight], Floats], start: int, count: int) -> Floats:
        return np.ascontiguousarray(read(stored)[buckets].T[start : start + count])

    bias = Computed(f"{stored.name} (by offset)", (shape[1], len(offsets)), compute=compute)
    attention = replace(encoder.attention, bias=bias)
    weights = [*encoder.weights, stored]
    # In all-mpnet-base-v2, rounding that one product does more harm than rounding all the others.
    return replace(encoder, attention=attention, weights=weights, begins_in_floats=True)


def _counting_past(padding_id: object, encoder: Bert) -> Bert:
    if type(padding_id) is not int or not 0 <= padding_id < encoder.max_len - 1:
        raise StokerError(f"config.json: pad_token_id {padding_id!r} leaves no positions")
    max_len = encoder.max_len - padding_id - 1
    return replace(encoder, padding_id=padding_id, max_len=max_len, default_len=max_len)


def _encoder(config: Config, num_segments: int, renames: Renames = ()) -> Bert:
    if (kind := config.get("position_embedding_type", "absolute")) != "absolute":
        raise StokerError(f"position embeddings of type {kind!r} are not supported")
    if config.flag("is_decoder"):
        raise StokerError("encoders with is_decoder are not supported")
    build = EncoderBuilder(config, config.number("layer_norm_eps", 1e-12))
    width, activation = config.count("intermediate_size"), build.activation("hidden_act")

    def layer(number: int) -> BertLayer:
        name = f"encoder.layer.{number}"
        parts = (f"{name}.attention.self.{part}" for part in _PARTS.values())
        return BertLayer(
            tuple(build.linear(part, Role.QKV, number) for part in parts),
            build.linear(f"{name}.attention.output.dense", Role.OUTPUT, number),
            build.norm(f"{name}.attention.output.LayerNorm"),
            PlainMlp(
                build.linear(f"{name}.intermediate.dense", Role.GATE_UP, number, outputs=width),
                activation,
                build.linear(f"{name}.output.dense", Role.DOWN, number, inputs=width),
            ),
            build.norm(f"{name}.output.LayerNorm"),
        )

    max_len = config.count("max_position_embeddings", 512)
    return Bert(
        embedding=build.table("word", config.count("vocab_size")),
        positions=build.table("position", max_len),
        segments=build.table("token_type", num_segments) if num_segments else None,
        embedding_norm=build.norm("embeddings.LayerNorm"),
        layers=[layer(number) for number in range(build.num_layers)],
        attention=FullAttention(build.head_size, build.head_size**-0.5),
        weights=build.weights,
        weights_mapper=WeightsMapper((*_RENAMES, *renames)),
        max_len=max_len,
        default_len=max_len,
    )
