"""Inference over HTTP: JSON, followed by tensors in binary where the client wishes."""

import codecs
import json
from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import pydantic_core

from stoker.protocol.datatypes import (
    DATATYPES,
    DTYPES,
    MAX_RANK,
    Buffer,
    Tensor,
    check_layout,
    from_binary,
    from_values,
    to_binary,
)
from stoker.protocol.errors import RequestError, TooLargeError, first_line
from stoker.protocol.json_slices import Limits, parse_in_slices
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, Tensors
from stoker.tensor.kserve.known_requests import (
    MAX_KNOWN_BYTES,
    KnownRequest,
    Memory,
    has_plain_inputs,
)
from stoker.tensor.kserve.request_checks import (
    add_tensor,
    check_counts,
    class_count,
    refuse_shared_memory,
)

T = TypeVar("T")

_Integer = Annotated[int, msgspec.Meta(ge=-(2**63))]
_Parameters = dict[str, bool | _Integer | float | str]

_LIMITS = Limits(containers=2**22, strings=2**22)
_WHOLE_BYTES = 2**22  # of JSON, past which parsing it at once would hold up other requests
_BINARY_ONLY = ("FP16", "BF16")
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}


class Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Body(msgspec.Struct):
    inputs: list[Input]
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None
    id: str | None = None


_encode = msgspec.json.Encoder().encode


class Parsed(msgspec.Struct):
    request: InferRequest
    wants_binary: Callable[[str], object]  # for an output
    has_binary_inputs: bool = False  # and no others


_known: Memory[tuple[KnownRequest, Callable[[str], object]]] = Memory()
_known_heads: Memory[bytes] = Memory()  # the JSON of responses whose outputs are all binary


def read_whole(info: ModelInfo, version: str, body: Buffer, json_size: int | None) -> Parsed:
    """`json_size` is the Inference-Header-Content-Length, if the request has that header."""
    if json_size is None:
        return read_request(info.name, version, body, memoryview(b""))
    if json_size > len(body):
        raise RequestError(
            f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)}"
        )
    if not json_size:
        return read_raw_request(info, memoryview(body))
    key = None
    if json_size <= MAX_KNOWN_BYTES:
        key = info.name, version, len(body), bytes(body[:json_size])
        if known := _known.get(key):
            return Parsed(known[0].with_tensors(body), known[1])
    parsed = read_request(info.name, version, body[:json_size], memoryview(body)[json_size:])
    request = parsed.request
    if key and parsed.has_binary_inputs and not request.id and has_plain_inputs(request):
        *starts, _ = accumulate(
            (each.nbytes for each in request.inputs.values()), initial=json_size
        )
        _known.remember(key, (KnownRequest(request, starts), parsed.wants_binary))
    return parsed


def read_request(model: str, version: str, header: Buffer, binary: memoryview) -> Parsed:
    body = parse_json(header, _Body)
    check_counts(body.inputs, body.outputs or ())
    inputs: Tensors = {}
    used = 0
    for entry in body.inputs:
        name, settings = entry.name, entry.parameters or {}
        refuse_shared_memory(name, settings)
        size = settings.get("binary_data_size")
        if size is None:
            tensor = from_json(entry)
        elif entry.data is not None:
            raise RequestError(f"{name!r} has both data and binary_data_size")
        elif type(size) is not int or not 0 <= size <= len(binary) - used:
            raise RequestError(
                f"{name!r} has a binary_data_size of {size!r}, but {len(binary) - used} bytes are "
                "left after Inference-Header-Content-Length"
            )
        else:
            tensor = from_binary(name, entry.datatype, entry.shape, binary[used : used + size])
            used += size
        add_tensor(inputs, name, tensor)
    if used < len(binary):
        raise RequestError(f"{len(binary) - used} bytes at the end of the body belong to no input")

    parameters = body.parameters or {}
    if parameters and any(type(value) is int and value >= 2**64 for value in parameters.values()):
        raise RequestError("a parameter does not fit in 64 bits")
    default = parameters.pop("binary_data_output", False)
    outputs, is_binary = {}, {}
    for output in body.outputs or ():
        settings = output.parameters or {}
        outputs[output.name] = class_count(output.name, settings)
        is_binary[output.name] = settings.get("binary_data", default)
    request = InferRequest(model, version, inputs, outputs, parameters, body.id or "")
    has_binary_inputs = all(entry.data is None for entry in body.inputs)
    return Parsed(request, lambda name: is_binary.get(name, default), has_binary_inputs)


