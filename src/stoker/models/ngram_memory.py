"""Qwen4's per-layer embedding (PLE): what a table remembers of each token's last few n-grams."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.views import Index, View, Views
from stoker.checkpoint.weights import Computed, Role, Weight
from stoker.models.builder import DecoderBuilder
from stoker.models.cache_specs import StateSpec
from stoker.models.decoder import GroupNorm
from stoker.models.hyper_connections import spread, stream_norm
from stoker.models.ops import MAX_NGRAM, Convolution, Linear, NgramTable, Ops, Value
from stoker.models.weights_mapper import WeightsMapper
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError

_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(\d{1,6})\.weight")


@dataclass(frozen=True)
class NgramMemory:
    table: NgramTable
    projections: tuple[Linear, Linear]  # to a key for each stream, and to one value
    key_norm: GroupNorm
    query_norm: GroupNorm
    convolution_norm: GroupNorm
    convolution: Convolution

    def __call__(self, ops: Ops[Value], streams: Value) -> Value:
        """What is to be added to them."""
        count = self.key_norm.num_groups
        keys, value = ops.linears(ops.embed_ngrams(self.table), self.projections)
        gates = ops.match_heads(self.key_norm(ops, keys), self.query_norm(ops, streams), count)
        gated = spread(ops, value, gates, count)
        mixed = ops.convolve(self.convolution_norm(ops, gated), self.convolution)
        return ops.add(gated, ops.activate(mixed, "silu"), 1)


def ngram_memory(build: DecoderBuilder, layer: int) -> NgramMemory:
    config, name, size = build.config, f"model.layers.{layer}.ple", build.hidden_size
    order, width = config.count("ngram_size", 3), config.count("ple_embed_dim", size)
    num_heads = (order - 1) * config.count("heads_per_ngram", 8)
    if not 1 < order <= MAX_NGRAM or width % num_heads:
        raise StokerError(
            f"config.json: ngram_size must be from 2 to {MAX_NGRAM}, and the n-grams' heads must "
            "divide ple_embed_dim"
        )
    # The text model's own, which a multimodal config may list another beside.
    ends = config.section("text_config").get("eos_token_id", config.get("eos_token_id"))
    end = ends[0] if isinstance(ends, list) and ends else ends
    if type(end) is not int:
        raise StokerError("config.json: a model with ple_layer_ids needs an eos_token_id")
    norms = [stream_norm(build, f"{name}.norm_{part}") for part in ("key", "query", "conv")]
    channels, taps = norms[0].norm.weight.size, config.count("ple_conv_kernel_size", 4)
    weight = _dilated(build.weight(f"{name}.conv1d.weight", channels, 1, taps), order)
    return NgramMemory(
        NgramTable(f"{name}.ple_embedding", order, num_heads, width // num_heads, end),
        (
            build.linear(layer, "ple.key_proj", Role.QKV, channels, width),
            build.linear(layer, "ple.value_proj", Role.QKV, size, width),
        ),
        norms[0],
        norms[1],
        norms[2],
        Convolution(StateSpec.of_convolution(*weight.shape), weight),
    )


def _dilated(stored: Weight, step: int) -> Weight:
    """`[channels, 1, taps]` as a matrix, with zeros for the tokens that it steps over."""
    channels, _, taps = stored.shape

    def compute(read: Callable[[Weight], Floats], start: int, count: int) -> Floats:
        values = np.zeros((count, (taps - 1) * step + 1), np.float32)
        values[:, ::step] = read(stored.rows(start, count))[:, 0]
        return values

    return Computed(f"{stored.name} (dilated)", (channels, (taps - 1) * step + 1), compute=compute)


@dataclass(frozen=True)
class ShardedTables(WeightsMapper):
    """Also shows the shards of each n-gram table as one tensor."""

    def __call__(self, views: Views) -> Views:
        mapped = super().__call__(views)
        tables: dict[str, dict[int, View]] = defaultdict(dict)
        for name, view in mapped.items():
            if match := _SHARD.fullmatch(name):
                tables[f"{match[1]}.weight"][int(match[2])] = view
        return {name: _end_to_end(name, shards) for name, shards in tables.items()} | mapped


def _end_to_end(name: str, numbered: dict[int, View]) -> View:
    shards = [view for _, view in sorted(numbered.items())]
    row_shapes = {shard.shape[1:] for shard in shards}
    if max(numbered) != len(shards) - 1 or [len(shape) for shape in row_shapes] != [1]:
        raise StokerError(f"a shard of {name} is missing, or differs from the others")
    starts = list(accumulate((shard.shape[0] for shard in shards), initial=0))

    def gather(rows: Sequence[int]) -> NDArray[Any]:
        runs = groupby(rows, lambda row: bisect_right(starts, row) - 1)
        parts = [shards[at].read_rows([row - starts[at] for row in run]) for at, run in runs]
        return np.concatenate(parts)

    def read(index: Index) -> NDArray[Any]:
        return gather(range(index[0].start, index[0].stop))

    return replace(shards[0], shape=(starts[-1], shards[0].shape[1]), read=read, gather=gather)
