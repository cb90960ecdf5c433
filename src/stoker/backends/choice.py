"""Choosing and loading a back end. Each is imported only if it is chosen."""

from stoker.checkpoint.source import Checkpoint
from stoker.core.backend import Backend
from stoker.core.config import EngineConfig
from stoker.models.ops import Model


def load_backend(
    config: EngineConfig, checkpoint: Checkpoint, model: Model, max_model_len: int, threads: int
) -> Backend:
    from stoker.backends.openvino.backend import OpenVINOBackend

    return OpenVINOBackend(config, checkpoint, model, max_model_len, threads)
