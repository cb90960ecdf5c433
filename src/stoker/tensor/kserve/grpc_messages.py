"""ModelInferRequest and ModelInferResponse, to and from their bytes.

protobuf would copy a tensor twice in each direction, so raw contents are cut out of a large
message before it is parsed, and are appended to one after it is serialised.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from stoker.protocol.datatypes import (
    DATATYPES,
    Buffer,
    Tensor,
    check_layout,
    from_binary,
    from_values,
    to_binary,
)
from stoker.protocol.errors import RequestError, TooLargeError
from stoker.protocol.predictor import InferRequest, InferResponse, Parameters, Tensors
from stoker.tensor.kserve.known_requests import (
    MAX_KNOWN_BYTES,
    KnownRequest,
    Memory,
    has_plain_inputs,
)
from stoker.tensor.kserve.protos import service_pb
from stoker.tensor.kserve.request_checks import (
    MAX_PARSED_BYTES,
    add_tensor,
    check_counts,
    class_count,
    refuse_shared_memory,
)

# Field numbers.
_RAW_INPUTS, _RAW_OUTPUTS, _STREAMED_RESPONSE = 7, 6, 2
_LARGE_BYTES = 2**16
_MAX_FIELDS = 10_000  # Python steps over each, so a message with more is left to protobuf
_KEY_BYTES = 16  # fewer than a request has before its raw contents

# By a message's length and first bytes: what lies where around its tensors, and the request.
_known: Memory[tuple[list[tuple[bytes, int]], KnownRequest]] = Memory()

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def parse_request(payload: bytes) -> tuple[Any, Sequence[Buffer]]:
    """The message and its raw contents, so that a stream has the id before `read_request` fails."""
    rest, raw = _cut_out(payload, _RAW_INPUTS)
    if len(rest) > MAX_PARSED_BYTES:
        raise TooLargeError(
            f"apart from raw contents, the message is larger than the limit of "
            f"{MAX_PARSED_BYTES} bytes"
        )
    message = service_pb.ModelInferRequest.FromString(rest)
    return message, raw or message.raw_input_contents


def read_request(message: Any, raw: Sequence[Buffer]) -> InferRequest:
    check_counts(message.inputs, message.outputs)
    outputs = {}
    for output in message.outputs:
        settings = _parameters(output.parameters)
        outputs[output.name] = class_count(output.name, settings)
    inputs = _tensors(message.inputs, raw)
    parameters = _parameters(message.parameters)
    return InferRequest(
        message.model_name, message.model_version, inputs, outputs, parameters, message.id
    )


def read_unary_request(payload: bytes) -> InferRequest:
    key = len(payload), payload[:_KEY_BYTES]
    if known := _known.get(key):
        for piece, start in known[0]:
            if not payload.startswith(piece, start):
                break
        else:
            return known[1].with_tensors(payload)
    message, raw = parse_request(payload)
    request = read_request(message, raw)
    if raw and not request.id and has_plain_inputs(request):
        _remember(key, payload, request)
    return request


def _remember(key: Hashable, payload: bytes, request: InferRequest) -> None:
    """Only if the raw contents end the message, where protobuf's libraries put them."""
    sizes = [tensor.nbytes for tensor in request.inputs.values()]
    marks = [_field_start(_RAW_INPUTS, size) for size in sizes]
    end = len(payload) - sum(sizes) - sum(map(len, marks))
    if not 0 <= end <= MAX_KNOWN_BYTES:
        return
    pieces, starts = [(payload[:end], 0)], []
    try:  # What precedes them must be whole fields, or a tensor's bytes could pass for a mark.
        if service_pb.ModelInferRequest.FromString(payload[:end]).raw_input_contents:
            return
    except DecodeError:
        return
    for mark, size in zip(marks, sizes, strict=True):
        pieces.append((mark, end))
        starts.append(end + len(mark))
        end += len(mark) + size
    if all(payload.startswith(*each) for each in pieces):
        _known.remember(key, (pieces, KnownRequest(request, starts)))


def write_request(request: InferRequest) -> bytes:
    message = service_pb.ModelInferRequest(
        model_name=request.model, model_version=request.version, id=request.id
    )
    for name, num_classes in request.outputs.items():
        output = message.outputs.add(name=name)
        _set_parameters(output.parameters, {"classification": num_classes} if num_classes else {})
    _set_parameters(message.parameters, request.parameters)
    for name, tensor in request.inputs.items():
        message.inputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
    return b"".join([message.SerializeToString(), *_raw_contents(request.inputs, _RAW_INPUTS)])


