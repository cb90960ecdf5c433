"""Triton's protobuf messages, and conversions of its ModelConfig.

The messages are tritonclient's own. A second copy of the package `inference` would clash with it in
any process that imports both.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message
from tritonclient.grpc import model_config_pb2, service_pb2

from stoker.protocol.predictor import ModelInfo, TensorSpec

config_pb: Any = model_config_pb2
service_pb: Any = service_pb2
ModelConfig = Any  # a message of config_pb, which has no type stubs

# Triton's parameters: a stream's last response to a request, and the wish for an empty one.
FINAL_RESPONSE = "triton_final_response"
WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"


def to_json(message: Any) -> dict[str, Any]:
    """A message as Triton's JSON, which has defaults, and numbers where protobuf's has strings."""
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


def datatype_of(data_type: int) -> str:
    name: str = config_pb.DataType.Name(data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def data_type_of(datatype: str) -> int:
    return int(
        config_pb.DataType.Value("TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}")
    )


def model_info(config: ModelConfig, version: str) -> ModelInfo:
    batch_axis = (-1,) if config.max_batch_size else ()

    def spec(entry: Any) -> TensorSpec:
        shape = (*batch_axis, *entry.dims)
        is_optional = getattr(entry, "optional", False)
        return TensorSpec(entry.name, datatype_of(entry.data_type), shape, is_optional)

    return ModelInfo(
        config.name,
        version,
        config.platform or config.backend,
        tuple(map(spec, config.input)),
        tuple(map(spec, config.output)),
        config.max_batch_size,
        config.model_transaction_policy.decoupled,
        config.SerializeToString(deterministic=True),
    )
