"""Safetensors files, read a few rows at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.layouts import with_usual_names
from stoker.checkpoint.prequantized import decoded
from stoker.checkpoint.shard import DTYPES, FLOATS, file_views
from stoker.checkpoint.views import View
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_UNDECLARED = "config.json has no quantization_config that explains it"


@dataclass(frozen=True)
class Weight:
    """Names a tensor, or a run of its rows, without reading it. Matrices are `[out, in]`."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self, start: int, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:]), first_row=self.first_row + start)

    def split(self, *counts: int) -> list[Self]:
        """Consecutive runs of rows: the parts of a fused projection."""
        return [self.rows(sum(counts[:part]), count) for part, count in enumerate(counts)]


@dataclass(frozen=True)
class Computed(Weight):
    """A tensor that no file holds. Its name must tell it from every other."""

    # Given a reader, the first row and the number of rows.
    compute: Callable[[Callable[[Weight], Floats], int, int], Floats] = field(
        compare=False, kw_only=True
    )
    copied_from: Weight | None = field(default=None, kw_only=True)  # so it fits that one's dtype


class Tensors:
    """All tensors of a checkpoint folder. Safe to read from several threads."""

    def __init__(self, folder: Path, is_quiet: bool = False) -> None:
        self._folder = folder
        names = shard_names(folder)
        if not names and not (folder / SINGLE_FILE).exists():
            raise StokerError(
                f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}; only safetensors weights are read"
            )
        stored: dict[str, View] = {}
        for name in names or [SINGLE_FILE]:
            stored |= file_views(folder / name)
        if (folder / "config.json").exists():
            stored = decoded(stored, Config.read(folder), is_quiet)
        self._stored = with_usual_names(stored)
        # Of two tied tensors, safetensors' own `save_model` keeps only the head.
        if EMBEDDING not in self and HEAD in self and _may_be_tied(folder):
            self._stored[EMBEDDING] = self._stored.pop(HEAD)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def check(self, weights: Iterable[Weight]) -> None:
        """Fails unless every weight is stored, as floats, in the shape that the config implies."""
        for weight in weights:
            stored = self._stored.get(weight.name)
            if stored is None:
                for packed in (
                    weight.name.removesuffix("weight") + "qweight",
                    f"{weight.name}_packed",
                ):
                    if packed in self._stored:
                        raise StokerError(f"{packed} is quantised, but {_UNDECLARED}")
                raise StokerError(f"{self._folder} lacks the tensor {weight.name}")
            if stored.dtype not in FLOATS:
                raise StokerError(
                    f"{weight.name} is stored as {stored.dtype}, not as bf16, f16 or f32, "
                    f"and {_UNDECLARED}"
                )
            if stored.shape != weight.shape:
                raise StokerError(
                    f"{weight.name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(weight.shape)}"
                )

    def dtype(self, weight: Weight) -> np.dtype[Any]:
        if isinstance(weight, Computed):
            return self.dtype(weight.copied_from) if weight.copied_from else DTYPES["F32"]
        return DTYPES[self._stored[weight.name].dtype]

    def read_stored(self, weight: Weight) -> NDArray[Any]:
        """In `dtype(weight)`, which for a quantised matrix is that of the model's floats."""
        return self._read(weight).astype(self.dtype(weight), copy=False)

    def read(self, weight: Weight) -> Floats:
        return self._read(weight).astype(np.float32, copy=False)

    def _read(self, weight: Weight) -> NDArray[Any]:
        if isinstance(weight, Computed):
            return weight.compute(self.read, weight.first_row, weight.shape[0])
        rows = slice(weight.first_row, weight.first_row + weight.shape[0])
        return self._stored[weight.name].read((rows,))


def _may_be_tied(folder: Path) -> bool:
    """The default is the family's. One that does not tie then finds its head missing."""
    config = Config(read_json(folder / "config.json", optional=True))
    return config.language_model().flag("tie_word_embeddings", True)


def shard_names(folder: Path) -> list[str]:
    """The files that the index lists; none if there is no index.

    As in transformers, a single file wins over an index, which an earlier save may have left.
    """
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return []
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StokerError(f"{folder / INDEX_FILE} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise StokerError(f"{folder / INDEX_FILE} lists {name!r}, which is not a file name")
    return sorted(set(weight_map.values()))
