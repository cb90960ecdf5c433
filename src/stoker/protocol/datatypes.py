"""KServe's datatypes as NumPy's, and their binary form: row-major and little-endian."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from stoker.protocol.errors import RequestError

Tensor = NDArray[Any]  # BYTES is an array of objects, each of which is bytes
Buffer = bytes | memoryview

MAX_RANK = 32
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_PLAIN_DTYPES = {name: dtype for name, dtype in DTYPES.items() if name not in ("BOOL", "BYTES")}
_LENGTH = struct.Struct("<I")  # before each element of BYTES


def check_layout(name: str, datatype: str, shape: Sequence[int]) -> int:
    """Refuses an unknown datatype or an impossible shape, and returns the number of elements."""
    if datatype not in DTYPES:
        raise RequestError(f"{name!r} has the datatype {datatype!r}; use {', '.join(DTYPES)}")
    if len(shape) > MAX_RANK:
        raise RequestError(f"{name!r} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    count = math.prod(shape)
    # NumPy refuses an empty array too, if its other dimensions are vast.
    if (shape and min(shape) < 0) or (count or math.prod(filter(None, shape))) >= 2**48:
        raise RequestError(f"{name!r} has the impossible shape {list(shape)}")
    return count


def from_binary(name: str, datatype: str, shape: Sequence[int], data: Buffer) -> Tensor:
    """A view of `data` where possible: BOOL and BYTES are copied."""
    if (plain := _PLAIN_DTYPES.get(datatype)) is not None and len(shape) <= MAX_RANK:
        try:  # NumPy's own checks are quicker, and those below then name the fault
            tensor: Tensor = np.ndarray(shape, plain, data)
            if 0 < tensor.nbytes == len(data) and -1 not in shape:
                return tensor
        except (TypeError, ValueError):
            pass
    count = check_layout(name, datatype, shape)
    if datatype == "BYTES":
        return from_values(name, datatype, shape, split_elements(name, data, count))
    dtype = DTYPES[datatype]
    if len(data) != count * dtype.itemsize:
        raise RequestError(
            f"{name!r} has {len(data)} bytes, but {datatype} of shape {list(shape)} takes "
            f"{count * dtype.itemsize}"
        )
    if datatype == "BOOL":  # NumPy's logic goes wrong on bytes other than 0 and 1
        return np.frombuffer(data, np.uint8).astype(dtype).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def to_binary(tensor: Tensor) -> Buffer:
    """A view of the tensor, where its layout allows."""
    if tensor.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(item)) + item for item in tensor.flat)
    if tensor.nbytes < 4096:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def from_values(name: str, datatype: str, shape: Sequence[int], values: Sequence[Any]) -> Tensor:
    """`values` are flat, and of the right Python type. A number out of range is refused."""
    count = check_layout(name, datatype, shape)
    if len(values) != count:
        raise RequestError(
            f"{name!r} has {len(values)} elements, but the shape {list(shape)} takes {count}"
        )
    dtype = DTYPES[datatype]
    if dtype.kind in "iu" and count:
        check_range(name, min(values), max(values), dtype)
    try:
        with np.errstate(over="raise"):
            return np.fromiter(values, dtype, count).reshape(shape)
    except (FloatingPointError, OverflowError):
        raise RequestError(f"{name!r} holds a number that does not fit in {datatype}") from None


def check_range(name: str, lowest: int, highest: int, dtype: np.dtype[Any]) -> None:
    limits = np.iinfo(dtype)
    if lowest < limits.min or highest > limits.max:
        value = str(lowest if lowest < limits.min else highest)[:40]
        raise RequestError(f"{name!r} holds {value}, which does not fit in {DATATYPES[dtype]}")


def as_tensor(value: object) -> Tensor:
    """What a model returned, as one of DTYPES. Raises TypeError if it has no such form."""
    tensor = np.asarray(value)
    if tensor.dtype.kind in "OSUT":
        # Not from `tensor`: NumPy's own string types drop trailing NULs.
        items = tensor if isinstance(value, np.ndarray) else np.array(value, object)
        encoded = map(_as_bytes, items.flat)
        return np.fromiter(encoded, object, tensor.size).reshape(tensor.shape)
    if tensor.dtype not in DATATYPES:
        native = tensor.dtype.newbyteorder("=")
        if native not in DATATYPES:
            raise TypeError(f"the type {tensor.dtype} cannot be sent")
        return tensor.astype(native)
    return tensor


def split_elements(name: str, data: Buffer, limit: int) -> list[bytes]:
    elements: list[bytes] = []
    end, size = 0, len(data)
    while end < size:
        start = end + _LENGTH.size
        end = start + (_LENGTH.unpack_from(data, end)[0] if start <= size else 0)
        if end > size:
            raise RequestError(f"{name!r} is cut off in its element {len(elements)}")
        if len(elements) == limit:
            raise RequestError(f"{name!r} has more than the {limit} elements of its shape")
        elements.append(bytes(data[start:end]))
    return elements


def _as_bytes(item: object) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if isinstance(item, str | int | float | np.number):
        return str(item).encode()
    raise TypeError(f"an element of type {type(item).__name__} cannot be sent")
