"""Gemma 4: Gemma 3 with wider global heads, and optionally shared caches, an embedding for each
layer, and experts beside the MLP."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from stoker.checkpoint.computed import constant, mapped
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.builder import FULL, SLIDING, DecoderBuilder
from stoker.models.decoder import Attention, Decoder, Kept, Layer
from stoker.models.gemma3 import DEFAULTS, GemmaLayer, gemma_layer, with_gemma_scales
from stoker.models.image_inputs import ImageInputs, takes_images
from stoker.models.ops import GELU_TANH, Experts, Linear, Norm, Ops, Value
from stoker.models.weights_mapper import EMBEDDING
from stoker.protocol.errors import StokerError

_RENAMES = (
    (r"^(?=per_layer_)", "model."),
    (r"\.(?<=\d\.)experts\.", ".mlp.experts."),
    (r"\.router\.proj\.", ".mlp.router."),
)
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class _LayerInputs:
    """For each token, a short vector for each layer, side by side."""

    table: Weight
    embedding: Weight
    projection: Linear
    norm: Norm
    images: ImageInputs | None

    def __call__(self, ops: Ops[Value], layer: int, kept: Kept[Value]) -> Value:
        size = self.norm.weight.size
        if self not in kept:
            # The projection's factor of 1 / sqrt(hidden size) undoes the embedding's scale.
            x = ops.embed(self.embedding, 1)
            x = self.images.embed(ops, x, self.images.width**-0.5) if self.images else x
            projected = ops.linear(x, self.projection)
            own = ops.embed(self.table, (size / 2) ** 0.5)
            kept[self] = [ops.add(own, ops.head_norm(projected, self.norm), 2**-0.5)]
        return ops.columns(kept[self][0], layer * size, (layer + 1) * size)


@dataclass(frozen=True)
class _InputMixing:
    inputs: _LayerInputs
    layer: int
    gate: Linear
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class _Routed:
    experts: Experts
    router_norm: Norm
    before: Norm
    after: Norm
    after_dense: Norm


@dataclass(frozen=True, kw_only=True)
class _Layer(GemmaLayer):
    scalar: Weight
    own_input: _InputMixing | None
    routed: _Routed | None

    def mix(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> list[Value]:
        inputs = [own.inputs(ops, own.layer, kept)] if (own := self.own_input) else []
        return super().mix(ops, x, kept) + inputs

    def finish(self, ops: Ops[Value], x: Value, mixed: list[Value]) -> Value:
        x = super().finish(ops, x, mixed)
        if own := self.own_input:
            gated = ops.multiply(ops.activate(ops.linear(x, own.gate), "gelu_tanh"), mixed[1])
            x = ops.add(x, ops.rms_norm(ops.linear(gated, own.projection), own.norm), 1)
        return ops.scale(x, self.scalar)

    def feed_forward(self, ops: Ops[Value], x: Value) -> Value:
        dense = super().feed_forward(ops, x)
        if not (routed := self.routed):
            return dense
        inputs = ops.rms_norm(x, routed.before), ops.rms_norm(x, routed.router_norm)
        sparse = ops.rms_norm(ops.experts(*inputs, routed.experts), routed.after)
        return ops.add(ops.rms_norm(dense, routed.after_dense), sparse, 1)


def gemma4(config: Config, looking_ahead: Collection[str] = (SLIDING,)) -> Decoder:
    """In the kinds of layer in `looking_ahead`, the larger models see each image whole."""
    config = config.with_defaults(**DEFAULTS | {"vocab_size": 262_144, "num_hidden_layers": 30})
    if config.get("use_bidirectional_attention") == "all":
        raise StokerError("Gemma 4 with bidirectional attention is not supported")
    build = DecoderBuilder(
        config.with_values(rope_parameters=_rope(config, SLIDING)), renames=_RENAMES
    )
    if build.gating != GELU_TANH:
        raise StokerError("Gemma 4 is supported only with the activation gelu_pytorch_tanh")
    kinds = [*build.layer_types(lambda layer: SLIDING if (layer + 1) % 6 else FULL)[:-1], FULL]
    images = _image_inputs(build)
    if not images or config.get("use_bidirectional_attention") != "vision":
        looking_ahead = ()
    attentions = _attentions(build, config, kinds, looking_ahead)
    inputs = _layer_inputs(build, images)

    def layer(number: int) -> Layer:
        name, attention = f"model.layers.{number}", attentions[number]
        is_wide = len(attention.projections) == 1 and config.flag("use_double_wide_mlp")
        mlp = build.named_mlp(number, "mlp", config.count("intermediate_size") * (1 + is_wide))
        return _Layer(
            **vars(gemma_layer(build, number, attention, mlp)),
            scalar=build.weight(f"{name}.layer_scalar", 1),
            own_input=_input_mixing(build, number, inputs) if inputs else None,
            routed=_routed(build, number) if config.flag("enable_moe_block") else None,
        )

    return with_gemma_scales(replace(build.stack(layer), images=images), config)


def gemma4_unified(config: Config) -> Decoder:
    """The same text model, in checkpoints that have no encoders for images and sound."""
    config = config.with_defaults(
        max_position_embeddings=262_144, sliding_window=1024, use_bidirectional_attention="vision"
    )
    config = config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    return gemma4(config, (SLIDING, FULL))


def _image_inputs(build: DecoderBuilder) -> ImageInputs | None:
    """An image token has the padding token's embeddings for each layer."""
    if not takes_images(build.config):
        return None
    token = build.config.get("pad_token_id", 0)
    if type(token) is not int or not 0 <= token < build.config.count("vocab_size"):
        raise StokerError(f"config.json: pad_token_id must be a token's id, not {token!r}")
    return ImageInputs(build.hidden_size, stand_in_token=token)


