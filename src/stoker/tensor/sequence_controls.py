"""What `sequence_batching` adds to a request's inputs: control tensors and implicit state."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.protocol.datatypes import DTYPES, Tensor, check_range, from_binary
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.predictor import ModelInfo, Parameters, Tensors
from stoker.tensor.kserve.protos import ModelConfig, config_pb, data_type_of, datatype_of
from stoker.tensor.signature import fits

_DEFAULT_IDLE_MICROSECONDS = 1_000_000  # Triton's

_KINDS = config_pb.ModelSequenceBatching.Control
_FALSE_AND_TRUE = {
    "int32_false_true": "INT32",
    "fp32_false_true": "FP32",
    "bool_false_true": "BOOL",
}
_ID_DATATYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")
_MAX_ID_LENGTH = 128  # Triton's


class Position(NamedTuple):
    """A request's place in a sequence. The id 0 stands for no sequence."""

    id: int | str = 0
    is_start: bool = False
    is_end: bool = False

    @classmethod
    def of(cls, parameters: Parameters) -> "Position":
        given = parameters.get("sequence_id", 0)
        if not (type(given) is int and given >= 0) and not (
            isinstance(given, str) and len(given) <= _MAX_ID_LENGTH
        ):
            raise RequestError(
                "the parameter sequence_id must be a positive integer, or a string of up to "
                f"{_MAX_ID_LENGTH} characters"
            )
        start, end = parameters.get("sequence_start", False), parameters.get("sequence_end", False)
        if not (isinstance(start, bool) and isinstance(end, bool)):
            raise RequestError("the parameters sequence_start and sequence_end must be booleans")
        return cls(given or 0, start, end)


def idle_seconds(info: ModelInfo) -> float | None:
    """For how long the model keeps an idle sequence. None if it has no `sequence_batching`."""
    config = config_pb.ModelConfig.FromString(info.config)
    if not config.HasField("sequence_batching"):
        return None
    idle: int = config.sequence_batching.max_sequence_idle_microseconds
    return (idle or _DEFAULT_IDLE_MICROSECONDS) / 1e6


class SequenceInputs:
    """Makes the tensors that the server gives a sequence's requests. Shapes are of one request."""

    def __init__(self, config: ModelConfig, folder: Path | None) -> None:
        """`folder` is the model's, which may hold files of initial state."""
        settings = config.sequence_batching
        self._batch_axis = (1,) * bool(config.max_batch_size)
        self._controls = list(_controls(settings))
        self._states = list(settings.state)
        self.initial_state = {
            state.input_name: _initial(state, folder)[(None,) * len(self._batch_axis)]
            for state in self._states
        }

    def controls(self, position: Position) -> Tensors:
        """With no id, those of a slot that has no request in this batch."""
        flags = {
            _KINDS.CONTROL_SEQUENCE_START: position.is_start,
            _KINDS.CONTROL_SEQUENCE_END: position.is_end,
            _KINDS.CONTROL_SEQUENCE_READY: bool(position.id),
        }
        tensors = {}
        for name, kind, datatype, values in self._controls:
            value = values[flags[kind]] if values else _id_value(name, datatype, position.id)
            tensors[name] = np.array([value], DTYPES[datatype]).reshape(*self._batch_axis, 1)
        return tensors

    def next_state(self, outputs: Tensors) -> Tensors:
        """Copies of the states among a response's outputs, under the names of their inputs."""
        states = {}
        for state in self._states:
            if (tensor := outputs.get(state.output_name)) is None:
                continue
            datatype, shape = datatype_of(state.data_type), [*self._batch_axis, *state.dims]
            if tensor.dtype != DTYPES[datatype] or not fits(tensor.shape, shape):
                raise StokerError(
                    f"the model's state {state.output_name!r} is not {datatype} of shape {shape}"
                )
            states[state.input_name] = tensor.copy()
        return states


def hidden_tensors(config: ModelConfig) -> tuple[list[Any], list[Any]]:
    """The inputs and outputs that a model has for its sequences, as entries of a config."""
    settings, listed = config.sequence_batching, {entry.name for entry in config.output}
    inputs = [
        config_pb.ModelInput(name=each.name, data_type=data_type_of(each.datatype), dims=[1])
        for each in _controls(settings)
    ]
    outputs = []
    for state in settings.state:
        layout = {"data_type": state.data_type, "dims": state.dims}
        inputs.append(config_pb.ModelInput(name=state.input_name, **layout))
        if state.output_name not in listed:
            outputs.append(config_pb.ModelOutput(name=state.output_name, **layout))
    return inputs, outputs


