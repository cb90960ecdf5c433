"""BERT, and XLM-RoBERTa, which differs in its positions and in its classifier's names."""

from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.checkpoint.tensors import Weight
from stoker.models.encoder import Encoder, EncoderLayer
from stoker.models.ops import Activation, LayerNorm, Linear
from stoker.protocol.errors import StokerError

_MAX_LAYERS = 1024
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def bert(config: Config) -> Encoder:
    return _encoder(config, "pooler.dense", "classifier")


def xlm_roberta(config: Config) -> Encoder:
    encoder = _encoder(config, "classifier.dense", "classifier.out_proj")
    padding_id = config.get("pad_token_id", 1)
    if type(padding_id) is not int or not 0 <= padding_id < encoder.max_len - 1:
        raise StokerError(f"config.json: pad_token_id {padding_id!r} leaves no positions")
    return replace(encoder, padding_id=padding_id)


def _encoder(config: Config, pooler_name: str, scorer_name: str) -> Encoder:
    size, width = config.count("hidden_size"), config.count("intermediate_size")
    num_heads, num_layers = config.count("num_attention_heads"), config.count("num_hidden_layers")
    if size % num_heads:
        raise StokerError("config.json: num_attention_heads must divide hidden_size")
    if num_layers > _MAX_LAYERS:
        raise StokerError(f"config.json: more than {_MAX_LAYERS} layers are not supported")
    if (activation := str(config.get("hidden_act", "gelu"))) not in _ACTIVATIONS:
        raise StokerError(f"the activation {activation!r} is not supported")
    if (kind := config.get("position_embedding_type", "absolute")) != "absolute":
        raise StokerError(f"position embeddings of type {kind!r} are not supported")
    if config.flag("is_decoder"):
        raise StokerError("encoders with is_decoder are not supported")
    eps = config.number("layer_norm_eps", 1e-12)
    weights: list[Weight] = []

    def weight(name: str, *shape: int) -> Weight:
        weights.append(Weight(name, shape))
        return weights[-1]

    def linear(name: str, outputs: int = size, inputs: int = size) -> Linear:
        return Linear(weight(f"{name}.weight", outputs, inputs), weight(f"{name}.bias", outputs))

    def norm(name: str) -> LayerNorm:
        scale, bias = (weight(f"{name}.LayerNorm.{part}", size) for part in ("weight", "bias"))
        return LayerNorm(scale, bias, eps)

    def table(name: str, rows: int) -> Weight:
        return weight(f"embeddings.{name}_embeddings.weight", rows, size)

    def layer(name: str) -> EncoderLayer:
        return EncoderLayer(
            query=linear(f"{name}.attention.self.query"),
            key=linear(f"{name}.attention.self.key"),
            value=linear(f"{name}.attention.self.value"),
            output=linear(f"{name}.attention.output.dense"),
            attention_norm=norm(f"{name}.attention.output"),
            up=linear(f"{name}.intermediate.dense", width, size),
            down=linear(f"{name}.output.dense", size, width),
            mlp_norm=norm(f"{name}.output"),
        )

    classifier = linear(pooler_name), linear(scorer_name, 1)
    weights.clear()  # an embedder need not have those
    return Encoder(
        tokens=table("word", config.count("vocab_size")),
        positions=table("position", config.count("max_position_embeddings", 512)),
        segments=table("token_type", config.count("type_vocab_size", 2)),
        embedding_norm=norm("embeddings"),
        layers=[layer(f"encoder.layer.{index}") for index in range(num_layers)],
        head_size=size // num_heads,
        activation=_ACTIVATIONS[activation],
        weights=weights,
        classifier=classifier,
    )
