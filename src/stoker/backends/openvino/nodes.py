"""Small pieces of graph that the other modules share."""

from collections.abc import Sequence
from typing import Any

from stoker.backends.openvino.runtime import opset

Node = Any  # OpenVINO's graph types carry no usable annotations


def parameter(name: str, shape: list[int], dtype: Any) -> Node:
    """A graph input; -1 is a dimension that varies."""
    node = opset.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


def width_of(x: Node) -> int:
    return int(x.get_output_partial_shape(0)[1].get_length())


def reshaped(x: Node, *row_shape: int) -> Node:
    """As many rows of this shape as `x` fills."""
    return opset.reshape(x, [-1, *row_shape], False)


def split_columns(x: Node, sizes: Sequence[int]) -> list[Node]:
    parts = opset.variadic_split(x, 1, list(sizes)).outputs()
    return [reshaped(part, size) for part, size in zip(parts, sizes, strict=True)]
