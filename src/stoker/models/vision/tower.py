"""What the vision towers share. A tower turns a tile's patches into rows for the decoder.

The patches that are merged into one image token are given one after another, so merging only
joins rows. Attention does not mind the order, since each patch brings its place.

Patches are projected in floats. A patch's pixels are nearly equal, and the rounding of what they
share would drown their differences.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.checkpoint.computed import constant, rearranged
from stoker.checkpoint.config import Config
from stoker.checkpoint.weights import Role, Weight
from stoker.models.decoder import Mlp
from stoker.models.encoder import Encoder, EncoderBuilder
from stoker.models.ops import FullAttention, LayerNorm, Linear, Norm, Ops, StepInput, Value
from stoker.models.rope import Frequencies, Rope
from stoker.models.weights_mapper import WeightsMapper
from stoker.multimodal.processors import ImageProcessor
from stoker.protocol.arrays import Floats, Ints
from stoker.protocol.errors import StokerError

PATCHES, PLACES = "patches", "places"  # step inputs: pixels, and the embedding of each one's place
ROW, COLUMN = 0, 1  # the axes of a patch's place
CHANNELS = 3

_MAX_MERGE = 8


class TowerLayer(Protocol):
    @property
    def attention(self) -> FullAttention: ...

    def __call__(self, ops: Ops[Value], x: Value) -> Value: ...


class Stage(Protocol[Value]):
    """Takes the values that the stage before left. The first takes none, and the last gives one."""

    def __call__(self, ops: Ops[Value], values: list[Value], /) -> list[Value]: ...


class Cost(NamedTuple):
    """Multiply-adds."""

    products: float
    attention: float


@dataclass(frozen=True, kw_only=True)
class Tower(Encoder):
    """Its `embedding` is the patches' projection, and its `max_len` counts patches."""

    layers: Sequence[TowerLayer]
    processor: ImageProcessor
    merge: int  # patches along the side of an image token
    width: int  # of its output
    tables: tuple[Weight, ...] = ()  # which `look_up` reads, on the host and in floats

    @property
    def output_size(self) -> int:
        return self.width

    @property
    def patch_size(self) -> int:
        return self.processor.token_side // self.merge

    def cost(self, num_patches: int) -> Cost:
        matrices = (each for each in self.weights if each.role is not Role.OTHER)
        scores = 2 * num_patches**2 * self.embedding.shape[0] * self.num_layers
        return Cost(num_patches * sum(each.size for each in matrices), scores)

    def look_up(self, tables: Sequence[Floats], places: Ints) -> Mapping[str, Floats]:
        """Its step inputs but for `PATCHES`. `places` is `[patches, 2]`."""
        return {}

    def stages(self, _: Ops[Value] | None = None) -> list[Stage[Value]]:
        """A back end may run other work between them."""
        layers = (partial(self.run_layer, number) for number in range(self.num_layers))
        return [lambda ops, _: [self.embed(ops)], *layers, lambda ops, x: [self.project(ops, x)]]

    def __call__(self, ops: Ops[Value]) -> Value:
        values: list[Value] = []
        for stage in self.stages(ops):
            values = stage(ops, values)
        return values[0]

    def patches(self, ops: Ops[Value]) -> Value:
        return ops.step_input(StepInput(PATCHES, self.embedding.shape[1]))

    def placed(self, ops: Ops[Value], x: Value, name: str = PLACES) -> Value:
        return ops.add(x, ops.step_input(StepInput(name, self.embedding.shape[0])), 1)

    def run_layer(self, number: int, ops: Ops[Value], values: list[Value]) -> list[Value]:
        return [self.layers[number](ops, values[0]), *values[1:]]

    def pooled(self, ops: Ops[Value], x: Value) -> Value:
        """The mean of each image token's patches."""
        count, size = self.merge**2, self.embedding.shape[0]
        merged = ops.merge_rows(x, count)
        first, *rest = (ops.columns(merged, at * size, (at + 1) * size) for at in range(count))
        total = ops.scale(first, constant(1, 1 / count))
        for part in rest:
            total = ops.add(total, part, 1 / count)
        return total

    @abstractmethod
    def embed(self, ops: Ops[Value]) -> Value: ...

    @abstractmethod
    def project(self, ops: Ops[Value], values: list[Value]) -> Value:
        """A row for each image token."""


def normed(ops: Ops[Value], x: Value, norm: Norm | LayerNorm) -> Value:
    return ops.layer_norm(x, norm) if isinstance(norm, LayerNorm) else ops.rms_norm(x, norm)


@dataclass(frozen=True)
class PreNormLayer:
    attention_norm: Norm | LayerNorm
    projections: Sequence[Linear]
    attention: FullAttention
    output: Linear
    mlp_norm: Norm | LayerNorm
    mlp: Mlp
    rope: Rope | None = None

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        q, k, v = ops.linears(normed(ops, x, self.attention_norm), self.projections)
        if self.rope:
            q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        x = ops.add(x, ops.linear(ops.full_attention(q, k, v, self.attention), self.output), 1)
        return ops.add(x, self.mlp(ops, normed(ops, x, self.mlp_norm)), 1)


class TowerBuilder(EncoderBuilder):
    """Its `config` is the `vision_config`."""

    def attention(self) -> FullAttention:
        return FullAttention(self.head_size, self.head_size**-0.5)

    def rms_norm(self, name: str, size: int = 0) -> Norm:
        return Norm(self.weight(f"{name}.weight", size or self.hidden_size), self.eps)

    def convolution(self, name: str, *frames: int, bias: bool = True) -> Linear:
        """Over one patch, as a matrix over its pixels. A still picture is every one of `frames`."""
        side = self.config.count("patch_size")
        shape = self.hidden_size, CHANNELS, *frames, side, side
        stored = self.weight(f"{name}.weight", *shape, role=Role.QKV)

        def by_pixel(rows: Floats) -> Floats:
            summed: Floats = rows.reshape(len(rows), CHANNELS, -1, side * side).sum(2)
            return summed.transpose(0, 2, 1)

        matrix = rearranged(stored, "by pixel", CHANNELS * side * side, by_pixel)
        return Linear(matrix, self.weight(f"{name}.bias", self.hidden_size) if bias else None)

    def frequencies(self, count: int, default_theta: float) -> Frequencies:
        if self.head_size % 4:
            raise StokerError("config.json: the vision tower's head size must be a multiple of 4")
        default = self.config.get("rope_theta", default_theta)
        theta = self.config.section("rope_parameters").number("rope_theta", default)
        return theta ** -(np.arange(count) / count)

    def rope(self, first: Frequencies, second: Frequencies, axes: tuple[int, int]) -> Rope:
        """Half of a head's pairs turn with each axis."""
        frequencies = np.concatenate([first, second])
        return Rope(self.head_size, 0, frequencies, axes=np.repeat(axes, len(first)))

    def fields(
        self, embedding: Linear, processor: ImageProcessor, merge: int, *renames: tuple[str, str]
    ) -> dict[str, Any]:
        """Those that every `Tower` has, but for its layers and its width."""
        if merge > _MAX_MERGE:
            raise StokerError(f"config.json: merging {merge} patches a side is not supported")
        most = processor.max_tile_tokens * merge**2
        return {
            "weights": self.weights,
            "weights_mapper": WeightsMapper(((r"^model\.", ""), *renames)),
            "embedding": embedding.weight,
            "processor": processor,
            "merge": merge,
            "max_len": most,
            "default_len": most,
        }


def text_width(config: Config, default: int | None = None) -> int:
    return config.language_model().count("hidden_size", default)
