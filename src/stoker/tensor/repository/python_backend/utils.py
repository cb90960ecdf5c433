"""What a model imports as `triton_python_backend_utils`. The names are Triton's."""

# ruff: noqa: F401

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.tensor.repository.python_backend import messages
from stoker.tensor.repository.python_backend.errors import TritonError, TritonModelException
from stoker.tensor.repository.python_backend.inference import (
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceRequest,
    InferenceResponse,
    InferenceResponseSender,
    InferenceTrace,
    ResponseIterator,
)
from stoker.tensor.repository.python_backend.metrics import Metric, MetricFamily, MetricKind, ask
from stoker.tensor.repository.python_backend.tensor import (
    TRITON_STRING_TO_NUMPY,
    Tensor,
    as_text,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)

TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 1

_Json = dict[str, Any]

_model_dir = ""  # set by the host


@dataclass
class PreferredMemory:
    """Only a preference: every tensor is in the CPU's memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class ModelConfig:
    """What `auto_complete_config` is given. Whatever config.pbtxt sets stands."""

    def __init__(self, pbtxt_json: str) -> None:
        self._config: _Json = json.loads(pbtxt_json)

    def as_dict(self) -> _Json:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        self._config["max_batch_size"] = self._config["max_batch_size"] or max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, policy: _Json) -> None:
        self._config.setdefault("model_transaction_policy", policy)

    def add_input(self, entry: _Json) -> None:
        self._add(self._config["input"], entry)

    def add_output(self, entry: _Json) -> None:
        self._add(self._config["output"], entry)

    def _add(self, entries: list[_Json], entry: _Json) -> None:
        if (listed := _named(entries, entry["name"])) is None:
            entries.append(dict(entry))
            return
        for key, value in entry.items():
            if listed.get(key) in (None, [], "TYPE_INVALID"):
                listed[key] = value


class Logger:
    ERROR, WARNING, INFO, VERBOSE = logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        logging.getLogger("stoker.model").log(level, "%s", message)

    log_info = staticmethod(lambda message: Logger.log(message))
    log_warn = staticmethod(lambda message: Logger.log(message, Logger.WARNING))
    log_error = staticmethod(lambda message: Logger.log(message, Logger.ERROR))
    log_verbose = staticmethod(lambda message: Logger.log(message, Logger.VERBOSE))


def get_model_dir() -> str:
    return _model_dir


def get_input_tensor_by_name(request: InferenceRequest, name: str) -> Tensor | None:
    array = request._arrays.get(name)
    return None if array is None else Tensor(name, array)


def get_output_tensor_by_name(response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in response.output_tensors() if each.name() == name), None)


def get_input_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _named(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _named(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: _Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    model, version = as_text(model_name), as_text(model_version)
    return bool(ask(lambda number: messages.IsReady(number, model, version)))


def _named(entries: Sequence[_Json], name: str) -> _Json | None:
    return next((entry for entry in entries if entry["name"] == name), None)
