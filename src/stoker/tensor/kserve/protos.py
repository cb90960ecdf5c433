"""Triton's protobuf messages.

They are tritonclient's own. A second copy of the package `inference` would clash with it in any
process that imports both.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message
from tritonclient.grpc import model_config_pb2, service_pb2

config_pb: Any = model_config_pb2
service_pb: Any = service_pb2

FINAL_RESPONSE = "triton_final_response"
WANTS_END = "triton_enable_empty_final_response"


def to_json(message: Any) -> dict[str, Any]:
    """As Triton writes it: with defaults, and with numbers that protobuf's JSON would quote."""
    result = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        result[field.name] = _value(getattr(message, field.name), field.enum_type)
    return result


def _value(value: Any, enum: Any) -> Any:
    if isinstance(value, Message):
        return to_json(value)
    if isinstance(value, Mapping):
        return {str(key): _value(item, None) for key, item in value.items()}
    if not isinstance(value, bool | int | float | str | bytes):
        return [_value(item, enum) for item in value]
    return enum.values_by_number[value].name if enum and value in enum.values_by_number else value
