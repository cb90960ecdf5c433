"""Chooses a graph's runtime: OpenVINO, or for an ONNX model that it cannot run, ONNX Runtime."""

import logging
from importlib.util import find_spec
from pathlib import Path

from stoker.protocol.errors import StokerError
from stoker.tensor.kserve.protos import ModelConfig, config_pb
from stoker.tensor.repository.graphs.graph import GraphRunner, RuntimeLimitError

logger = logging.getLogger(__name__)

_RUNTIME = "stoker_runtime"  # a parameter in the config
_INSTALL = "ONNX Runtime is not installed; `pip install onnxruntime` adds it"


def load_graph(path: Path, config: ModelConfig, threads: int) -> list[GraphRunner]:
    """A runner for each instance. Completes `config` in place, and blocks for seconds."""
    is_onnx = config.backend == "onnxruntime"
    chosen = config.parameters[_RUNTIME].string_value if _RUNTIME in config.parameters else ""
    if chosen not in ("", "openvino", *["onnxruntime"] * is_onnx):
        raise StokerError(f"{_RUNTIME} must be openvino, or for an ONNX model, onnxruntime")
    if chosen == "onnxruntime":
        return _on_onnx_runtime(path, config, threads)

    from stoker.tensor.repository.graphs.openvino_graph import load_on_openvino

    written = config_pb.ModelConfig()
    written.CopyFrom(config)
    try:
        return load_on_openvino(path, config, threads)
    except RuntimeLimitError as error:
        if chosen or not is_onnx:
            raise
        limit = str(error)
    config.CopyFrom(written)
    try:
        runners = _on_onnx_runtime(path, config, threads)
    except RuntimeLimitError as error:
        raise StokerError(limit if str(error) == limit else f"{limit}; {error}") from None
    logger.info("%s runs on ONNX Runtime, and not on OpenVINO: %s", config.name, limit)
    return runners


def _on_onnx_runtime(path: Path, config: ModelConfig, threads: int) -> list[GraphRunner]:
    if find_spec("onnxruntime") is None:
        raise RuntimeLimitError(_INSTALL)

    from stoker.tensor.repository.graphs.onnx_runtime_graph import load_on_onnx_runtime

    return load_on_onnx_runtime(path, config, threads)
