"""The checks that an inference request passes, over HTTP and gRPC alike."""

from collections.abc import Container, Mapping, Sequence, Sized
from typing import Any

from stoker.protocol.datatypes import Tensor, check_layout
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.predictor import Tensors

# These cost time and memory for each item, where binary data is used as it lies.
MAX_PARSED_BYTES = 64 * 2**20  # JSON, or a gRPC message without its raw contents
MAX_TENSORS = 4096  # inputs, and outputs
MAX_STRINGS = 2**20  # elements of BYTES, over all inputs


def check_counts(inputs: Sequence[Any], outputs: Sized) -> None:
    """Bounds the tensors and strings of a request. Each input has a name, datatype and shape."""
    if (count := max(len(inputs), len(outputs))) > MAX_TENSORS:
        raise TooLargeError(f"the request lists {count} tensors; the limit is {MAX_TENSORS}")
    count = 0
    for entry in inputs:
        if entry.datatype == "BYTES":
            count += check_layout(entry.name, "BYTES", entry.shape[:])
    if count > MAX_STRINGS:
        raise TooLargeError(f"the request has {count} BYTES elements; the limit is {MAX_STRINGS}")


def add_tensor(tensors: Tensors, name: str, tensor: Tensor) -> None:
    if name in tensors:
        raise RequestError(f"the input {name!r} is given twice")
    tensors[name] = tensor


def class_count(name: str, parameters: Mapping[str, object]) -> int:
    """How many classes a requested output's parameters ask for; 0 for the tensor itself."""
    refuse_shared_memory(name, parameters)
    count = parameters.get("classification", 0)
    if type(count) is not int or not 0 <= count < 2**63:
        raise RequestError(f"the classification of {name!r} must be a number of classes")
    return count


def refuse_shared_memory(name: str, parameters: Container[str]) -> None:
    if "shared_memory_region" in parameters:
        raise RequestError(f"{name!r} names a shared memory region, which is not supported")
