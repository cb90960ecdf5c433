"""The details of a model that no store lists, such as one in a folder."""

from dataclasses import replace
from hashlib import sha256

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.hub import offline
from stoker.config.engine import EngineConfig
from stoker.models.pooling import resolve_task
from stoker.multimodal.placement import ImageSupport
from stoker.protocol.errors import StokerError
from stoker.protocol.generator import Task
from stoker.protocol.stored import StoredModel
from stoker.runtime.model_plan import ModelPlan, locate_model
from stoker.runtime.pooling.scorer import override_config


def inspect_model(name: str, config: EngineConfig) -> StoredModel:
    """Of a model that the stores do not list, or not with these settings."""
    try:
        with offline():
            override_config(checkpoint := locate_model(config), config)
            stored = _of_checkpoint(name, checkpoint, resolve_task(checkpoint, config.runner))
    except OSError as error:
        raise StokerError(f"cannot read {error.filename}: {error.strerror}") from None
    length = checkpoint.config.language_model().get("max_position_embeddings")
    return replace(stored, context_length=length if type(length) is int else None)


def stored_of_plan(name: str, plan: ModelPlan) -> StoredModel:
    return replace(
        _of_checkpoint(name, plan.checkpoint, plan.task),
        num_parameters=sum(weight.size for weight in set(plan.model.weights)),
        context_length=plan.model.max_len,
        has_vision=isinstance(plan.renderer.images, ImageSupport),
    )


def _of_checkpoint(name: str, checkpoint: Checkpoint, task: Task) -> StoredModel:
    files = [(path.name, path.stat()) for path in checkpoint.weight_files]
    stamps = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in files]
    other = "openvino" if checkpoint.is_exported else "safetensors"
    return StoredModel(
        name,
        size=sum(stat.st_size for _, stat in files),
        modified=max((stat.st_mtime for _, stat in files), default=0),
        digest=sha256(repr(stamps).encode()).hexdigest(),
        format="gguf" if checkpoint.is_gguf else other,
        family=str(checkpoint.config.get("model_type", "")),
        task=task,
    )
