"""ModernBERT: a pre-norm encoder with rope, a gated MLP, and windows in most layers."""

from dataclasses import dataclass

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.builder import FULL, SLIDING
from stoker.models.encoder import Encoder, EncoderBuilder
from stoker.models.ops import Activation, FullAttention, LayerNorm, Linear, Ops, Value
from stoker.models.rope import Rope, read_rope
from stoker.models.weights_mapper import WeightsMapper
from stoker.protocol.errors import StokerError

_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


@dataclass(frozen=True)
class ModernBertLayer:
    attention_norm: LayerNorm | None  # the first layer has the embedding's
    qkv: Linear
    rope: Rope
    attention: FullAttention
    output: Linear
    mlp_norm: LayerNorm
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, kw_only=True)
class ModernBert(Encoder):
    embedding_norm: LayerNorm
    layers: list[ModernBertLayer]
    activation: Activation
    final_norm: LayerNorm

    def __call__(self, ops: Ops[Value]) -> Value:
        x = ops.layer_norm(ops.embed(self.embedding, 1), self.embedding_norm)
        for layer in self.layers:
            normed = ops.layer_norm(x, layer.attention_norm) if layer.attention_norm else x
            q, k, v = _parts(ops, normed, layer.qkv, 3)
            q, k = ops.rope(q, layer.rope), ops.rope(k, layer.rope)
            attended = ops.full_attention(q, k, v, layer.attention)
            if layer is self.layers[-1]:
                x, attended = ops.wanted_rows(x), ops.wanted_rows(attended)
            x = ops.add(x, ops.linear(attended, layer.output), 1)
            gates, ups = _parts(ops, ops.layer_norm(x, layer.mlp_norm), layer.gate_up, 2)
            hidden = ops.multiply(ops.activate(gates, self.activation), ups)
            x = ops.add(x, ops.linear(hidden, layer.down), 1)
        return ops.layer_norm(x, self.final_norm)


def _parts(ops: Ops[Value], x: Value, fused: Linear, count: int) -> list[Value]:
    sizes = [fused.weight.shape[0] // count] * count
    biases = fused.bias.split(*sizes) if fused.bias else [None] * count
    return ops.linears(x, list(map(Linear, fused.weight.split(*sizes), biases)))


def modernbert(config: Config) -> ModernBert:
    config = config.with_defaults(max_position_embeddings=8192)
    build = EncoderBuilder(config, config.number("norm_eps", 1e-5))
    size, width = build.hidden_size, config.count("intermediate_size")
    period = config.count("global_attn_every_n_layers", 3)
    kinds = [SLIDING if layer % period else FULL for layer in range(build.num_layers)]
    if config.get("layer_types") is not None:
        kinds = config.items("layer_types", build.num_layers, (str,))
    if unknown := set(kinds) - _THETAS.keys():
        raise StokerError(f"layers of type {min(unknown)} are not supported")
    ropes = {kind: _rope(config, kind, build.head_size) for kind in _THETAS}
    radii = {FULL: None, SLIDING: config.count("local_attention", 128) // 2}
    biased, mlp_bias, shifts = map(config.flag, ("attention_bias", "mlp_bias", "norm_bias"))

    def layer(number: int) -> ModernBertLayer:
        name, kind = f"layers.{number}", kinds[number]
        return ModernBertLayer(
            build.norm(f"{name}.attn_norm", shifts) if number else None,
            build.linear(f"{name}.attn.Wqkv", Role.QKV, number, 3 * size, bias=biased),
            ropes[kind],
            FullAttention(build.head_size, build.head_size**-0.5, radii[kind]),
            build.linear(f"{name}.attn.Wo", Role.OUTPUT, number, bias=biased),
            build.norm(f"{name}.mlp_norm", shifts),
            build.linear(f"{name}.mlp.Wi", Role.GATE_UP, number, 2 * width, bias=mlp_bias),
            build.linear(f"{name}.mlp.Wo", Role.DOWN, number, inputs=width, bias=mlp_bias),
        )

    return ModernBert(
        embedding=build.table("tok", config.count("vocab_size")),
        embedding_norm=build.norm("embeddings.norm", shifts),
        layers=[layer(number) for number in range(build.num_layers)],
        activation=build.activation("hidden_activation"),
        final_norm=build.norm("final_norm", shifts),
        weights=build.weights,
        weights_mapper=WeightsMapper(((r"^model\.", ""),)),
        max_len=ropes[FULL].max_len,
        default_len=ropes[FULL].max_len,
    )


def _rope(config: Config, kind: str, head_size: int) -> Rope:
    key, default = _THETAS[kind]
    # transformers 4 wrote null where the local layers have the global ones' base.
    theta = config.with_defaults(**{key: default}).get(key, config.get(_THETAS[FULL][0], default))
    own = config.section("rope_parameters").get(kind)
    return read_rope(config.with_values(rope_theta=theta, rope_parameters=own), head_size)
