"""Qwen3.5, dense and with experts: Gated DeltaNet in most layers, and gated attention between."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from stoker.checkpoint.computed import alternate_runs, columns, exponential, squeezed
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.builder import FULL, GATE_IS_ROUTER, DecoderBuilder
from stoker.models.cache_specs import StateSpec
from stoker.models.decoder import Attention, Decoder, Kept, Mixer, Mlp, WithSharedExpert
from stoker.models.mtp import MtpHead
from stoker.models.ops import Activation, DeltaRule, Linear, Norm, Ops, Value
from stoker.protocol.errors import StokerError

LINEAR = "linear_attention"

_DescribeMlp = Callable[[DecoderBuilder, int], Mlp]
_DescribeProjections = Callable[[DecoderBuilder, int, StateSpec], tuple[Linear, ...]]


@dataclass(frozen=True)
class GatedDeltaNet:
    projections: tuple[Linear, ...]  # qkv, the output's gate, decay and strength
    rule: DeltaRule
    norm: Norm
    output: Linear
    gating: Activation = "silu"

    @property
    def cache(self) -> StateSpec:
        return self.rule.state

    def __call__(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> Value:
        qkv, gate, decay, strength = ops.linears(x, self.projections)
        mixed = ops.head_norm(ops.gated_delta(qkv, decay, strength, self.rule), self.norm)
        return ops.multiply(mixed, ops.activate(gate, self.gating))


def qwen3_5(config: Config) -> Decoder:
    return hybrid_decoder(config, DecoderBuilder.mlp, separate_projections)


def qwen3_5_moe(config: Config) -> Decoder:
    return hybrid_decoder(config, experts_with_shared, separate_projections)


def experts_with_shared(
    build: DecoderBuilder, layer: int, normalizes: bool = True
) -> WithSharedExpert:
    width = build.config.count("shared_expert_intermediate_size")
    return WithSharedExpert(
        replace(build.experts(layer, "moe_intermediate_size"), normalizes=normalizes),
        build.named_mlp(layer, "mlp.shared_expert", width),
        build.linear(layer, "mlp.shared_expert_gate", Role.OTHER, 1),
    )


def hybrid_builder(config: Config, *renames: tuple[str, str]) -> DecoderBuilder:
    # Its rope has three axes, which are equal for text.
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    return DecoderBuilder(config, norms_add_one=True, renames=(GATE_IS_ROUTER, *renames))


def hybrid_decoder(config: Config, mlp: _DescribeMlp, projections: _DescribeProjections) -> Decoder:
    build = hybrid_builder(config)
    build.rope_over_images([11, 11, 10])
    period = build.config.count("full_attention_interval", 4)
    kinds = build.layer_types(lambda layer: LINEAR if (layer + 1) % period else FULL, LINEAR)

    def mixer(layer: int) -> Mixer:
        if kinds[layer] == FULL:
            return gated_attention(build, layer)
        return delta_net(build, layer, projections)

    decoder = build.decoder(mixer, partial(mlp, build))
    return replace(decoder, describe_mtp=partial(_mtp_head, config, mlp))


def _mtp_head(config: Config, mlp: _DescribeMlp, model: Decoder) -> Decoder:
    if config.get("mtp_num_hidden_layers", 1) != 1 or config.flag("mtp_use_dedicated_embeddings"):
        raise StokerError("only a head of one layer, with the model's embedding, is supported")
    number = model.num_layers
    build = hybrid_builder(
        config, (r"^(model\.)?mtp\.", "mtp."), (r"^mtp\.layers\.0\.", f"model.layers.{number}.")
    )
    size = build.hidden_size
    both = build.weight("mtp.fc.weight", size, 2 * size)
    return MtpHead(
        embedding=model.embedding,
        head=model.head,
        token_norm=build.norm("mtp.pre_fc_norm_embedding"),
        token_projection=Linear(columns(both, 0, size)),
        hidden_norm=build.norm("mtp.pre_fc_norm_hidden"),
        hidden_projection=Linear(columns(both, size, 2 * size)),
        layers=[build.layer(number, gated_attention(build, number), mlp(build, number))],
        final_norm=build.norm("mtp.norm"),
        weights=build.weights,
        weights_mapper=build.mapper,
        max_len=model.max_len,
        default_len=model.default_len,
    )


def gated_attention(build: DecoderBuilder, layer: int) -> Attention:
    bias, size = build.config.flag("attention_bias"), build.head_size
    both = build.linear(layer, "self_attn.q_proj", Role.QKV, 2 * build.query_size, bias=bias)
    query, gate = (
        Linear(
            alternate_runs(both.weight, size, half),
            alternate_runs(both.bias, size, half) if both.bias else None,
        )
        for half in range(2)
    )
    qkv = [query, *(build.projection(layer, part, bias) for part in "kv")]
    return replace(build.attention(layer, qkv=qkv, output_bias=bias, head_norms=True), gate=gate)


def separate_projections(build: DecoderBuilder, layer: int, state: StateSpec) -> tuple[Linear, ...]:
    heads = state.num_value_heads
    sizes = {"qkv": state.channels, "z": heads * state.value_size, "a": heads, "b": heads}
    return tuple(
        build.linear(layer, f"linear_attn.in_proj_{part}", Role.QKV, size)
        for part, size in sizes.items()
    )


def delta_net(
    build: DecoderBuilder, layer: int, projections: _DescribeProjections
) -> GatedDeltaNet:
    name = f"model.layers.{layer}.linear_attn"
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    state = StateSpec(*(build.config.count(f"linear_{key}") for key in keys))
    heads, width = state.num_value_heads, state.num_value_heads * state.value_size
    if heads % state.num_key_heads:
        raise StokerError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    return GatedDeltaNet(
        projections(build, layer, state),
        DeltaRule(
            state,
            squeezed(build.weight(f"{name}.conv1d.weight", state.channels, 1, state.taps)),
            exponential(build.weight(f"{name}.A_log", heads)),
            build.weight(f"{name}.dt_bias", heads),
        ),
        Norm(build.weight(f"{name}.norm.weight", state.value_size), build.eps),  # stored whole
        build.linear(layer, "linear_attn.out_proj", Role.OUTPUT, build.hidden_size, width),
    )
