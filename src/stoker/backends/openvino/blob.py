"""A compiled CPU model as bytes without its weights, and the model again from those bytes.

OpenVINO's own import fails on paged attention: the export drops the node's `rt_info`, where the
CPU reads the sizes of its heads. An op extension can make that node anew, but is not consulted
when OpenVINO is also asked to fetch weights from a file. So both are done by extensions. The
export's XML is rewritten to name them, in the callback that OpenVINO offers for encrypting it.
"""

import io
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from xml.etree import ElementTree

from stoker.backends.openvino import paged_attention
from stoker.backends.openvino.nodes import Node
from stoker.backends.openvino.runtime import opset, ov, replace_node, shared_core
from stoker.protocol.arrays import Bytes

_OPSET = "stoker"
_CALLBACKS = "CACHE_ENCRYPTION_CALLBACKS"
_LEAST_LEFT_OUT_BYTES = 2**12  # a smaller constant is quicker to store than to make in Python
# A constant that is read from a file remembers its place there, and a weightless export omits it.
_CONSTANT_IN_FILE = """<net version="11"><layers>
<layer id="0" name="{name}" type="Const" version="opset1">
<data element_type="{dtype}" shape="{shape}" offset="{offset}" size="{size}"/>
<output><port id="0" precision="{dtype}"/></output></layer>
<layer id="1" name="result" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""

_weights: ContextVar[Bytes] = ContextVar("weights")  # of the model that is being imported


def is_exportable(node: Node) -> bool:
    if node.get_type_name() == "Constant":
        # Codes in groups are reshaped as they are compiled, and forget their place in the file.
        is_grouped = len(node.shape) > 2 and node.get_element_type().bitwidth <= 8
        return not is_grouped or bool(node.get_byte_size() < _LEAST_LEFT_OUT_BYTES)
    # This is compiled, as experts are, to a GatherMatmul, which OpenVINO's own reader lacks.
    return bool(node.get_type_name() != "GroupedMatMul")


def prepare_export(model: Any, weights: Bytes) -> dict[str, Any]:
    """Marks the constants that lie in `weights`. Returns the properties to compile with."""
    whole = _tensor(weights)
    for node in model.get_ops():
        if node.get_type_name() != "Constant" or node.get_byte_size() < _LEAST_LEFT_OUT_BYTES:
            continue
        offset = node.get_tensor_view().data.ctypes.data - weights.ctypes.data
        if 0 <= offset < len(weights):
            text = _CONSTANT_IN_FILE.format(
                name=node.friendly_name,
                dtype=node.get_element_type().get_type_name(),
                shape=",".join(map(str, node.shape)),
                offset=offset,
                size=node.get_byte_size(),
            )
            (result,) = shared_core().read_model(text.encode(), whole).get_results()
            replace_node(node, result.input_value(0).get_node())
    rewrite = partial(_name_extensions, paged_attention.head_sizes(model))
    return {"CACHE_MODE": "OPTIMIZE_SIZE", _CALLBACKS: [rewrite, _unchanged]}


def export_blob(compiled: Any) -> memoryview:
    compiled.export_model(stream := io.BytesIO())
    return stream.getbuffer()


def import_blob(blob: Bytes, weights: Bytes, properties: dict[str, Any]) -> Any:
    """The model reads both arrays in place, and does not keep them alive."""
    _add_extensions()
    token = _weights.set(weights)
    try:
        callbacks = {_CALLBACKS: [_unchanged, _unchanged]}
        return shared_core().import_model(_tensor(blob), "CPU", properties | callbacks)
    finally:
        _weights.reset(token)


def _tensor(data: Bytes) -> Any:
    return ov.Tensor(data, ov.Shape([len(data)]), ov.Type.u8)


def _unchanged(text: bytes) -> bytes:
    return text


def _name_extensions(head_sizes: dict[str, dict[str, int]], text: bytes) -> bytes:
    net = ElementTree.fromstring(text)
    for layer in net.iter("layer"):
        place = layer.find("rt_info/attribute[@name='WeightlessCacheAttribute']")
        if layer.get("type") == "Const" and place is not None:
            added = place.attrib
        elif layer.get("type") == paged_attention.OP_NAME:
            added = {key: str(size) for key, size in head_sizes[layer.attrib["name"]].items()}
        else:
            continue
        layer.findall("data")[0].attrib.update(added)
        layer.attrib.update(type=f"Kept{layer.get('type')}", version=_OPSET)
    return bytes(ElementTree.tostring(net))


def _constant(inputs: list[Node], attributes: dict[str, str]) -> Node:
    start, size = int(attributes["bin_offset"]), int(attributes["original_size"])
    shape = ov.Shape([int(each) for each in attributes["shape"].split(",") if each])
    stored, wanted = (_element_type(attributes[key]) for key in ("original_dtype", "element_type"))
    tensor = ov.Tensor(_weights.get()[start : start + size], shape, stored)
    node = ov.op.Constant(tensor, shared_memory=True)
    if stored == wanted:
        return node
    opset.convert(node, wanted).evaluate([converted := ov.Tensor(wanted, shape)], [tensor])
    return ov.op.Constant(converted, shared_memory=True)


def _element_type(name: str) -> Any:
    """From either of its spellings in the XML, such as `FP16` and `f16`."""
    return getattr(ov.Type, "boolean" if name == "BOOL" else name.lower().replace("fp", "f"))


@cache
def _add_extensions() -> None:
    constant = "bin_offset", "original_size", "original_dtype", "element_type", "shape"
    _add_extension("Const", constant, _constant)
    _add_extension(paged_attention.OP_NAME, paged_attention.ATTRIBUTES, paged_attention.restore)


def _add_extension(
    name: str, keys: tuple[str, ...], make: Callable[[list[Node], dict[str, str]], Node]
) -> None:
    type_info = ov.DiscreteTypeInfo(f"Kept{name}", _OPSET)

    class Maker(ov.Op):  # type: ignore[misc]
        """OpenVINO's reader calls these in turn, and puts the node of `outputs` in the graph."""

        def __init__(self) -> None:
            super().__init__(self)

        def get_type_info(self) -> Any:
            return type_info

        def set_arguments(self, inputs: list[Node]) -> None:
            self._inputs = inputs

        def visit_attributes(self, visitor: Any) -> bool:
            self._values = dict.fromkeys(keys, "")
            visitor.on_attributes(self._values)
            return False

        def outputs(self) -> Any:
            return make(self._inputs, self._values).outputs()

    shared_core().add_extension(ov.OpExtension(Maker))