def finish_sequence_batching(config: ModelConfig) -> None:
    """Checks the section, and fills in Triton's defaults."""
    settings = config.sequence_batching
    settings.max_sequence_idle_microseconds = (
        settings.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS
    )
    if settings.HasField("oldest"):
        oldest = settings.oldest
        if oldest.max_candidate_sequences < 0:
            raise StokerError("max_candidate_sequences must not be negative")
        if any(not 0 < size <= config.max_batch_size for size in oldest.preferred_batch_size):
            raise StokerError(
                f"each preferred_batch_size must be from 1 to {config.max_batch_size}"
            )
        if config.max_batch_size and not oldest.preferred_batch_size:
            oldest.preferred_batch_size.append(config.max_batch_size)
    elif not 0 <= settings.direct.minimum_slot_utilization <= 1:
        raise StokerError("minimum_slot_utilization must be from 0 to 1")
    for state in settings.state:
        if not (state.output_name and state.dims and state.data_type) or min(state.dims) < -1:
            raise StokerError(
                f"the state {state.input_name!r} needs an output_name, a data_type and dims"
            )
    names = Counter(entry.name for entry in (*config.input, *hidden_tensors(config)[0]))
    for name, count in names.items():
        if not name or count > 1:
            raise StokerError(
                f"each input, control input and state needs a name of its own, but {count} "
                f"have {name!r}"
            )


def blank(tensor: Tensor) -> Tensor:
    return _zeros(tensor.shape, tensor.dtype)


class _Control(NamedTuple):
    name: str
    kind: int
    datatype: str
    values: tuple[Any, ...]  # for false and true; empty for the sequence's id


def _controls(settings: Any) -> Iterator[_Control]:
    seen = set()
    for entry in settings.control_input:
        if len(entry.control) != 1:
            raise StokerError(f"the control input {entry.name!r} needs exactly one control")
        (control,) = entry.control
        if control.kind in seen:
            raise StokerError(f"two control inputs are {_KINDS.Kind.Name(control.kind)}")
        seen.add(control.kind)
        given = [field for field in _FALSE_AND_TRUE if getattr(control, field)]
        if control.kind == _KINDS.CONTROL_SEQUENCE_CORRID:
            if given or (datatype := datatype_of(control.data_type)) not in _ID_DATATYPES:
                raise StokerError(
                    f"the control input {entry.name!r} needs only a data_type: TYPE_STRING, or an "
                    "integer of 32 or 64 bits"
                )
            yield _Control(entry.name, control.kind, datatype, ())
        elif len(given) != 1 or len(values := tuple(getattr(control, given[0]))) != 2:
            raise StokerError(
                f"the control input {entry.name!r} needs two values in one of "
                f"{', '.join(_FALSE_AND_TRUE)}"
            )
        else:
            yield _Control(entry.name, control.kind, _FALSE_AND_TRUE[given[0]], values)


def _id_value(name: str, datatype: str, sequence_id: int | str) -> int | bytes:
    if sequence_id and isinstance(sequence_id, str) != (datatype == "BYTES"):
        wanted = "a string" if datatype == "BYTES" else "an integer"
        raise RequestError(f"this model's sequence_id must be {wanted}, for its input {name!r}")
    if isinstance(sequence_id, str):
        return sequence_id.encode()
    if datatype == "BYTES":
        return b""
    check_range("sequence_id", sequence_id, sequence_id, DTYPES[datatype])
    return sequence_id


def _initial(state: Any, folder: Path | None) -> Tensor:
    name, datatype = state.input_name, datatype_of(state.data_type)
    if not state.initial_state:
        return _zeros([abs(size) for size in state.dims], DTYPES[datatype])
    initial, *others = state.initial_state
    shape = list(initial.dims)
    is_like = initial.data_type == state.data_type and fits(shape, state.dims)
    if others or not is_like or min(shape) < 0 or math.prod(shape) >= 2**32:
        raise StokerError(
            f"the state {name!r} takes one initial_state, with its data_type and fixed dims "
            f"that match {list(state.dims)}"
        )
    if not initial.data_file or folder is None:
        return _zeros(shape, DTYPES[datatype])
    file = f"initial_state/{initial.data_file}"
    try:
        return from_binary(file, datatype, shape, (folder / file).read_bytes())
    except OSError as error:
        raise StokerError(f"cannot read {file}: {error.strerror}") from None


def _zeros(shape: Any, dtype: np.dtype[Any]) -> Tensor:
    return np.full(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype)
