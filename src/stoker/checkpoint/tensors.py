"""Safetensors files, read a few rows at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from stoker.core.arrays import Floats
from stoker.core.errors import StokerError
from stoker.core.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}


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
class Identity(Weight):
    """The identity matrix, which no file holds."""


@dataclass(frozen=True)
class _Stored:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    """All tensors of a checkpoint folder. Safe to read from several threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, _Stored] = {}
        names = shard_names(folder)
        if not names and not (folder / SINGLE_FILE).exists():
            raise StokerError(
                f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}; only safetensors weights are read"
            )
        for name in names or [SINGLE_FILE]:
            self._read_header(folder / name)
        for stored in list(self._stored.values()):
            self._stored.setdefault(_usual_name(stored.name), stored)

    def _read_header(self, path: Path) -> None:
        if not path.exists():
            raise StokerError(f"the shard {path} is missing")
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    shape = tuple(view.get_shape())
                    self._stored[name] = _Stored(name, path, view.get_dtype(), shape)
        except (SafetensorError, OSError) as error:
            raise StokerError(
                f"{path} is cut off or damaged ({error}); download it again "
                "(in a git clone, with `git lfs pull`)"
            ) from None

    def check(self, weights: Iterable[Weight]) -> None:
        """Fails unless every weight is stored, as floats, in the shape that the config implies."""
        for weight in weights:
            stored = self._stored.get(weight.name)
            if stored is None:
                raise StokerError(f"{self._folder} lacks the tensor {weight.name}")
            if stored.dtype not in _DTYPES:
                raise StokerError(
                    f"{weight.name} is stored as {stored.dtype}; only bf16, f16 and f32 are read"
                )
            if stored.shape != weight.shape:
                raise StokerError(
                    f"{weight.name} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(weight.shape)}"
                )

    def dtype(self, weight: Weight) -> np.dtype[Any]:
        return _DTYPES["F32" if isinstance(weight, Identity) else self._stored[weight.name].dtype]

    def read_stored(self, weight: Weight) -> NDArray[Any]:
        if isinstance(weight, Identity):
            return np.eye(weight.shape[0], weight.shape[1], weight.first_row, np.float32)
        stored = self._stored[weight.name]
        # Mapped anew for each read: the pages of a lasting map would count as our memory.
        with safe_open(stored.path, "numpy") as file:
            rows = slice(weight.first_row, weight.first_row + weight.shape[0])
            values: NDArray[Any] = file.get_slice(stored.name)[rows]
            return values

    def read(self, weight: Weight) -> Floats:
        return self.read_stored(weight).astype(np.float32, copy=False)


def _usual_name(name: str) -> str:
    """A model saved with a head has a prefix that the bare model lacks. The families use one."""
    if name.startswith(("embed_tokens.", "layers.", "norm.")):
        return f"model.{name}"
    name = name.removeprefix("bert.").removeprefix("roberta.")
    # The first BERT checkpoints kept TensorFlow's names.
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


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
