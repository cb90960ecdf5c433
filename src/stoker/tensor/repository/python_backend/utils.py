"""What a model imports as `triton_python_backend_utils`. The names are Triton's."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.protocol import datatypes
from stoker.tensor.repository.python_backend.messages import Failure, Item, Response

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2

_Json = dict[str, Any]
# In the order of Triton's numbers for them, from 1.
_TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16".split()  # noqa: SIM905

TRITON_STRING_TO_NUMPY = {
    f"TYPE_{name}".replace("BYTES", "STRING"): datatypes.DTYPES[name].type for name in _TYPES
}

_model_dir = ""  # set by the host


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED = range(6)
    ALREADY_EXISTS, CANCELLED = 6, 7

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


_STATUSES = {
    TritonError.NOT_FOUND: 404,
    TritonError.INVALID_ARG: 400,
    TritonError.UNAVAILABLE: 503,
    TritonError.UNSUPPORTED: 501,
    TritonError.ALREADY_EXISTS: 400,
    TritonError.CANCELLED: 400,
}


class Tensor:
    def __init__(self, name: str, array: datatypes.Tensor) -> None:
        if not isinstance(array, np.ndarray | np.generic):
            raise TritonModelException(
                f"{name!r} must be a NumPy array, not {type(array).__name__}"
            )
        self._name, self._array = name, array

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        return Tensor(
            name, np.from_dlpack(tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor))
        )

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> datatypes.Tensor:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class _Capsule:
    """NumPy takes a DLPack capsule only from an object that offers one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: _Json | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        is_plain = error is not None and not isinstance(error, TritonError)
        self._error: Any = TritonError(str(error)) if is_plain else error
        self._parameters = dict(parameters or {})
        if not all(
            isinstance(value, bool | int | float | str) for value in self._parameters.values()
        ):
            raise TritonModelException(
                "a response's parameters must be numbers, strings or booleans"
            )

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> Any:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def _message(self, number: int, is_final: bool) -> Response:
        if self._error is not None:
            failure = Failure(_STATUSES.get(self._error.code(), 500), self._error.message())
            return Response(number, None, {}, failure, is_final)
        outputs = {each.name(): datatypes.as_tensor(each.as_numpy()) for each in self._tensors}
        return Response(number, outputs, self._parameters, None, is_final)


class InferenceResponseSender:
    def __init__(self, number: int, write: Callable[[Response], None]) -> None:
        self._number = number
        self._write = write
        self._is_closed = self._is_cancelled = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self._is_closed:
            raise TritonModelException("the response sender has been closed")
        is_final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if response is None and not is_final:
            raise TritonModelException("send needs a response, or the final flag")
        empty = Response(self._number, None, {}, None, True)
        self._write(empty if response is None else response._message(self._number, is_final))
        self._is_closed = is_final

    def is_cancelled(self) -> bool:
        return self._is_cancelled


class InferenceRequest:
    def __init__(self, item: Item, sender: InferenceResponseSender) -> None:
        self._item = item
        self._sender = sender

    def inputs(self) -> list[Tensor]:
        return [Tensor(name, array) for name, array in self._item.inputs.items()]

    def requested_output_names(self) -> set[str]:
        return set(self._item.outputs)

    def request_id(self) -> str:
        return self._item.id

    def correlation_id(self) -> Any:
        return self._item.parameters.get("sequence_id", 0)

    def flags(self) -> int:
        start, end = (
            bool(self._item.parameters.get(f"sequence_{key}")) for key in ("start", "end")
        )
        return start | end << 1

    def timeout(self) -> Any:
        return self._item.parameters.get("timeout", 0)

    def parameters(self) -> str:
        return json.dumps(self._item.parameters, separators=(",", ":"))

    def get_response_sender(self) -> InferenceResponseSender:
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()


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
    array = request._item.inputs.get(name)
    return None if array is None else Tensor(name, array)


def get_output_tensor_by_name(response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in response.output_tensors() if each.name() == name), None)


def get_input_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _named(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: _Json, name: str) -> _Json | None:
    return _named(model_config.get("output", ()), name)


def using_decoupled_model_transaction_policy(model_config: _Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type]


def triton_to_numpy_type(number: int) -> Any:
    return datatypes.DTYPES[_TYPES[number - 1]].type


def numpy_to_triton_type(dtype: Any) -> int:
    return _TYPES.index(datatypes.DATATYPES.get(np.dtype(dtype), "BYTES")) + 1


def serialize_byte_tensor(tensor: datatypes.Tensor) -> bytes:
    return bytes(datatypes.to_binary(datatypes.as_tensor(tensor)))


def deserialize_bytes_tensor(encoded: bytes) -> datatypes.Tensor:
    return np.array(datatypes.split_elements("the tensor", encoded, len(encoded)), object)


def _named(entries: Sequence[_Json], name: str) -> _Json | None:
    return next((entry for entry in entries if entry["name"] == name), None)