def read_raw_request(info: ModelInfo, data: memoryview) -> Parsed:
    """Reads a body that is nothing but the model's one input, as a batch of one."""
    if len(info.inputs) != 1:
        raise RequestError(f"a raw request needs a model with one input, not {len(info.inputs)}")
    (spec,) = info.inputs
    shape = [1, *spec.shape[1:]] if info.max_batch_size else list(spec.shape)
    if shape.count(-1) > 1:
        raise RequestError(f"the shape of {spec.name!r} cannot be told from a raw request's size")
    known = [abs(size) for size in shape]
    if spec.datatype == "BYTES":
        tensor = from_values(spec.name, "BYTES", known, [bytes(data)])
    else:
        step = check_layout(spec.name, spec.datatype, known) * DTYPES[spec.datatype].itemsize
        shape = [len(data) // (step or 1) if size < 0 else size for size in shape]
        tensor = from_binary(spec.name, spec.datatype, shape, data)
    return Parsed(InferRequest(info.name, info.version, {spec.name: tensor}), lambda name: True)


def write_response(parsed: Parsed, response: InferResponse) -> list[Buffer]:
    """The parts of the body: the JSON, and then each binary tensor."""
    request, tensors = parsed.request, response.outputs
    data = {name: to_binary(each) for name, each in tensors.items() if parsed.wants_binary(name)}
    if request.id or response.parameters or len(data) < len(tensors):
        return [_response_json(parsed, response, data), *data.values()]
    layout = [(name, each.dtype, each.shape, len(data[name])) for name, each in tensors.items()]
    if (head := _known_heads.get(key := (request.model, response.version, *layout))) is None:
        _known_heads.remember(key, head := _response_json(parsed, response, data))
    return [head, *data.values()]


def _response_json(parsed: Parsed, response: InferResponse, binary: dict[str, Buffer]) -> bytes:
    outputs = []
    is_finite = True
    for name, tensor in response.outputs.items():
        datatype = DATATYPES[tensor.dtype]
        entry = {"name": name, "datatype": datatype, "shape": tensor.shape}
        if name in binary:
            entry["parameters"] = {"binary_data_size": len(binary[name])}
        else:
            entry["data"] = to_json(name, datatype, tensor)
            is_finite = is_finite and (tensor.dtype.kind != "f" or np.isfinite(tensor).all())
        outputs.append(entry)
    body: dict[str, Any] = {"model_name": parsed.request.model, "model_version": response.version}
    if parsed.request.id:
        body["id"] = parsed.request.id
    if response.parameters:
        body["parameters"] = response.parameters
    body["outputs"] = outputs
    return _encode(body) if is_finite else json.dumps(body).encode()


def parse_json(header: Buffer, kind: type[T]) -> T:
    try:
        if len(header) > _WHOLE_BYTES:
            data = bytes(header).removeprefix(codecs.BOM_UTF8)
            parse = partial(pydantic_core.from_json, allow_inf_nan=True)
            return msgspec.convert(parse_in_slices(data, parse, _LIMITS), kind)
        try:
            return msgspec.json.decode(header, type=kind)
        except msgspec.DecodeError:
            # The slower parser also takes NaN and Infinity, as Triton does, and a BOM.
            given = json.loads(bytes(header))
            json.dumps(given, ensure_ascii=False).encode()  # refuses a lone surrogate
            return msgspec.convert(given, kind)
    except TooLargeError:
        raise
    except msgspec.ValidationError as error:
        raise RequestError(f"the request is not valid: {error}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {first_line(error)}") from None


def from_json(entry: Input) -> Tensor:
    name, datatype, values = entry.name, entry.datatype, entry.data
    check_layout(name, datatype, entry.shape)
    if datatype in _BINARY_ONLY:
        raise RequestError(f"{name!r} is {datatype}, which can only be sent as binary data")
    if not isinstance(values, list):
        raise RequestError(f"{name!r} needs data, as an array, or binary_data_size")
    found = set(map(type, values))
    for _ in range(MAX_RANK):
        if found != {list}:
            break
        values = list(chain.from_iterable(values))
        found = set(map(type, values))
    if wrong := found - _JSON_TYPES[DTYPES[datatype].kind]:
        example = next(value for value in values if type(value) in wrong)
        shown = "unevenly nested arrays" if isinstance(example, list) else type(example).__name__
        raise RequestError(f"{name!r} is {datatype}, but holds {shown} values")
    if datatype == "BYTES":
        values = [text.encode() for text in values]
    return from_values(name, datatype, entry.shape, values)


def to_json(name: str, datatype: str, tensor: Tensor) -> Any:
    if datatype in _BINARY_ONLY:
        raise RequestError(f"the output {name!r} is {datatype}; ask for it with binary_data")
    if datatype != "BYTES":
        return tensor.ravel().tolist()
    try:
        return [item.decode() for item in tensor.flat]
    except UnicodeDecodeError:
        raise RequestError(
            f"the output {name!r} is not UTF-8; ask for it with binary_data"
        ) from None
