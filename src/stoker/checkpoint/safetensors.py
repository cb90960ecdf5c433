"""Hugging Face's format: config.json beside one or more safetensors files.

The library is not used: it either parses the header again for every read, or keeps the file mapped,
so that all of it counts as our memory. Nor does it give FP8 to NumPy.
"""

import math
import mmap
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.prequantized import decoded
from stoker.checkpoint.views import DTYPES, Index, View, Views
from stoker.protocol.errors import StokerError
from stoker.utils.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAPPED_BYTES = 2**23  # at a time, by each thread

_Natural = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Natural, ...]
    data_offsets: tuple[_Natural, _Natural]  # from the end of the header


class SafetensorsCheckpoint(Checkpoint):
    @property
    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in _shard_names(self.folder) or [SINGLE_FILE]]

    def _read_views(self) -> Views:
        if not any((self.folder / name).exists() for name in (SINGLE_FILE, INDEX_FILE)):
            raise StokerError(
                f"{self.folder} has no {SINGLE_FILE} or {INDEX_FILE}; "
                "only safetensors weights are read"
            )
        stored: Views = {}
        for path in self.weight_files:
            stored |= file_views(path)
        return decoded(stored, self.config)


def _shard_names(folder: Path) -> list[str]:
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


def file_views(path: Path) -> Views:
    if not path.exists():
        raise StokerError(f"the shard {path} is missing")
    try:
        entries, data_start = _read_header(path)
    except (msgspec.DecodeError, ValueError) as error:
        raise _damaged(path, error) from None
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from None
    return {
        name: View(
            entry.dtype,
            entry.shape,
            partial(_read, path, data_start, entry),
            gather=partial(_gather, path, data_start, entry),
        )
        for name, entry in entries.items()
    }


def _damaged(path: Path, error: Exception) -> StokerError:
    return StokerError(
        f"{path} is cut off or damaged ({error}); download it again "
        "(in a git clone, with `git lfs pull`)"
    )


def _read_header(path: Path) -> tuple[dict[str, _Entry], int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        data_start, size = 8 + length, path.stat().st_size
        if length > _MAX_HEADER_BYTES or data_start > size:
            raise ValueError("it has no whole header")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        if data_start + end > size:
            raise ValueError(f"it ends before {name!r} does")
        dtype = DTYPES.get(entry.dtype)
        if dtype is not None and end - start != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"the size of {name!r} does not fit its shape")
    return entries, data_start


def _read(path: Path, data_start: int, entry: _Entry, index: Index) -> NDArray[Any]:
    dtype, shape = DTYPES[entry.dtype], entry.shape
    axes = [
        range(size)[index[at] if at < len(index) else slice(None)] for at, size in enumerate(shape)
    ]
    pitches = [math.prod(shape[at + 1 :]) * dtype.itemsize for at in range(len(shape))]
    start = data_start + entry.data_offsets[0]
    start += sum(axis.start * pitch for axis, pitch in zip(axes, pitches, strict=True))
    strides = [axis.step * pitch for axis, pitch in zip(axes, pitches, strict=True)]
    values = np.empty([len(axis) for axis in axes], dtype)
    try:
        with path.open("rb", buffering=0) as file:
            if values.size:
                _copy(file.fileno(), start, strides, values)
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from None
    return values


def _gather(path: Path, data_start: int, entry: _Entry, rows: Sequence[int]) -> NDArray[Any]:
    dtype, width = DTYPES[entry.dtype], entry.shape[1]
    size = width * dtype.itemsize
    offsets = [data_start + entry.data_offsets[0] + row * size for row in rows]
    try:
        with path.open("rb", buffering=0) as file:
            for offset in offsets if hasattr(os, "posix_fadvise") else ():
                # So that the disk fetches them all at once.
                os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)
            data = b"".join(os.pread(file.fileno(), size, offset) for offset in offsets)
        return np.frombuffer(data, dtype).reshape(len(rows), width)
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from None


def _copy(file: int, start: int, strides: list[int], values: NDArray[Any]) -> None:
    """Through short-lived maps, since the pages of a map count as our memory."""
    reaches = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)]
    if sum(reaches) > _MAPPED_BYTES:
        axis = reaches.index(max(reaches))
        first, second = np.array_split(values, 2, axis)
        _copy(file, start, strides, first)
        _copy(file, start + first.shape[axis] * strides[axis], strides, second)
        return
    lead = start % mmap.ALLOCATIONGRANULARITY
    length = lead + sum(reaches) + values.itemsize
    with mmap.mmap(file, length, access=mmap.ACCESS_READ, offset=start - lead) as mapped:
        # As plain integers, which NumPy copies far faster than ml_dtypes' types.
        plain = values.view(f"u{values.itemsize}")
        plain[...] = np.ndarray(values.shape, plain.dtype, mapped, lead, strides)
