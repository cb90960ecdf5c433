"""ONNX models on ONNX Runtime, which has strings, 64-bit arithmetic and all of ONNX's operators."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.protocol.datatypes import Tensor, as_tensor
from stoker.protocol.errors import RequestError, StokerError, first_line
from stoker.protocol.predictor import Tensors
from stoker.tensor.kserve.protos import ModelConfig
from stoker.tensor.repository.checks import finish_config
from stoker.tensor.repository.graphs.graph import (
    GraphRunner,
    Port,
    RuntimeLimitError,
    all_tensors,
    complete_config,
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import

import onnxruntime

_DATATYPES = {
    "tensor(bool)": "BOOL",
    "tensor(string)": "BYTES",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    **{f"tensor({u}int{n})": f"{u.upper()}INT{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
}
_FATAL = 4  # a log level; its errors are raised too, and may quote a request


def load_on_onnx_runtime(path: Path, config: ModelConfig, threads: int) -> list[GraphRunner]:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL
    # Threads that spin between batches would take the processor from the server.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # it has an exception for each of its status codes
        raise RuntimeLimitError(f"ONNX Runtime cannot load {path.name}: {_cause(error)}") from None
    inputs, outputs = session.get_inputs(), session.get_outputs()
    complete_config(config, list(map(_port, inputs)), list(map(_port, outputs)))
    infer = partial(_infer, session, [entry.name for entry in all_tensors(config)[1]])
    return [GraphRunner(infer, config) for _ in range(finish_config(config))]


def _port(argument: Any) -> Port:
    shape = [size if isinstance(size, int) else -1 for size in argument.shape]
    datatype = _DATATYPES.get(argument.type, argument.type)
    # It shows an unknown rank as it does a scalar, so the config may say either.
    return Port(argument.name, {argument.name}, datatype, shape, may_lack_rank=not shape)


def _infer(session: Any, names: list[str], inputs: Tensors) -> Tensors:
    given = {
        name: _as_text(name, tensor) if tensor.dtype.hasobject else tensor
        for name, tensor in inputs.items()
    }
    try:
        results = session.run(names, given)
    except Exception as error:
        raise StokerError(f"ONNX Runtime cannot run the request: {_cause(error)}") from None
    return dict(zip(names, map(as_tensor, results), strict=True))


def _as_text(name: str, tensor: Tensor) -> Tensor:
    try:
        texts = [item.decode() for item in tensor.flat]
    except UnicodeDecodeError:
        raise RequestError(f"{name!r} is not UTF-8, as ONNX's strings must be") from None
    return np.array(texts, object).reshape(tensor.shape)


def _cause(error: Exception) -> str:
    return first_line(error).removeprefix("[ONNXRuntimeError] : ")[:400]
