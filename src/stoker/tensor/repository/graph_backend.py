"""ONNX and OpenVINO models, on OpenVINO."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from stoker.backends.openvino.runtime import ov, shared_core
from stoker.protocol.datatypes import DTYPES, Tensor
from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import Tensors
from stoker.tensor.call import Call, send_outputs, stack_inputs
from stoker.tensor.kserve.protos import ModelConfig, data_type_of, datatype_of
from stoker.tensor.repository import exactness
from stoker.tensor.signature import fits

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's
_DATATYPES = {
    "boolean": "BOOL",
    "bf16": "BF16",
    **{f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


class Graph:
    """A model file, read by OpenVINO. The methods block for seconds, so call them on a thread."""

    def __init__(self, path: Path) -> None:
        self._core = shared_core()
        try:
            self._model = self._core.read_model(path)
        except Exception as error:  # each of OpenVINO's readers has an exception of its own
            raise StokerError(f"OpenVINO cannot read {path.name}: {_cause(error)}") from None

    def complete(self, config: ModelConfig) -> None:
        """Fills in what the config leaves out, and checks the rest against the graph."""
        sides = (config.input, self._model.inputs), (config.output, self._model.outputs)
        shapes = [_shape(port) for _, ports in sides for port in ports]
        has_dims = any(entry.dims for entries, _ in sides for entry in entries)
        can_batch = all(shape and shape[0] == -1 for shape in shapes)
        if not config.max_batch_size and not has_dims and can_batch:
            config.max_batch_size = _DEFAULT_MAX_BATCH_SIZE
            config.dynamic_batching.SetInParent()
        listed = {entry.name for entry in config.input}
        for port in self._model.inputs:
            if listed.isdisjoint(port.get_names()):
                config.input.add(name=_name(port))
        for port in () if config.output else self._model.outputs:
            config.output.add(name=_name(port))
        for entries, ports in sides:
            for entry in entries:
                _complete_entry(entry, _find(ports, entry.name), config.max_batch_size > 0)
        exactness.check_precision(config)

    def compile(self, config: ModelConfig, num_instances: int, threads: int) -> list["GraphRunner"]:
        # Sizes that the config fixes let OpenVINO choose faster kernels.
        shapes = {e.name: _model_shape(e, config.max_batch_size > 0) for e in config.input}
        for name, shape in shapes.items():
            own = _shape(self._model.input(name)) or shape
            shapes[name] = list(map(max, shape, own))
        properties = {
            "EXECUTION_MODE_HINT": "ACCURACY",  # else it computes in bf16 where the CPU can
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": min(num_instances, threads),
            "ENABLE_CPU_PINNING": False,
        }
        try:
            self._model.reshape(shapes)
            checks = exactness.add_range_checks(self._model)
            compiled = self._core.compile_model(self._model, "CPU", properties)
        except RuntimeError as error:
            raise StokerError(f"OpenVINO cannot compile it: {_cause(error)}") from None
        return [GraphRunner(compiled, config, checks) for _ in range(num_instances)]


class GraphRunner:
    def __init__(
        self, compiled: Any, config: ModelConfig, checks: list[exactness.RangeCheck]
    ) -> None:
        self._request = compiled.create_infer_request()
        self._range_checks = checks
        self._is_batched = config.max_batch_size > 0
        self._input_types = {e.name: compiled.input(e.name).element_type for e in config.input}
        self._output_dtypes = {e.name: DTYPES[datatype_of(e.data_type)] for e in config.output}
        self._thread = ThreadPoolExecutor(1, f"stoker-{config.name}")

    async def run(self, calls: list[Call]) -> None:
        outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._infer, calls)
        send_outputs(calls, outputs, self._is_batched)

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _infer(self, calls: list[Call]) -> Tensors:
        inputs = stack_inputs(calls)
        try:
            for name, tensor in inputs.items():
                exactness.check_input(name, tensor)
                self._request.set_tensor(name, _shared(tensor, self._input_types[name]))
            self._request.infer()
        except RuntimeError as error:
            raise StokerError(f"OpenVINO cannot run the request: {_cause(error)}") from None
        for check in self._range_checks:
            check.check(self._request.get_output_tensor(check.output).data)
        outputs = {}
        for name, dtype in self._output_dtypes.items():
            result = self._request.get_tensor(name)
            # A copy, since the next batch overwrites it. OpenVINO shows bf16 as float16.
            outputs[name] = result.data.view(dtype).copy()
        return outputs


def _shared(tensor: Tensor, element_type: Any) -> Any:
    if not tensor.size:
        return ov.Tensor(element_type, list(tensor.shape))
    return ov.Tensor(tensor.reshape(-1).view(np.uint8), ov.Shape(list(tensor.shape)), element_type)


def _complete_entry(entry: Any, port: Any, is_batched: bool) -> None:
    kind = port.element_type.get_type_name()
    if kind not in _DATATYPES:
        raise StokerError(f"{entry.name!r} has the type {kind}, which is not supported in a graph")
    entry.data_type = entry.data_type or data_type_of(_DATATYPES[kind])
    if (listed := datatype_of(entry.data_type)) != _DATATYPES[kind]:
        raise StokerError(f"{entry.name!r} is {_DATATYPES[kind]}, but the config says {listed}")
    if getattr(entry, "optional", False):
        raise StokerError(f"{entry.name!r} is optional, which is not supported in a graph")
    if (shape := _shape(port)) is None:
        if not entry.dims:
            raise StokerError(f"the graph does not give the rank of {entry.name!r}; set its dims")
        return
    if not entry.dims:
        entry.dims.extend(shape[is_batched:] or [1])
        if not shape[is_batched:]:  # Triton has no scalars
            entry.reshape.SetInParent()
    wanted = _model_shape(entry, is_batched)
    if not fits(wanted, shape) or (is_batched and shape[0] != -1):
        note = ", with the batch axis that max_batch_size adds" if is_batched else ""
        raise StokerError(
            f"{entry.name!r} has the shape {shape}, but the config says {wanted}{note}"
        )
    if not entry.HasField("reshape") and hasattr(entry, "optional"):
        entry.dims[:] = map(max, entry.dims, shape[is_batched:])  # so that requests are checked


def _model_shape(entry: Any, is_batched: bool) -> list[int]:
    return [-1] * is_batched + list(
        entry.reshape.shape if entry.HasField("reshape") else entry.dims
    )


def _shape(port: Any) -> list[int] | None:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return None
    return [size.get_length() if size.is_static else -1 for size in shape]


def _name(port: Any) -> str:
    """The name that the model's author gave a tensor, which its node keeps among several."""
    own = port.get_node().get_friendly_name().partition("/sink_port")[0]
    if not port.get_names():
        port.get_tensor().set_names({own})
    return str(own if own in port.get_names() else port.get_any_name())


def _find(ports: list[Any], name: str) -> Any:
    for port in ports:
        if name in port.get_names():
            return port
    raise StokerError(f"the graph has no {name!r}; it has {', '.join(map(_name, ports))}")


def _cause(error: Exception) -> str:
    """OpenVINO's message, without the places in its source that it begins with."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    kept = [line for line in lines if line and "src/" not in line and "http" not in line]
    return " ".join(kept)[:400] or type(error).__name__
