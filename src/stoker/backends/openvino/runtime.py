"""Imports OpenVINO without its telemetry. Nothing else in Stoker imports it directly."""

import sys
from functools import cache
from typing import Any

# `import openvino` tries to import its model converter, which reports to Intel unless the user has
# opted out. Marking the converter absent for that moment skips it and changes no one's settings.
_CONVERTER = "openvino.tools.ovc"
_hide_converter = _CONVERTER not in sys.modules
if _hide_converter:
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
try:
    import openvino as ov
    import openvino.opset13 as opset
    from openvino._offline_transformations import paged_attention_transformation
    from openvino._pyopenvino.op import _PagedAttentionExtension as PagedAttentionOp
    from openvino.opset17 import grouped_matmul
    from openvino.utils import replace_node
    from openvino.utils.node_factory import NodeFactory
finally:
    if _hide_converter:
        del sys.modules[_CONVERTER]

__all__ = [
    "NodeFactory",
    "PagedAttentionOp",
    "grouped_matmul",
    "has_one_thread",
    "infer",
    "opset",
    "ov",
    "paged_attention_transformation",
    "replace_node",
    "shared_core",
]

_THREADS = "INFERENCE_NUM_THREADS"


@cache
def shared_core() -> Any:
    """Each Core swaps in a signal stack of its own. Freed out of order, they leave a dangling one,
    and the next signal crashes the process."""
    return ov.Core()


def has_one_thread(compiled: Any) -> bool:
    is_cpu = _THREADS in compiled.get_property("SUPPORTED_PROPERTIES")
    return is_cpu and bool(compiled.get_property(_THREADS) == 1)


def infer(request: Any, on_one_thread: bool, inputs: list[Any] | None = None) -> None:
    """On one thread, the blocking call hides any error and leaves the last outputs in place.

    On more it is the faster by a twentieth, since its caller is one of the threads.
    """
    if on_one_thread:
        request.start_async(inputs, share_inputs=True)
        request.wait()
    else:
        request.infer(inputs, share_inputs=True, share_outputs=True)
