"""The pre-norm decoder that the families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from stoker.checkpoint.weights import Weight
from stoker.models.cache_specs import CacheSpec, StateSpec
from stoker.models.image_inputs import ImageInputs
from stoker.models.ops import HiddenStateOps, Indexer, Linear, Model, Norm, Ops, Value
from stoker.models.rope import Rope

# What a layer leaves for later ones, under the object that describes it.
Kept = dict[object, list[Value]]


class Mixer(Protocol):
    """The part of a layer through which tokens see each other."""

    @property
    def cache(self) -> CacheSpec | StateSpec: ...

    @property
    def output(self) -> Linear: ...

    def __call__(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> Value:
        """Everything before the output projection."""


class Mlp(Protocol):
    def __call__(self, ops: Ops[Value], x: Value) -> Value: ...


@dataclass(frozen=True)
class Attention:
    projections: tuple[Linear, ...]  # query, key and value; the query alone, on a borrowed cache
    output: Linear
    cache: CacheSpec
    scale: float
    rope: Rope | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Weight | None = None
    gate: Linear | None = None  # its sigmoid multiplies the result
    lends_cache: bool = False
    query_gain: tuple[float, int] | None = None  # the arguments of `Ops.position_gain`
    indexer: Indexer | None = None

    def __call__(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> Value:
        indexing = [self.indexer.query, self.indexer.key] if self.indexer else []
        q, *kv = ops.linears(x, [*self.projections, *([self.gate] if self.gate else []), *indexing])
        index = [kv.pop() for _ in indexing][::-1]
        gate = kv.pop() if self.gate else None
        if self.query_gain:
            q = ops.multiply(q, ops.position_gain(*self.query_gain))
        q = self._prepared(ops, q, self.query_norm)
        if kv:
            kv[0] = self._prepared(ops, kv[0], self.key_norm)
            kv[1] = ops.head_norm(kv[1], self.value_norm) if self.value_norm else kv[1]
        if self.lends_cache:
            kept[self.cache] = kv
        k, v = kv or kept[self.cache]
        if self.indexer:
            attended = ops.sparse_attention([q, k, v], index, self.cache, self.scale, self.indexer)
        else:
            attended = self.attend(ops, q, k, v)
        return attended if gate is None else ops.multiply(attended, ops.activate(gate, "sigmoid"))

    def attend(self, ops: Ops[Value], q: Value, k: Value, v: Value) -> Value:
        return ops.paged_attention(q, k, v, self.cache, self.scale, self.sinks)

    def _prepared(self, ops: Ops[Value], heads: Value, norm: Norm | None) -> Value:
        heads = ops.head_norm(heads, norm) if norm else heads
        return ops.rope(heads, self.rope) if self.rope else heads


@dataclass(frozen=True)
class GroupNorm:
    """An RMS norm of each of some equal runs of columns, which have weights of their own."""

    norm: Norm  # as wide as all of them
    num_groups: int

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        if self.num_groups == 1:
            return ops.rms_norm(x, self.norm)
        weight, size = self.norm.weight, self.norm.weight.size // self.num_groups
        groups = [
            ops.rms_norm(ops.columns(x, at, at + size), Norm(weight.rows(at, size), self.norm.eps))
            for at in range(0, weight.size, size)
        ]
        return ops.join(groups, 1)


@dataclass(frozen=True)
class WithSharedExpert:
    """Experts, plus an MLP that every token takes."""

    experts: Mlp
    shared: Mlp
    gate: Linear | None = None  # one output, whose sigmoid weighs the shared MLP

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        shared = self.shared(ops, x)
        if self.gate:
            shared = ops.multiply(shared, ops.activate(ops.linear(x, self.gate), "sigmoid"))
        return ops.add(shared, self.experts(ops, x), 1)


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp
    residual_scale: float = 1.0

    def mix(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> list[Value]:
        """The work that needs every token. Returns the `mixed` of `finish`."""
        return [self.mixer(ops, ops.rms_norm(x, self.mixer_norm), kept)]

    def finish(self, ops: Ops[Value], x: Value, mixed: list[Value]) -> Value:
        """The work on each token alone."""
        x = ops.add(x, ops.linear(mixed[0], self.mixer.output), self.residual_scale)
        return ops.add(x, self.mlp(ops, ops.rms_norm(x, self.mlp_norm)), self.residual_scale)


@dataclass(frozen=True, kw_only=True)
class Decoder(Model):
    layers: Sequence[Layer]
    final_norm: Norm
    head: Weight | None  # None for an embedder, whose output is its hidden states
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    describe_mtp: Callable[["Decoder"], "Decoder"] | None = None  # from the model to its MTP head
    feeds_mtp: bool = False  # every token's hidden state is an output too
    images: ImageInputs | None = None

    @property
    def vocab_size(self) -> int:
        return (self.head or self.embedding).shape[0]

    @property
    def output_size(self) -> int:
        return self.vocab_size if self.head else self.embedding.shape[1]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        caches = (layer.mixer.cache for layer in self.layers)
        return list(dict.fromkeys(each for each in caches if isinstance(each, CacheSpec)))

    @property
    def looks_ahead(self) -> bool:
        return any(spec.looks_ahead for spec in self.cache_specs)

    @property
    def state_specs(self) -> list[StateSpec]:
        caches = (layer.mixer.cache for layer in self.layers)
        return [each for each in caches if isinstance(each, StateSpec)]

    def __call__(self, ops: Ops[Value]) -> Value:
        x = ops.embed(self.embedding, self.embedding_scale)
        x = self.run_layers(ops, self.images.embed(ops, x) if self.images else x, self.feeds_mtp)
        if self.feeds_mtp:
            cast(HiddenStateOps[Value], ops).output_hidden(ops.rms_norm(x, self.final_norm))
            x = ops.wanted_rows(x)
        x = ops.rms_norm(x, self.final_norm)
        return ops.logits(x, self.head, self.logit_scale, self.logit_cap) if self.head else x

    def run_layers(self, ops: Ops[Value], x: Value, keeps_all_rows: bool) -> Value:
        kept: Kept[Value] = {}
        for number, layer in enumerate(self.layers):
            mixed = layer.mix(ops, x, kept)
            if layer is self.layers[-1] and not keeps_all_rows:
                # Once the last keys and values are cached, other rows affect nothing.
                x, *mixed = map(ops.wanted_rows, [x, *mixed])
            x = layer.finish(ops, x, mixed)
            x = self.images.after_layer(ops, x, number) if self.images else x
        return x
