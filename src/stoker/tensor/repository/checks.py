"""Checks a model's config, and refuses the features of Triton that Stoker lacks."""

import math
from collections import Counter
from typing import Any

from stoker.protocol.datatypes import DTYPES, MAX_RANK
from stoker.protocol.errors import StokerError
from stoker.tensor.kserve.protos import ModelConfig, config_pb, datatype_of
from stoker.tensor.sequence_controls import finish_sequence_batching

MAX_INSTANCES = 256

_GROUP = config_pb.ModelInstanceGroup


def check_supported(config: ModelConfig) -> None:
    """Refuses unsupported features. Settings that only tune Triton, like `optimization`, pass."""
    used = {
        "iterative_sequence": config.sequence_batching.iterative_sequence,
        "batch_input": config.batch_input,
        "batch_output": config.batch_output,
        "model_repository_agents": config.model_repository_agents.agents,
        "is_shape_tensor": any(entry.is_shape_tensor for entry in (*config.input, *config.output)),
        "KIND_GPU": any(g.kind == _GROUP.KIND_GPU or g.gpus for g in config.instance_group),
        "EXECUTION_ENV_PATH": "EXECUTION_ENV_PATH" in config.parameters,
    }
    if config.backend != "python":
        used["allow_ragged_batch"] = any(entry.allow_ragged_batch for entry in config.input)
        used["decoupled"] = config.model_transaction_policy.decoupled
    if names := [name for name, is_used in used.items() if is_used]:
        raise StokerError(
            f"{', '.join(names)} is not supported for it; `stoker triton-worker` serves such a "
            "model through Triton"
        )


def finish_config(config: ModelConfig) -> int:
    """Checks a completed config, fills in Triton's defaults, and returns the instance count."""
    if config.max_batch_size < 0:
        raise StokerError("max_batch_size must not be negative")
    if not config.output:
        raise StokerError("its config lists no output")
    for entries in (config.input, config.output):
        for name, count in Counter(entry.name for entry in entries).items():
            if not name or count > 1:
                raise StokerError(f"each tensor needs a name of its own, but {count} have {name!r}")
        for entry in entries:
            _check_tensor(entry)
    if config.HasField("dynamic_batching"):
        _finish_batching(config.dynamic_batching, config.max_batch_size)
    if config.HasField("sequence_batching"):
        finish_sequence_batching(config)
    if config.platform == "ensemble":
        return 0
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for number, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{number}"
        group.count, group.kind = group.count or 1, group.kind or _GROUP.KIND_CPU
    num_instances = sum(group.count for group in config.instance_group if not group.passive)
    if not 1 <= num_instances <= MAX_INSTANCES:
        raise StokerError(f"it must have 1 to {MAX_INSTANCES} instances, not {num_instances}")
    return int(num_instances)


def _check_tensor(entry: Any) -> None:
    if datatype_of(entry.data_type) not in DTYPES:
        raise StokerError(f"{entry.name!r} needs a data_type")
    dims, shape = list(entry.dims), list(entry.reshape.shape)
    if any(len(sizes) >= MAX_RANK or min(sizes, default=0) < -1 for sizes in (dims, shape)):
        raise StokerError(f"{entry.name!r} has the impossible dims {dims}")
    if entry.HasField("reshape") and (
        dims.count(-1) != shape.count(-1) or math.prod(dims) != math.prod(shape)
    ):
        raise StokerError(f"{entry.name!r} cannot be reshaped from {dims} to {shape}")


def _finish_batching(settings: Any, max_batch_size: int) -> None:
    if any(not 0 < size <= max_batch_size for size in settings.preferred_batch_size):
        raise StokerError(f"each preferred_batch_size must be from 1 to {max_batch_size}")
    if max_batch_size and not settings.preferred_batch_size:
        settings.preferred_batch_size.append(max_batch_size)
    if (
        settings.priority_levels
        and not 1 <= settings.default_priority_level <= settings.priority_levels
    ):
        raise StokerError(f"default_priority_level must be from 1 to {settings.priority_levels}")
