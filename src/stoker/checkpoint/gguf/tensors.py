"""A file's tensors, as views that read and decode only the rows that are asked for."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from stoker.checkpoint.gguf.header import CutOffError, Entry
from stoker.checkpoint.views import DTYPES, FLOATS, Index, View
from stoker.protocol.errors import StokerError

QUANTIZED_TYPES = (
    *("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"),
    *("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
    *("MXFP4", "TQ2_0", "TQ1_0"),
)
# The library has no names for those that llama.cpp has dropped, or has added since.
_TYPE_NAMES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3"} | {
    each.value: each.name for each in Type
}

_OLLAMA_MXFP4 = 4  # its first files of gpt-oss have a number that llama.cpp had retired

ReadBytes = Callable[[int, int], NDArray[np.uint8]]  # from an offset and a size


def stored_view(name: str, entry: Entry, file_name: str, file_size: int, read: ReadBytes) -> View:
    if not name.isprintable():  # errors show names as they are
        raise StokerError(f"{file_name} is damaged: it has a tensor named {name!r:.80}")
    if entry.type_id == _OLLAMA_MXFP4 and "_exps." in name:
        entry, read = entry._replace(type_id=Type.MXFP4.value), partial(_read_reordered, read)
    type_name = _TYPE_NAMES.get(entry.type_id, f"{entry.type_id} (from a fork of llama.cpp?)")
    if type_name not in (*FLOATS, *QUANTIZED_TYPES):
        raise StokerError(
            f"{file_name}: the tensor {name} has the type {type_name}, which is not supported; "
            f"the supported types are {', '.join((*FLOATS, *QUANTIZED_TYPES))}"
        )
    kind = Type(entry.type_id)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if entry.shape[-1] % block_size:
        raise StokerError(f"{file_name} is damaged: the rows of {name} are not whole blocks")
    if entry.offset + _num_bytes(kind, entry.shape) > file_size:
        raise CutOffError(file_name, f"the tensor {name}")
    read_values = partial(_read, read, kind, entry.offset, entry.shape)
    gather = partial(_gather, read, kind, entry)
    if type_name in FLOATS:
        return View(type_name, entry.shape, read_values, gather=gather)
    # Only float32 holds each decoded value exactly.
    return View("F32", entry.shape, read_values, 8 * block_bytes / block_size, gather)


def _read_reordered(read: ReadBytes, offset: int, size: int) -> NDArray[np.uint8]:
    """A byte holds two neighbours there, where llama.cpp's holds one value of each half."""
    blocks = read(offset, size).reshape(-1, gguf.GGML_QUANT_SIZES[Type.MXFP4][1])
    first, second = blocks[:, 1:9].copy(), blocks[:, 9:].copy()
    blocks[:, 1::2], blocks[:, 2::2] = first & 15 | second << 4, first >> 4 | second & 240
    return blocks.reshape(-1)


def _num_bytes(kind: Type, shape: tuple[int, ...]) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block_size * block_bytes


def _read(
    read: ReadBytes, kind: Type, offset: int, shape: tuple[int, ...], index: Index
) -> NDArray[Any]:
    if len(shape) == 1:  # a block is decoded whole
        return _decode(read(offset, _num_bytes(kind, shape)), kind, shape)[index]
    first, stop, step = (index[0] if index else slice(None)).indices(shape[0])
    pitch = _num_bytes(kind, shape[1:])
    if len(shape) > 2 and len(index) > 1:  # some rows of each expert
        starts = (offset + member * pitch for member in range(first, stop, step))
        return np.stack([_read(read, kind, start, shape[1:], index[1:]) for start in starts])
    data = read(offset + first * pitch, (stop - first) * pitch)
    return _decode(data, kind, (stop - first, *shape[1:]))[(slice(None, None, step), *index[1:])]


def _gather(read: ReadBytes, kind: Type, entry: Entry, rows: Sequence[int]) -> NDArray[Any]:
    pitch = _num_bytes(kind, entry.shape[1:])
    data = np.concatenate([read(entry.offset + row * pitch, pitch) for row in rows])
    return _decode(data, kind, (len(rows), *entry.shape[1:]))


def _decode(data: NDArray[np.uint8], kind: Type, shape: tuple[int, ...]) -> NDArray[Any]:
    if kind.name in FLOATS:
        return data.view(DTYPES[kind.name]).reshape(shape)
    if not data.size:
        return np.empty(shape, np.float32)
    return gguf.dequantize(data.reshape(math.prod(shape[:-1]), -1), kind).reshape(shape)
