"""Small integers and floats, out of the words and bytes that hold them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.views import DTYPES
from stoker.protocol.arrays import Bytes, Floats

_EVERY_BYTE = np.arange(256, dtype=np.uint8)
# Looking FP8 up is several times faster than casting it.
_FP8 = {
    DTYPES[name]: _EVERY_BYTE.view(DTYPES[name]).astype(np.float32)
    for name in ("F8_E4M3", "F8_E5M2")
}
_POWERS_OF_TWO = np.append(np.exp2(np.arange(-127.0, 128)), np.nan).astype(np.float32)  # E8M0
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)  # E2M1
_FP4_PAIRS = np.stack([_FP4[_EVERY_BYTE & 15], _FP4[_EVERY_BYTE >> 4]], axis=1)


def widen(values: NDArray[Any]) -> Floats:
    if values.dtype in _FP8:
        return _FP8[values.dtype].take(values.view(np.uint8))
    return values.astype(np.float32, copy=False)


def widen_scales(scales: NDArray[Any]) -> Floats:
    """Scales that are stored as bytes are exponents."""
    return _POWERS_OF_TWO.take(scales) if scales.dtype == np.uint8 else widen(scales)


def unpack_fp4(pairs: Bytes) -> Floats:
    """Twice as long on the last axis. The low half of a byte comes first."""
    return _FP4_PAIRS.take(pairs, axis=0).reshape(*pairs.shape[:-1], -1)


def unpack(words: NDArray[Any], bits: int) -> Bytes:
    """Each row is one stream of fields, lowest bits first, which may straddle its words."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    # The pattern repeats after this many bytes, which hold this many fields.
    num_bytes, num_fields = (1, 8 // bits) if 8 % bits == 0 else (bits, 8)
    if spare := -stream.shape[1] % num_bytes:
        stream = np.pad(stream, ((0, 0), (0, spare)))
    fields = np.empty((len(stream), stream.shape[1] // num_bytes * num_fields), np.uint8)
    for field in range(num_fields):
        byte, shift = divmod(field * bits, 8)
        value = stream[:, byte::num_bytes] >> shift
        if shift + bits > 8:
            value |= stream[:, byte + 1 :: num_bytes] << (8 - shift)
        fields[:, field::num_fields] = value & (2**bits - 1)
    return fields
