"""Reads and writes what the picker's protocol puts in ext_proc's messages."""

from collections.abc import Mapping
from typing import Any

from stoker.protocol.errors import RequestError
from stoker.protocol.kv_transfer import HEIRS_HEADER, PLAN_HEADER
from stoker.router.gateway.picker import Pick
from stoker.router.gateway.protos import OVERWRITE_IF_EXISTS_OR_ADD, ProcessingResponse
from stoker.server.errors import error_response, retry_headers

_DESTINATION = "x-gateway-destination-endpoint"
_NAMESPACE = "envoy.lb"
_ROUTERS_OWN = (PLAN_HEADER, HEIRS_HEADER)  # a client's are dropped, as on the router's own port
_PHASES = [
    f"{side}_{part}" for side in ("request", "response") for part in ("headers", "body", "trailers")
]


def phase_of(message: Any) -> str:
    for phase in _PHASES:
        if message.HasField(phase):
            return phase
    raise RequestError("the message holds no headers, body or trailers")


def headers_of(part: Any) -> dict[str, str]:
    return {
        each.key: each.raw_value.decode("latin-1") or each.value for each in part.headers.headers
    }


def subset_of(message: Any) -> set[str] | None:
    value = _metadata(message, f"{_NAMESPACE}.subset_hint", f"{_DESTINATION}-subset")
    if value is None:
        return None
    # Some gateways give one string with commas.
    texts = [value.string_value, *(each.string_value for each in value.list_value.values)]
    return {endpoint.strip() for text in texts for endpoint in text.split(",")}


def served_by(message: Any) -> str | None:
    value = _metadata(message, _NAMESPACE, f"{_DESTINATION}-served")
    return None if value is None else value.string_value


def proceed(phase: str, headers: Mapping[str, str] | None = None) -> Any:
    reply = ProcessingResponse()
    getattr(reply, phase).SetInParent()
    if headers:
        _set_headers(getattr(reply, phase).response.header_mutation, headers)
    return reply


def destination(phase: str, pick: Pick) -> Any:
    endpoints = ",".join(pick.endpoints)
    reply = proceed(phase)
    reply.dynamic_metadata.fields[_NAMESPACE].struct_value.fields[
        _DESTINATION
    ].string_value = endpoints
    if phase != "request_trailers":  # whose reply cannot reach the headers
        common = getattr(reply, phase).response
        _set_headers(common.header_mutation, {_DESTINATION: endpoints, **pick.headers})
        common.header_mutation.remove_headers.extend(
            name for name in _ROUTERS_OWN if name not in pick.headers
        )
        common.clear_route_cache = True  # a route may match on the header
    return reply


def chunk(phase: str, data: bytes, is_last: bool) -> Any:
    """A piece of a body. In full duplex, the gateway forwards only what is sent back to it."""
    streamed = {"streamed_response": {"body": data, "end_of_stream": is_last}}
    return ProcessingResponse(**{phase: {"response": {"body_mutation": streamed}}})


def error_reply(error: Exception, path: str) -> Any:
    """The error response that the router itself would have given at that path."""
    response = error_response(error, path)
    status = response.status_code
    reply = ProcessingResponse(
        immediate_response={"status": {"code": status}, "body": bytes(response.body)}
    )
    headers = {"content-type": "application/json", **retry_headers(status)}
    _set_headers(reply.immediate_response.headers, headers)
    return reply


def _metadata(message: Any, namespace: str, key: str) -> Any:
    for entry in message.metadata_context.filter_metadata:
        if entry.key == namespace and key in entry.value.fields:
            return entry.value.fields[key]
    return None


def _set_headers(mutation: Any, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        mutation.set_headers.add(
            header={"key": name.lower(), "raw_value": value.encode()},
            append_action=OVERWRITE_IF_EXISTS_OR_ADD,
        )
