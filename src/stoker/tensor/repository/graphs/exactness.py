"""Keeps a graph from giving wrong numbers in silence.

OpenVINO's CPU plugin holds 64-bit integers in 32 bits and FP64 in FP32. It adds, subtracts and
multiplies integers as such, though 8-bit ones saturate, and takes most other operations through
FP32. So the integers that follow from a request become extra outputs, which are checked after each
run. A graph that only looks ids up, or converts them to floats, gains none.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stoker.backends.openvino.runtime import opset
from stoker.protocol.datatypes import DTYPES, Tensor
from stoker.protocol.errors import RequestError
from stoker.tensor.kserve.protos import ModelConfig, datatype_of
from stoker.tensor.repository.graphs.graph import RuntimeLimitError, all_tensors

_PRECISION = "INFERENCE_PRECISION_HINT"
_INT32 = np.iinfo(np.int32)
_WIDER_THAN_INT32 = {DTYPES[name] for name in ("INT64", "UINT64", "UINT32")}
_EXACT_IN_FP32 = 2**24 - 1  # 2**24 itself may be the next integer, rounded
_UNBOUNDED = 2**62  # exporters write the ends of INT64 for "no limit"

_ARITHMETIC = {"Add": opset.add, "Subtract": opset.subtract, "Multiply": opset.multiply}
_COMPARISONS = {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}
_MOVES = {
    *("Broadcast", "Concat", "Gather", "GatherElements", "GatherND", "Identity", "Parameter"),
    *("Reshape", "Result", "ShapeOf", "Slice", "Split", "Squeeze", "StridedSlice", "Tile"),
    *("Transpose", "Unsqueeze", "VariadicSplit"),
}


class RangeCheck(NamedTuple):
    """An extra output, and the range in which the results are exact."""

    output: int
    operation: str
    lowest: int
    highest: int

    def check(self, values: Tensor) -> None:
        lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
        if not self.lowest - 1 < lowest <= highest < self.highest + 1:  # a cast drops the fraction
            raise RequestError(
                f"an integer in the graph's {self.operation} is outside {self.lowest} to "
                f"{self.highest}, where OpenVINO computes it exactly"
            )


def check_input(name: str, tensor: Tensor) -> None:
    is_wide = tensor.dtype in _WIDER_THAN_INT32 and tensor.size
    if is_wide and (int(tensor.min()) < _INT32.min or int(tensor.max()) > _INT32.max):
        raise RequestError(
            f"{name!r} holds an integer beyond the 32 bits that OpenVINO computes in"
        )


def check_precision(config: ModelConfig) -> None:
    if _PRECISION in config.parameters and config.parameters[_PRECISION].string_value == "f32":
        return
    for entry in chain(*all_tensors(config)):
        if datatype_of(entry.data_type) == "FP64":
            raise RuntimeLimitError(
                f"{entry.name!r} is FP64, which OpenVINO computes in FP32; to accept that, add "
                f'parameters {{ key: "{_PRECISION}" value {{ string_value: "f32" }} }}'
            )


def add_range_checks(model: Any) -> list[RangeCheck]:
    """Adds an output to the model for each integer at risk, and returns the checks on them."""
    checks = []
    for node, values, lowest, highest in list(_at_risk(model)):
        checks.append(RangeCheck(len(model.outputs), node.get_type_name(), lowest, highest))
        model.add_results([opset.result(values)])
    return checks


def _at_risk(model: Any) -> Iterator[tuple[Any, Any, int, int]]:
    given: set[str] = set()  # nodes whose integers follow from a request's values, not its shapes
    for node in model.get_ordered_ops():
        kind, inputs = node.get_type_name(), node.input_values()
        results = list(filter(_is_integer, node.outputs()))
        operands = [v for v in inputs if _is_integer(v) and v.get_node().get_name() in given]
        is_cast = kind in ("Convert", "ConvertLike")
        if kind == "Constant":
            _check_constant(node)
        # Integers of 8 bits that come from floats are quantised, and meant to saturate.
        is_source = kind == "Parameter" or (
            not all(map(_is_integer, inputs)) and any(_bits(result) > 8 for result in results)
        )
        if not (operands or (is_source and results)) or kind == "ShapeOf":
            continue
        given.add(node.get_name())
        if kind in _ARITHMETIC:
            yield node, _ARITHMETIC[kind](*map(_real, inputs)), *_range(results[0], _INT32.max)
        elif is_cast:
            for result in results:
                yield node, _real(inputs[0]), *_range(result, _INT32.max)
        elif kind in _COMPARISONS:  # two integers are confused only if both are large
            smaller = opset.minimum(*map(_size, inputs))
            yield node, smaller, -_EXACT_IN_FP32, _EXACT_IN_FP32
        elif kind not in _MOVES and results:
            if kind in ("Divide", "ReduceMean") and _bits(results[0]) == 8:
                raise RuntimeLimitError(
                    f"OpenVINO rounds the graph's {kind} of 8-bit integers wrongly"
                )
            for value in (*operands, *results):
                yield node, _real(value), *_range(value, _EXACT_IN_FP32)
            if (bound := _partial_sums(node)) is not None:
                yield node, bound, -_EXACT_IN_FP32, _EXACT_IN_FP32


def _partial_sums(node: Any) -> Any:
    """A bound on a reduction's partial sums, which can be large though the terms cancel."""
    kind, inputs = node.get_type_name(), node.input_values()
    if kind in ("ReduceSum", "ReduceMean"):
        return opset.reduce_sum(_size(inputs[0]), inputs[1])
    if kind == "MatMul":
        settings = node.get_attributes()
        return opset.matmul(*map(_size, inputs), settings["transpose_a"], settings["transpose_b"])
    return None


def _check_constant(node: Any) -> None:
    if node.get_element_type().get_type_name() in ("i64", "u64"):
        sizes = np.abs(node.data.astype(np.float64))
        if (beyond := (sizes > 2**31) & (sizes < _UNBOUNDED)).any():
            raise RuntimeLimitError(
                f"the graph holds the integer {node.data[beyond].flat[0]}, which is beyond the 32 "
                "bits that OpenVINO computes in"
            )


def _is_integer(value: Any) -> bool:
    return bool(value.get_element_type().is_integral_number())


def _bits(value: Any) -> int:
    return int(value.get_element_type().bitwidth)


def _real(value: Any) -> Any:
    return opset.convert(value, "f32")


def _size(value: Any) -> Any:
    return opset.absolute(_real(value))


def _range(value: Any, limit: int) -> tuple[int, int]:
    if not value.get_element_type().is_signed():
        return 0, min(2 ** _bits(value) - 1, limit)
    half = 2 ** (_bits(value) - 1)
    return max(-half, -limit), min(half - 1, limit)
