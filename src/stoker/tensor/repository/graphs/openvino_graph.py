"""ONNX and OpenVINO models, on OpenVINO."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.backends.openvino.runtime import has_one_thread, infer, ov, shared_core
from stoker.protocol.datatypes import DTYPES, Tensor
from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import Tensors
from stoker.tensor.kserve.protos import ModelConfig, datatype_of
from stoker.tensor.repository.checks import finish_config
from stoker.tensor.repository.graphs import exactness
from stoker.tensor.repository.graphs.graph import (
    GraphRunner,
    Port,
    RuntimeLimitError,
    all_tensors,
    complete_config,
    model_shape,
)

_DATATYPES = {
    "boolean": "BOOL",
    "bf16": "BF16",
    **{f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


def load_on_openvino(path: Path, config: ModelConfig, threads: int) -> list[GraphRunner]:
    try:
        model = shared_core().read_model(path)
    except Exception as error:  # each of OpenVINO's readers has an exception of its own
        raise RuntimeLimitError(f"OpenVINO cannot read {path.name}: {_cause(error)}") from None
    complete_config(config, list(map(_port, model.inputs)), list(map(_port, model.outputs)))
    exactness.check_precision(config)
    num_instances = finish_config(config)
    # Sizes that the config fixes let OpenVINO choose faster kernels.
    shapes = {e.name: model_shape(e, config.max_batch_size > 0) for e in all_tensors(config)[0]}
    for name, shape in shapes.items():
        shapes[name] = list(map(max, shape, _shape(model.input(name)) or shape))
    properties = {
        "EXECUTION_MODE_HINT": "ACCURACY",  # else it computes in bf16 where the CPU can
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": min(num_instances, threads),
        "ENABLE_CPU_PINNING": False,
    }
    try:
        model.reshape(shapes)
        checks = exactness.add_range_checks(model)
        compiled = shared_core().compile_model(model, "CPU", properties)
    except RuntimeError as error:
        raise RuntimeLimitError(f"OpenVINO cannot compile it: {_cause(error)}") from None
    new_instance = partial(_Instance, compiled, config, checks)
    return [GraphRunner(new_instance().infer, config) for _ in range(num_instances)]


class _Instance:
    def __init__(
        self, compiled: Any, config: ModelConfig, checks: list[exactness.RangeCheck]
    ) -> None:
        self._request = compiled.create_infer_request()
        self._has_one_thread = has_one_thread(compiled)
        self._range_checks = checks
        inputs, outputs = all_tensors(config)
        self._input_types = {e.name: compiled.input(e.name).element_type for e in inputs}
        self._output_dtypes = {e.name: DTYPES[datatype_of(e.data_type)] for e in outputs}

    def infer(self, inputs: Tensors) -> Tensors:
        try:
            for name, tensor in inputs.items():
                exactness.check_input(name, tensor)
                self._request.set_tensor(name, _shared(tensor, self._input_types[name]))
            infer(self._request, self._has_one_thread)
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


def _port(port: Any) -> Port:
    name, kind = _name(port), port.element_type.get_type_name()
    return Port(name, port.get_names(), _DATATYPES.get(kind, kind), _shape(port))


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


def _cause(error: Exception) -> str:
    """OpenVINO's message, without the places in its source that it begins with."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    kept = [line for line in lines if line and "src/" not in line and "http" not in line]
    return " ".join(kept)[:400] or type(error).__name__
