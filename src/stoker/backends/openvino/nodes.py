"""Small pieces of graph that the other modules share."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stoker.backends.openvino.runtime import NodeFactory, opset, ov
from stoker.protocol.errors import StokerError, last_line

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


def scaled(x: Node, scale: float) -> Node:
    return x if scale == 1 else opset.multiply(x, np.float32(scale))


def split_columns(x: Node, sizes: Sequence[int]) -> list[Node]:
    parts = opset.variadic_split(x, 1, list(sizes)).outputs()
    return [reshaped(part, size) for part, size in zip(parts, sizes, strict=True)]


def private_op(name: str, inputs: list[Node], attributes: dict[str, Any] | None = None) -> Node:
    """One that Python has no constructor for, but the CPU plugin offers as an extension."""
    try:
        return _factory().create(name, inputs, attributes or {})
    except RuntimeError as error:
        raise StokerError(
            f"this release of OpenVINO cannot make a {name} ({last_line(error)}); upgrade it, or "
            "use another --backend"
        ) from None


@cache
def _factory() -> Any:
    library = next(Path(ov.__file__).parent.glob("libs/*openvino_intel_cpu_plugin.*"), None)
    if library is None:
        raise StokerError(
            "recurrent layers need OpenVINO as pip installs it; use that, or another --backend"
        )
    factory = NodeFactory()
    factory.add_extension(library)
    return factory