def _rope(config: Config, kind: str) -> Any:
    return config.section("rope_parameters").get(kind, _ROPES[kind])


def _attentions(
    build: DecoderBuilder, config: Config, kinds: list[str], looking_ahead: Collection[str]
) -> list[Attention]:
    num_borrowing = (
        config.count("num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0
    )
    num_owning = max(len(kinds) - num_borrowing, 0)
    lenders = {kind: layer for layer, kind in enumerate(kinds[:num_owning])}
    if set(kinds) - lenders.keys():
        raise StokerError("config.json: num_kv_shared_layers leaves a layer with no cache to share")
    bias = config.flag("attention_bias")
    builders: dict[str, DecoderBuilder] = {}  # by settings, so that like layers share one rope
    attentions: list[Attention] = []
    for layer, kind in enumerate(kinds):
        settings = _head_settings(config, layer, kind)
        own = builders.setdefault(repr(settings), build.variant(config.with_values(**settings)))
        has_values = kind == SLIDING or not config.flag("attention_k_eq_v")
        parts = "q" if layer >= num_owning else "qkv" if has_values else "qk"
        qkv = [own.projection(layer, part, bias) for part in parts]
        attention = own.attention(
            layer,
            qkv=[*qkv, qkv[1]] if parts == "qk" else qkv,
            output_bias=bias,
            window=config.count("sliding_window", 512) if kind == SLIDING else None,
            head_norms=True,
            looks_ahead=kind in looking_ahead,
        )
        attentions.append(
            replace(
                attention,
                cache=attentions[lenders[kind]].cache if parts == "q" else attention.cache,
                scale=1,
                value_norm=Norm(constant(own.head_size, 1), own.eps),
                lends_cache=layer == lenders[kind] and kind in kinds[num_owning:],
            )
        )
    return attentions


def _head_settings(config: Config, layer: int, kind: str) -> dict[str, Any]:
    settings = {"rope_parameters": _rope(config, kind)}
    if config.get("per_layer_config") is not None:
        listed = config.section("per_layer_config")
        own = next((key for key in listed.values if key.lstrip("0") == str(layer or "")), "none")
        if unknown := listed.section(own).values.keys() - {"head_dim", "num_key_value_heads"}:
            raise StokerError(f"config.json: {min(unknown)} cannot differ from layer to layer")
        settings |= listed.section(own).values
    elif kind == FULL:
        settings["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            settings["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return settings


def _layer_inputs(build: DecoderBuilder, images: ImageInputs | None) -> _LayerInputs | None:
    config = build.config.with_defaults(hidden_size_per_layer_input=256)
    if not config.get("hidden_size_per_layer_input"):
        return None
    size, vocab_size = config.count("hidden_size_per_layer_input"), config.count("vocab_size")
    num_rows = config.count("vocab_size_per_layer_input", 262_144)
    if num_rows < vocab_size:
        raise StokerError("config.json: vocab_size_per_layer_input is less than vocab_size")
    width = build.num_layers * size
    return _LayerInputs(
        build.weight("model.embed_tokens_per_layer.weight", num_rows, width, role=Role.EMBEDDING),
        Weight(EMBEDDING, (vocab_size, build.hidden_size), role=Role.EMBEDDING),
        Linear(build.weight("model.per_layer_model_projection.weight", width, build.hidden_size)),
        build.norm("model.per_layer_projection_norm", size),
        images,
    )


def _input_mixing(build: DecoderBuilder, layer: int, inputs: _LayerInputs) -> _InputMixing:
    name, size = f"model.layers.{layer}", inputs.norm.weight.size
    return _InputMixing(
        inputs,
        layer,
        build.linear(layer, "per_layer_input_gate", Role.OTHER, size),
        build.linear(layer, "per_layer_projection", Role.OTHER, build.hidden_size, size),
        build.norm(f"{name}.post_per_layer_input_norm"),
    )


def _routed(build: DecoderBuilder, layer: int) -> _Routed:
    name, size = f"model.layers.{layer}", build.hidden_size
    experts = build.experts(layer, "moe_intermediate_size")
    scales = build.weight(f"{name}.router.per_expert_scale", len(experts.mlps))
    gain = build.weight(f"{name}.router.scale", size)
    return _Routed(
        replace(experts, scales=scales),
        Norm(mapped(gain, "scaled", lambda values: values * size**-0.5), build.eps),
        before=build.norm(f"{name}.pre_feedforward_layernorm_2"),
        after=build.norm(f"{name}.post_feedforward_layernorm_2"),
        after_dense=build.norm(f"{name}.post_feedforward_layernorm_1"),
    )
