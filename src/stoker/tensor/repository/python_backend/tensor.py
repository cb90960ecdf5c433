"""Triton's `Tensor`, its datatypes, and DLPack."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from stoker.protocol import datatypes
from stoker.protocol.predictor import Tensors
from stoker.tensor.repository.python_backend.errors import TritonModelException

# In the order of Triton's numbers for them, from 1.
_TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16".split()  # noqa: SIM905
_ARRAYS = np.ndarray, np.generic
_NUMBERS = {dtype for dtype in datatypes.DATATYPES if not dtype.hasobject}
_BF16 = datatypes.DTYPES["BF16"]

TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name}".replace("BYTES", "STRING"): datatypes.DTYPES[name].type for name in _TYPES
}

_CPU, _UINT, _BFLOAT = 1, 1, 4  # DLPack's codes for a device and for two kinds of number
# Where a capsule's DLTensor begins, by the capsule's name, and where in that the code lies.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_CODE_OFFSET = 20
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """NumPy's DLPack lacks bfloat16, so that crosses it as uint16, with the capsule relabelled."""

    def __init__(self, name: str, array: datatypes.Tensor) -> None:
        if not isinstance(array, _ARRAYS):
            raise TritonModelException(
                f"{name!r} must be a NumPy array, not {type(array).__name__}"
            )
        self._name, self._array = name if type(name) is str else as_text(name), array

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        if isinstance(tensor, np.ndarray):
            return Tensor(name, tensor)
        capsule = tensor.__dlpack__() if hasattr(tensor, "__dlpack__") else tensor
        code = _type_code(capsule)
        if is_bf16 := code.value == _BFLOAT:
            code.value = _UINT
        array = np.from_dlpack(_Offer(capsule))
        # It is read-only, and DLPack could then not pass it on.
        array = np.asarray(_Writable(array))
        return Tensor(name, array.view(_BF16) if is_bf16 else array)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> datatypes.Tensor:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        array = np.require(self._array, None, "W")
        if array.dtype not in _NUMBERS:
            raise TritonModelException(f"{self._name!r} holds strings, which DLPack does not have")
        if array.dtype != _BF16:
            return array.__dlpack__(**options)
        capsule = array.view(np.uint16).__dlpack__(**options)
        _type_code(capsule).value = _BFLOAT
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


class _Offer:
    """NumPy takes a DLPack capsule only from an object that offers one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


class _Writable:
    def __init__(self, array: datatypes.Tensor) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name not in _TENSOR_OFFSETS:
        raise TritonModelException("from_dlpack needs a tensor, or a capsule that was never used")
    start = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name]
    return ctypes.c_uint8.from_address(start + _CODE_OFFSET)


def as_text(name: object) -> str:
    """Triton takes bytes for any name, and an element of a string tensor is bytes."""
    if not isinstance(name, str | bytes):
        raise TypeError(f"a name must be a string, not {type(name).__name__}")
    return name.decode() if isinstance(name, bytes) else str(name)


def arrays_of(tensors: Iterable[Tensor]) -> Tensors:
    """By name, in the types that can be sent."""
    return {
        each._name: array
        if (array := each._array).dtype in _NUMBERS
        else datatypes.as_tensor(array)
        for each in tensors
    }


def triton_string_to_numpy(triton_type: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type]


def triton_to_numpy_type(number: int) -> Any:
    return datatypes.DTYPES[_TYPES[number - 1]].type


def numpy_to_triton_type(dtype: Any) -> int:
    return _TYPES.index(datatypes.DATATYPES.get(np.dtype(dtype), "BYTES")) + 1


def serialize_byte_tensor(tensor: datatypes.Tensor) -> bytes:
    return bytes(datatypes.to_binary(datatypes.as_tensor(tensor)))


def deserialize_bytes_tensor(encoded: bytes) -> datatypes.Tensor:
    return np.array(datatypes.split_elements("the tensor", encoded, len(encoded)), object)