def read_response(message: Any, raw: Sequence[Buffer] = ()) -> InferResponse:
    outputs = _tensors(message.outputs, raw or message.raw_output_contents)
    return InferResponse(message.model_version, outputs, _parameters(message.parameters))


def parse_response(payload: bytes) -> InferResponse:
    rest, raw = _cut_out(payload, _RAW_OUTPUTS)
    return read_response(service_pb.ModelInferResponse.FromString(rest), raw)


def write_response(request: InferRequest, response: InferResponse, *, streamed: bool) -> bytes:
    """A ModelInferResponse, or a ModelStreamInferResponse that holds one."""
    layout = tuple([(name, each.dtype, each.shape) for name, each in response.outputs.items()])
    parts: list[Buffer] = [_response_start(request.model, response.version, layout)]
    if request.id or response.parameters:  # protobuf merges messages that follow one another
        message = service_pb.ModelInferResponse(id=request.id)
        _set_parameters(message.parameters, response.parameters)
        parts.append(message.SerializeToString())
    parts += _raw_contents(response.outputs, _RAW_OUTPUTS)
    if streamed:
        parts.insert(0, _field_start(_STREAMED_RESPONSE, sum(map(len, parts))))
    return b"".join(parts)


def _tensors(entries: Sequence[Any], raw: Sequence[Buffer]) -> Tensors:
    if raw and len(raw) != len(entries):
        raise RequestError(f"there are {len(entries)} tensors, but raw contents for {len(raw)}")
    tensors: Tensors = {}
    for index, entry in enumerate(entries):
        name = entry.name
        refuse_shared_memory(name, entry.parameters)
        if not raw:
            tensor = _from_contents(entry)
        elif entry.HasField("contents") and entry.contents.ListFields():
            raise RequestError(f"{name!r} has typed contents, which cannot be mixed with raw ones")
        else:
            tensor = from_binary(name, entry.datatype, entry.shape[:], raw[index])
        add_tensor(tensors, name, tensor)
    return tensors


def _from_contents(entry: Any) -> Tensor:
    name, datatype, shape = entry.name, entry.datatype, entry.shape[:]
    check_layout(name, datatype, shape)
    if datatype not in _CONTENTS:
        raise RequestError(f"{name!r} is {datatype}, which can only be sent as raw contents")
    for field, _ in entry.contents.ListFields():
        if field.name != _CONTENTS[datatype]:
            raise RequestError(f"{name!r} is {datatype}, but has {field.name}")
    return from_values(name, datatype, shape, getattr(entry.contents, _CONTENTS[datatype]))


@lru_cache(1024)
def _response_start(model: str, version: str, layout: tuple[tuple[str, Any, Any], ...]) -> bytes:
    message = service_pb.ModelInferResponse(model_name=model, model_version=version)
    for name, dtype, shape in layout:
        message.outputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    return bytes(message.SerializeToString())


def _raw_contents(tensors: Tensors, number: int) -> list[Buffer]:
    parts: list[Buffer] = []
    for tensor in tensors.values():
        data = to_binary(tensor)
        parts += _field_start(number, len(data)), data
    return parts


def _parameters(given: Mapping[str, Any]) -> Parameters:
    if not given:
        return {}
    return {name: value for name in given for _, value in given[name].ListFields()}


def _set_parameters(target: Any, parameters: Parameters) -> None:
    for name, value in parameters.items():
        if isinstance(value, bool):
            kind = "bool"
        elif isinstance(value, int):
            kind = "int64" if value < 2**63 else "uint64"
        else:
            kind = "string" if isinstance(value, str) else "double"
        setattr(target[name], f"{kind}_param", value)


@lru_cache(1024)
def _field_start(number: int, size: int) -> bytes:
    start = bytearray([number << 3 | 2])
    while size >= 0x80:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    start.append(size)
    return bytes(start)


def _cut_out(payload: bytes, number: int) -> tuple[bytes, list[Buffer]]:
    """The message without one repeated field, and views of that field's values."""
    if len(payload) < _LARGE_BYTES:
        return payload, []
    whole, kept, cut = memoryview(payload), list[Buffer](), list[Buffer]()
    end = 0
    for _ in range(_MAX_FIELDS):
        begin = end
        tag, end = _varint(payload, end)
        if tag & 7 != 2:  # every field that is known here has a length
            break
        size, start = _varint(payload, end)
        end = start + size
        if end > len(payload):
            break
        if tag >> 3 == number:
            cut.append(whole[start:end])
        else:
            kept.append(whole[begin:end])
        if end == len(payload):
            return b"".join(kept), cut
    return payload, []


def _varint(payload: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(payload[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError
