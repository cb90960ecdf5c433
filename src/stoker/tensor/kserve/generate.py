"""Triton's `generate` routes, which take and give a flat JSON object of tensors."""

import json
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from stoker.protocol.datatypes import DATATYPES, MAX_RANK, Buffer, Tensor
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.predictor import InferRequest, InferResponse, ModelInfo, Predictor, TensorSpec
from stoker.server.errors import describe_for_kserve
from stoker.server.http_responses import CancellableResponse, EventStream, Respond
from stoker.tensor.kserve import http_messages
from stoker.tensor.kserve.request_checks import add_tensor, check_counts
from stoker.utils.lanes import off_loop_if_large


def read_request(info: ModelInfo, version: str, body: Buffer) -> InferRequest:
    """A field is an input if the model has one of that name, and otherwise a parameter."""
    fields = http_messages.parse_json(body or b"{}", dict[str, Any])
    specs = {spec.name: spec for spec in info.inputs}
    nested = {} if "parameters" in specs else fields.pop("parameters", None) or {}
    if not isinstance(nested, dict):
        raise RequestError("parameters must be an object")
    if not isinstance(request_id := fields.get("id", ""), str) and "id" not in specs:
        raise RequestError("id must be a string")
    request = InferRequest(info.name, version, {}, id=request_id if "id" not in specs else "")
    entries = []
    for name, value in (*fields.items(), *nested.items()):
        if name in specs:
            entries.append(_entry(specs[name], value))
        elif isinstance(value, bool | float | str) or (
            isinstance(value, int) and -(2**63) <= value < 2**64
        ):
            request.parameters[name] = value
        else:
            raise RequestError(
                f"{name!r} is no input of the model, so it must be a string, a boolean or a "
                "number of 64 bits"
            )
    check_counts(entries, ())
    for entry in entries:
        add_tensor(request.inputs, entry.name, http_messages.from_json(entry))
    return request


def generate(predictor: Predictor, request: InferRequest, is_streamed: bool) -> Response:
    """A client that leaves cancels its request."""

    async def run(respond: Respond) -> None:
        async with aclosing(predictor.stream(request)) as responses:
            first = await anext(responses, None)  # so that a refusal is a status
            if is_streamed:
                async with aclosing(_events(request, first, responses)) as events:
                    return await respond(EventStream(events))
            if first is None or await anext(responses, None) is not None:
                raise RequestError(
                    f"the model {request.model!r} did not give exactly one response; "
                    "use generate_stream"
                )
        return await respond(
            Response(await _written(request, first), 200, None, "application/json")
        )

    return CancellableResponse(run)


async def _events(
    request: InferRequest, response: InferResponse | None, rest: AsyncIterator[InferResponse]
) -> AsyncGenerator[bytes, None]:
    try:
        while response is not None:
            yield b"data: %b\n\n" % await _written(request, response)
            response = await anext(rest, None)
    except StokerError as error:
        yield b"data: %b\n\n" % msgspec.json.encode(describe_for_kserve(error)[1])


def _entry(spec: TensorSpec, value: Any) -> http_messages.Input:
    """Nested arrays keep their shape. A flat one fills the fixed axes, then the last free one."""
    values = value if isinstance(value, list) else [value]
    shape: list[int] = []
    inner: Any = values
    while isinstance(inner, list) and len(shape) <= MAX_RANK:
        shape.append(len(inner))
        inner = inner[0] if inner else None
    if len(shape) > 1:
        shape = [1] * (len(spec.shape) - len(shape)) + shape
        return http_messages.Input(spec.name, spec.datatype, shape, values)
    shape = [abs(size) for size in spec.shape]
    free = [axis for axis, size in enumerate(spec.shape) if size < 0]
    if free and (fixed := math.prod(shape)):
        shape[free[-1]] = len(values) // fixed
    if math.prod(shape) != len(values):
        raise RequestError(
            f"{spec.name!r} has {len(values)} elements, which do not fill the shape "
            f"{list(spec.shape)}"
        )
    return http_messages.Input(spec.name, spec.datatype, shape, values)


async def _written(request: InferRequest, response: InferResponse) -> bytes:
    size = sum(tensor.size for tensor in response.outputs.values())
    return await off_loop_if_large(size, partial(_write, request, response))


def _write(request: InferRequest, response: InferResponse) -> bytes:
    fields: dict[str, Any] = {name: _values(name, each) for name, each in response.outputs.items()}
    fields |= response.parameters | {"model_name": request.model, "model_version": response.version}
    if request.id:
        fields["id"] = request.id
    # Not msgspec, which would write NaN as null.
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode()


def _values(name: str, tensor: Tensor) -> Any:
    values = http_messages.to_json(name, DATATYPES[tensor.dtype], tensor)
    return values[0] if len(values) == 1 else values
