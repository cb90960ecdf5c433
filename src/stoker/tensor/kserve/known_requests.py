"""A client's requests often differ only in their tensors' bytes, so the rest is parsed once."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import numpy as np

from stoker.protocol.datatypes import Buffer
from stoker.protocol.predictor import InferRequest

T = TypeVar("T")

MAX_KNOWN_BYTES = 2**12  # of a request without its tensors

_MAX_KNOWN = 256


class KnownRequest:
    def __init__(self, request: InferRequest, starts: list[int]) -> None:
        """`starts` says where each input's bytes begin. See `has_plain_inputs`."""
        self._names = request.model, request.version
        self._inputs = [
            (name, tensor.shape, tensor.dtype, start)
            for (name, tensor), start in zip(request.inputs.items(), starts, strict=True)
        ]
        self._outputs, self._parameters = dict(request.outputs), dict(request.parameters)
        self._id = request.id

    def with_tensors(self, data: Buffer) -> InferRequest:
        view: Any = np.ndarray
        inputs = {name: view(shape, dtype, data, at) for name, shape, dtype, at in self._inputs}
        return InferRequest(
            *self._names, inputs, self._outputs.copy(), self._parameters.copy(), self._id
        )


def has_plain_inputs(request: InferRequest) -> bool:
    """Whether any bytes of the right length are valid inputs, and need no conversion."""
    return all(each.dtype.kind not in "bO" and each.size for each in request.inputs.values())


class Memory(dict[Hashable, T], Generic[T]):
    """Forgets all when it is full."""

    def remember(self, key: Hashable, value: T) -> None:
        if len(self) >= _MAX_KNOWN:
            self.clear()
        self[key] = value
