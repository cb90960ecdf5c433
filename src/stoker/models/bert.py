"""BERT, and XLM-RoBERTa, which differs in its positions and in its classifier's names."""

from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.encoder import Encoder, EncoderLayer
from stoker.models.ops import Activation, LayerNorm, Linear
from stoker.models.weights_mapper import WeightsMapper
from stoker.protocol.errors import StokerError

_MAX_LAYERS = 1024
_RENAMES = (
    (r"^(bert|roberta)\.", ""),  # a model that was saved with a head has a prefix
    # The first BERT checkpoints kept TensorFlow's names.
    (r"Norm\.gamma", "Norm.weight"),
    (r"Norm\.beta", "Norm.bias"),
)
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
    max_len = encoder.max_len - padding_id - 1
    return replace(encoder, padding_id=padding_id, max_len=max_len, default_len=max_len)


def _encoder(config: Config, pooler_name: str, classifier_name: str) -> Encoder:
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

    def weight(name: str, *shape: int, role: Role = Role.OTHER, layer: int = 0) -> Weight:
        weights.append(Weight(name, shape, role=role, layer=layer))
        return weights[-1]

    def linear(name: str, outputs: int, inputs: int, role: Role, layer: int = 0) -> Linear:
        matrix = weight(f"{name}.weight", outputs, inputs, role=role, layer=layer)
        return Linear(matrix, weight(f"{name}.bias", outputs))

    def norm(name: str) -> LayerNorm:
        scale, bias = (weight(f"{name}.LayerNorm.{part}", size) for part in ("weight", "bias"))
        return LayerNorm(scale, bias, eps)

    def table(name: str, rows: int) -> Weight:
        return weight(f"embeddings.{name}_embeddings.weight", rows, size, role=Role.EMBEDDING)

    def layer(number: int) -> EncoderLayer:
        name = f"encoder.layer.{number}"
        return EncoderLayer(
            query=linear(f"{name}.attention.self.query", size, size, Role.QKV, number),
            key=linear(f"{name}.attention.self.key", size, size, Role.QKV, number),
            value=linear(f"{name}.attention.self.value", size, size, Role.QKV, number),
            output=linear(f"{name}.attention.output.dense", size, size, Role.OUTPUT, number),
            attention_norm=norm(f"{name}.attention.output"),
            up=linear(f"{name}.intermediate.dense", width, size, Role.GATE_UP, number),
            down=linear(f"{name}.output.dense", size, width, Role.DOWN, number),
            mlp_norm=norm(f"{name}.output"),
        )

    pooler = linear(pooler_name, size, size, Role.OTHER)
    classifier = pooler, linear(classifier_name, 1, size, Role.OTHER)
    weights.clear()  # an embedder need not have those
    max_len = config.count("max_position_embeddings", 512)
    return Encoder(
        embedding=table("word", config.count("vocab_size")),
        positions=table("position", max_len),
        segments=table("token_type", config.count("type_vocab_size", 2)),
        embedding_norm=norm("embeddings"),
        layers=[layer(number) for number in range(num_layers)],
        head_size=size // num_heads,
        activation=_ACTIVATIONS[activation],
        weights=weights,
        weights_mapper=WeightsMapper(_RENAMES),
        max_len=max_len,
        default_len=max_len,
        classifier=classifier,
    )
