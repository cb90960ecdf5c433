"""Multi-head latent attention (MLA), which caches one short vector for all heads.

A head's keys and values are linear in that latent vector. So its query is taken into the latent
space, attends there, and the result is taken back out: the heads' own keys are never made.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stoker.checkpoint.computed import selected_rows
from stoker.checkpoint.weights import Computed, Role, Weight
from stoker.models.builder import DecoderBuilder
from stoker.models.cache_specs import CacheSpec
from stoker.models.decoder import Kept
from stoker.models.ops import Linear, Norm, Ops, Value
from stoker.models.rope import Rope, halves_order, rope_settings
from stoker.protocol.arrays import Floats

_NORM_EPS = 1e-6  # whatever the config says


@dataclass(frozen=True)
class LatentAttention:
    num_heads: int
    projections: tuple[Linear, ...]  # the latent, the key's rotary part, and any latent query
    latent_norm: Norm
    query_norm: Norm | None  # None: there is no latent query
    queries: tuple[Linear, Linear]  # the heads' rotary parts, and the rest of them
    to_latent: Weight
    from_latent: Weight
    cache: CacheSpec  # one head: the rotary part, and then the latent
    scale: float
    rope: Rope
    output: Linear

    def __call__(self, ops: Ops[Value], x: Value, kept: Kept[Value]) -> Value:
        latent, rotary_key, *latent_query = ops.linears(x, self.projections)
        if self.query_norm:
            x = ops.rms_norm(latent_query[0], self.query_norm)
        rotary, rest = ops.linears(x, self.queries)
        heads = self.num_heads
        q = ops.join([rotary, ops.head_linear(rest, self.to_latent, heads)], heads)
        kv = ops.join([rotary_key, ops.rms_norm(latent, self.latent_norm)], 1)
        q, k = ops.rope(q, self.rope), ops.rope(kv, self.rope)
        attended = ops.paged_attention(q, k, kv, self.cache, self.scale)
        return ops.head_linear(attended, self.from_latent, heads)


def describe_latent_attention(build: DecoderBuilder) -> Callable[[int], LatentAttention]:
    """The builder's head size must be that of the rotary part."""
    config, heads, rotary = build.config, build.num_heads, build.head_size
    latent, rest, value = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    query_rank, bias = config.nullable("q_lora_rank"), config.flag("attention_bias")
    pairs = halves_order(rotary, rotary if config.flag("rope_interleave", True) else 0)
    query_rows = np.arange(heads * (rest + rotary)).reshape(heads, -1)
    rope = build.rope_of(rotary + latent)
    scale = (rest + rotary) ** -0.5
    if (settings := rope_settings(config)).get("mscale_all_dim"):
        growth = 0.1 * math.log(max(settings.number("factor", 1), 1))
        scale *= (1 + settings.number("mscale_all_dim") * growth) ** 2

    def attention(layer: int) -> LatentAttention:
        def linear(name: str, outputs: int, inputs: int | None, bias: bool = False) -> Linear:
            return build.linear(layer, f"self_attn.{name}", Role.QKV, outputs, inputs, bias)

        def norm(name: str, size: int) -> Norm:
            weight = build.weight(f"model.layers.{layer}.self_attn.{name}_a_layernorm.weight", size)
            return Norm(weight, _NORM_EPS)

        both = linear("kv_a_proj_with_mqa", latent + rotary, None, bias)
        query = linear("q_b_proj" if query_rank else "q_proj", query_rows.size, query_rank)
        expansion = linear("kv_b_proj", heads * (rest + value), latent).weight
        return LatentAttention(
            num_heads=heads,
            projections=(
                both.rows("latent", np.arange(latent)),
                both.rows("rotary", latent + pairs),
                *([linear("q_a_proj", query_rank, None, bias)] if query_rank else []),
            ),
            latent_norm=norm("kv", latent),
            query_norm=norm("q", query_rank) if query_rank else None,
            queries=(
                query.rows("rotary", query_rows[:, rest + pairs].ravel()),
                query.rows("not rotary", query_rows[:, :rest].ravel()),
            ),
            to_latent=_transposed_keys(expansion, heads, rest),
            from_latent=_padded_values(expansion, heads, rest, rotary),
            cache=CacheSpec(1, rotary + latent),
            scale=scale,
            rope=rope,
            output=build.linear(
                layer, "self_attn.o_proj", Role.OUTPUT, build.hidden_size, heads * value, bias
            ),
        )

    return attention


def _transposed_keys(expansion: Weight, num_heads: int, key_size: int) -> Weight:
    """`expansion` has each head's rows for its key, and then for its value."""
    head_rows, latent = expansion.shape[0] // num_heads, expansion.shape[1]

    def compute(read: Callable[[Weight], Floats], start: int, count: int) -> Floats:
        heads = range(start // latent, (start + count - 1) // latent + 1)
        whole = [read(expansion.rows(head * head_rows, key_size)).T for head in heads]
        return np.ascontiguousarray(np.concatenate(whole)[start % latent :][:count])

    return Computed(
        f"{expansion.name} (keys, transposed)",
        (num_heads * latent, key_size),
        role=Role.QKV,
        layer=expansion.layer,
        compute=compute,
        copied_from=expansion,
    )


def _padded_values(expansion: Weight, num_heads: int, key_size: int, rotary_size: int) -> Weight:
    """With zeros for the rotary part, which is cached with the latent but is no value."""
    rows = np.arange(expansion.shape[0]).reshape(num_heads, -1)[:, key_size:]
    values = selected_rows(expansion, "values", rows.ravel())

    def compute(read: Callable[[Weight], Floats], start: int, count: int) -> Floats:
        return np.pad(read(values.rows(start, count)), ((0, 0), (rotary_size, 0)))

    return Computed(
        f"{expansion.name} (values, padded)",
        (rows.size, rotary_size + expansion.shape[1]),
        role=Role.OUTPUT,
        layer=expansion.layer,
        compute=compute,
        copied_from=expansion,
    )
