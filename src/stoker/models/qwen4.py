"""Qwen4: Qwen3.5's mixers on a residual of several streams, with sparse attention.

Those with experts may also look up n-grams in some layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role
from stoker.models.builder import FULL, DecoderBuilder
from stoker.models.cache_specs import StateSpec
from stoker.models.decoder import Attention, Decoder, Kept, Layer, Mixer, Mlp
from stoker.models.hyper_connections import HyperConnection, hyper_connection
from stoker.models.ngram_memory import NgramMemory, ShardedTables, ngram_memory
from stoker.models.ops import Indexer, Linear, Ops, Value
from stoker.models.qwen3_5 import (
    LINEAR,
    delta_net,
    experts_with_shared,
    gated_attention,
    hybrid_builder,
    separate_projections,
)
from stoker.protocol.errors import StokerError

_INDEXED = ("indexed_attention", "qwen_sparse_attention")  # the same as FULL here
_DEFAULTS = {
    "partial_rotary_factor": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_LEAST_BLOCK = 16  # tokens in any back end's KV block, which must be whole groups of keys


@dataclass(frozen=True, kw_only=True)
class HyperLayer(Layer):
    """Its two norms are its connections'."""

    mixer_connection: HyperConnection
    mlp_connection: HyperConnection
    memory: NgramMemory | None

    def mix(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> list[Value]:
        recalled = [ops.add(self.memory(ops, x), x, 1)] if self.memory else []
        inputs, gates = self.mixer_connection.read(ops, recalled[0] if recalled else x)
        return [self.mixer(ops, inputs, kept), gates, *recalled]

    def finish(self, ops: Ops[Value], x: Value, mixed: list[Value]) -> Value:
        output = ops.linear(mixed[0], self.mixer.output)
        x = self.mixer_connection.write(ops, mixed[2] if self.memory else x, output, mixed[1])
        inputs, gates = self.mlp_connection.read(ops, x)
        return self.mlp_connection.write(ops, x, self.mlp(ops, inputs), gates)


@dataclass(frozen=True, kw_only=True)
class HyperDecoder(Decoder):
    layers: list[HyperLayer]
    last_connection: HyperConnection  # its norm is the final one

    @property
    def state_specs(self) -> list[StateSpec]:
        memories = (layer.memory for layer in self.layers if layer.memory)
        return [*super().state_specs, *(memory.convolution.state for memory in memories)]

    def __call__(self, ops: Ops[Value]) -> Value:
        x = ops.join([ops.embed(self.embedding, 1)] * self.last_connection.norm.num_groups, 1)
        (x,) = self.last_connection.read(ops, self.run_layers(ops, x, keeps_all_rows=False))
        return ops.logits(x, self.head, 1, None) if self.head else x


def qwen4(config: Config) -> Decoder:
    config = config.with_defaults(indexer_n_heads=16, **_DEFAULTS)
    return _decoder(config.with_values(ple_layer_ids=[]), DecoderBuilder.mlp)


def qwen4_moe(config: Config) -> Decoder:
    def mlp(build: DecoderBuilder, layer: int) -> Mlp:
        return experts_with_shared(build, layer, config.flag("norm_topk_prob", True))

    return _decoder(config.with_defaults(indexer_n_heads=4, **_DEFAULTS), mlp)


def _decoder(config: Config, mlp: Callable[[DecoderBuilder, int], Mlp]) -> Decoder:
    if isinstance(listed := config.get("layer_types"), list):
        config = config.with_values(layer_types=[FULL if k in _INDEXED else k for k in listed])
    build = hybrid_builder(config, (r"^(?=hyper_connection_mixer\.)", "model."))
    period = config.count("full_attention_interval", 4)
    kinds = build.layer_types(lambda layer: LINEAR if (layer + 1) % period else FULL, LINEAR)
    gating, recalling = config.get("output_gate_type", "silu"), config.get("ple_layer_ids", [])
    if gating not in ("silu", "sigmoid"):
        raise StokerError(f"the output gate {gating!r} is not supported")
    if not isinstance(recalling, list) or config.count("hc_count", 4) < 2:
        raise StokerError("config.json: ple_layer_ids must be a list, and hc_count at least 2")

    def mixer(layer: int) -> Mixer:
        if kinds[layer] == FULL:
            return _sparse_attention(build, layer)
        return replace(delta_net(build, layer, separate_projections), gating=gating)

    def layer(number: int) -> HyperLayer:
        first, second = (
            hyper_connection(build, f"model.layers.{number}.{part}_hyper_connection")
            for part in ("attn", "mlp")
        )
        return HyperLayer(
            *(first.norm.norm, mixer(number), second.norm.norm, mlp(build, number)),
            mixer_connection=first,
            mlp_connection=second,
            memory=ngram_memory(build, number) if number + 1 in recalling else None,
        )

    last = hyper_connection(build, "model.hyper_connection_mixer", injects=False)
    plain = build.stack(layer, last.norm.norm)
    plain = replace(plain, weights_mapper=ShardedTables(**vars(plain.weights_mapper)))
    return HyperDecoder(**vars(plain), last_connection=last)


def _sparse_attention(build: DecoderBuilder, layer: int) -> Attention:
    config, name = build.config, f"model.layers.{layer}.self_attn.indexer"
    heads, size, budget, group = (
        config.count(f"indexer_{key}")
        for key in ("n_heads", "head_dim", "budget", "compress_ratio")
    )
    if (
        config.count("indexer_kv_heads", 1) > 1
        or budget % group
        or _LEAST_BLOCK % group
        or size < build.rope.rotary_size
    ):
        raise StokerError(
            f"config.json: the indexer must have one key head with room for the rope, and "
            f"indexer_compress_ratio must divide indexer_budget and {_LEAST_BLOCK}"
        )
    both = build.linear(layer, "self_attn.indexer.index_qk_proj", Role.QKV, (heads + 1) * size)
    query, key = map(Linear, both.weight.split(heads * size, size))
    norms = build.norm(f"{name}.q_layernorm", size), build.norm(f"{name}.k_layernorm", size)
    dense = gated_attention(build, layer)
    return replace(
        dense,
        cache=replace(dense.cache, index_size=size),
        indexer=Indexer(query, key, *norms, build.rope_of(size), group, budget // group),
    )
