"""Pads a model's variable axis to buckets, so that requests of different lengths share a batch.

Only the model's author knows that padding leaves the result alone, so the config must ask for it.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stoker.backends.bucketing.shapes import fit_size
from stoker.protocol.datatypes import DTYPES, from_values
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.predictor import ModelInfo, Tensors, TensorSpec
from stoker.tensor.kserve.protos import ModelConfig

BUCKETS_PARAMETER = "stoker_buckets"
VALUES_PARAMETER = "stoker_pad_values"


class Padding:
    """Pads inputs and trims outputs, in the shapes that clients see, before any reshape."""

    def __init__(self, info: ModelInfo, sizes: Sequence[int], values: dict[str, str]) -> None:
        self._sizes = sorted(sizes)
        self._input_axes, self._output_axes = (
            {spec.name: _variable_axes(spec, info) for spec in specs}
            for specs in (info.inputs, info.outputs)
        )
        padded = [spec for spec in info.inputs if self._input_axes[spec.name]]
        if not padded:
            raise StokerError("buckets need an input with a variable axis, of size -1")
        if unknown := values.keys() - {spec.name for spec in padded}:
            raise StokerError(f"{min(unknown)!r} has a pad value, but is no input that is padded")
        self._fillers = {spec.name: _filler(spec, values.get(spec.name)) for spec in padded}

    @classmethod
    def of(cls, config: ModelConfig, info: ModelInfo) -> Self | None:
        def listed(name: str) -> list[str]:
            text = config.parameters[name].string_value if name in config.parameters else ""
            return [item.strip() for item in text.split(",") if item.strip()]

        if BUCKETS_PARAMETER not in config.parameters:
            return None
        sizes = listed(BUCKETS_PARAMETER)
        if not sizes or not all(size.isdecimal() and 0 < int(size[:9]) <= 2**24 for size in sizes):
            raise StokerError(f"buckets must be sizes from 1 to {2**24}, like 16, 32, 64")
        pairs = (item.partition("=") for item in listed(VALUES_PARAMETER))
        return cls(info, list(map(int, sizes)), {key.strip(): value for key, _, value in pairs})

    def pad(self, inputs: Tensors) -> Tensors:
        length = self._length(inputs)
        if length > self._sizes[-1]:
            raise RequestError(
                f"the length {length} is beyond the largest bucket, {self._sizes[-1]}"
            )
        size, padded = fit_size(self._sizes, length), dict(inputs)
        for name, tensor in inputs.items():
            if axes := self._input_axes[name]:
                shape = [size if axis in axes else old for axis, old in enumerate(tensor.shape)]
                padded[name] = np.full(shape, self._fillers[name], tensor.dtype)
                padded[name][tuple(map(slice, tensor.shape))] = tensor
        return padded

    def trim(self, inputs: Tensors, name: str, output: Any) -> Any:
        """Cuts each variable axis that has the bucket's size back to the request's length."""
        length, axes = self._length(inputs), self._output_axes[name]
        size = fit_size(self._sizes, length)
        ends = (
            length if axis in axes and old == size else old for axis, old in enumerate(output.shape)
        )
        return output[(*map(slice, ends), ...)]

    def _length(self, inputs: Tensors) -> int:
        found = {
            each.shape[axis] for name, each in inputs.items() for axis in self._input_axes[name]
        }
        if len(found) > 1:
            raise RequestError(f"the variable axes must have one length, not {sorted(found)}")
        return max(found, default=0)


def _variable_axes(spec: TensorSpec, info: ModelInfo) -> list[int]:
    first = 1 if info.max_batch_size else 0
    return [axis for axis, size in enumerate(spec.shape) if size == -1 and axis >= first]


def _filler(spec: TensorSpec, text: str | None) -> Any:
    if spec.datatype == "BYTES":
        return from_values(spec.name, "BYTES", [], [(text or "").encode()])
    try:
        value = (int if DTYPES[spec.datatype].kind in "biu" else float)(
            "0" if text is None else text
        )
        return from_values(spec.name, spec.datatype, [], [value])
    except ValueError:
        raise StokerError(
            f"the pad value {text!r} is no {spec.datatype}, as {spec.name!r} is"
        ) from None
