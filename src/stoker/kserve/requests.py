"""Rules that a request follows over HTTP and gRPC alike."""

from collections.abc import Container, Mapping

from stoker.core.datatypes import Tensor
from stoker.core.errors import RequestError
from stoker.core.predictor import Tensors


def add_tensor(tensors: Tensors, name: str, tensor: Tensor) -> None:
    if name in tensors:
        raise RequestError(f"the input {name!r} is given twice")
    tensors[name] = tensor


def class_count(name: str, parameters: Mapping[str, object]) -> int:
    """From a requested output's parameters; 0 asks for the tensor itself."""
    refuse_shared_memory(name, parameters)
    count = parameters.get("classification", 0)
    if type(count) is not int or not 0 <= count < 2**63:
        raise RequestError(f"the classification of {name!r} must be a number of classes")
    return count


def refuse_shared_memory(name: str, parameters: Container[str]) -> None:
    if "shared_memory_region" in parameters:
        raise RequestError(f"{name!r} names a shared memory region, which is not supported")
