"""Between Triton's ModelConfig and what clients see of a model."""

from typing import Any

from stoker.protocol.predictor import ModelInfo, TensorSpec
from stoker.tensor.kserve.protos import config_pb, to_json

ModelConfig = Any


def datatype_of(data_type: int) -> str:
    name: str = config_pb.DataType.Name(data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def data_type_of(datatype: str) -> int:
    return int(
        config_pb.DataType.Value("TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}")
    )


def describe(config: ModelConfig, version: str) -> ModelInfo:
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


def config_json(info: ModelInfo) -> dict[str, Any]:
    return to_json(config_pb.ModelConfig.FromString(info.config))
