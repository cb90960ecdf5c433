"""`register_model`: from a Python function to a model."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from stoker.config.server import DEFAULT_QUEUE_SIZE
from stoker.protocol.datatypes import DATATYPES, DTYPES, MAX_RANK
from stoker.protocol.errors import StokerError
from stoker.tensor.function_runner import Function, FunctionRunner, is_async, is_generator
from stoker.tensor.kserve.protos import ModelConfig, config_pb, data_type_of, model_info
from stoker.tensor.model import TensorModel
from stoker.tensor.padding import BUCKETS_PARAMETER, VALUES_PARAMETER, Padding

Specs = Mapping[str, tuple[Any, Sequence[int]]]

_VERSION = "1"
_CONCURRENT_CALLS = 256  # of a function that waits rather than computes
_ROUTE_WORDS = ("versions", "infer", "ready", "config", "stats")


@dataclass(frozen=True)
class FunctionModel:
    """A checked definition of a model, which can be instantiated on any event loop."""

    function: Function
    config: ModelConfig
    labels: Mapping[str, Sequence[str]]
    takes_parameters: bool

    def instantiate(self) -> TensorModel:
        config, count = self.config, self.config.instance_group[0].count
        info = model_info(config, _VERSION)
        runner = FunctionRunner(self.function, info, count, self.takes_parameters)
        if info.is_decoupled or (is_async(self.function) and not config.max_batch_size):
            count = _CONCURRENT_CALLS
        return TensorModel(config, _VERSION, [runner] * count, self.labels, self.takes_parameters)


REGISTERED_MODELS: dict[str, FunctionModel] = {}


def register_model(
    name: str,
    function: Function | None = None,
    *,
    inputs: Specs,
    outputs: Specs,
    max_batch_size: int = 0,
    max_queue_delay: float = 0,
    max_queue_size: int = DEFAULT_QUEUE_SIZE,
    instances: int = 1,
    labels: Mapping[str, Sequence[str]] | None = None,
    buckets: Sequence[int] | None = None,
    pad_values: Mapping[str, float] | None = None,
) -> Any:
    """Makes a function a model for `ModelServer`, and returns it. Without one, it is a decorator.

    `inputs` and `outputs` map names to a datatype and a shape, like `{"x": ("FP32", [-1, 4])}`. The
    function takes the inputs as NumPy arrays, by name. It returns a dict of outputs, a tuple of
    them, or the only one. It may be async. A generator gives a response for each value.

    With `max_batch_size`, every tensor has a batch axis in front of its listed shape, and requests
    are joined along it. They wait up to `max_queue_delay` seconds for others. `instances` is how
    many calls of a plain function run at once. `labels` name an output's classes.

    With `buckets`, the inputs' variable axis is padded to one of those sizes, with 0 or the input's
    entry in `pad_values`, so that requests of different lengths share a batch.
    """

    def register(function: Function) -> Function:
        parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
        if not all(parts) or name == "stats" or any(part in _ROUTE_WORDS for part in parts[1:]):
            raise StokerError(f"{name!r} cannot be a model's name")
        if not callable(function):
            raise StokerError(f"the model {name!r} needs a function, not {type(function).__name__}")
        _check_count("max_batch_size", max_batch_size, 0)
        _check_count("max_queue_size", max_queue_size, 1)
        _check_count("instances", instances, 1)
        if not isinstance(max_queue_delay, int | float) or not 0 <= max_queue_delay <= 3600:
            raise StokerError(f"max_queue_delay must be 0 to 3600 seconds, not {max_queue_delay!r}")
        if is_generator(function) and max_batch_size:
            raise StokerError("a generator answers one request at a time; leave out max_batch_size")

        config = config_pb.ModelConfig(name=name, backend="python", max_batch_size=max_batch_size)
        _add_tensors(config.input, inputs, "inputs")
        _add_tensors(config.output, outputs, "outputs")
        if not outputs:
            raise StokerError(f"the model {name!r} needs at least one output")
        if unknown := (labels or {}).keys() - outputs.keys():
            raise StokerError(f"labels names {min(unknown)!r}, which is no output")
        config.version_policy.latest.num_versions = 1
        config.instance_group.add(
            name=name, count=instances, kind=config_pb.ModelInstanceGroup.KIND_CPU
        )
        if is_generator(function):
            config.model_transaction_policy.decoupled = True
        config.dynamic_batching.max_queue_delay_microseconds = math.ceil(max_queue_delay * 1e6)
        config.dynamic_batching.default_queue_policy.max_queue_size = max_queue_size
        takes_parameters = _match_arguments(function, config)
        if buckets is not None:
            if isinstance(buckets, str) or not isinstance(buckets, Iterable):
                raise StokerError(f"buckets must be a list of sizes, not {buckets!r}")
            config.parameters[BUCKETS_PARAMETER].string_value = ",".join(map(str, buckets))
            pairs = (f"{key}={value}" for key, value in (pad_values or {}).items())
            config.parameters[VALUES_PARAMETER].string_value = ",".join(pairs)
            Padding.of(config, model_info(config, _VERSION))  # so that a mistake shows here
        copied = {output: list(classes) for output, classes in (labels or {}).items()}
        REGISTERED_MODELS[name] = FunctionModel(function, config, copied, takes_parameters)
        return function

    return register if function is None else register(function)


def _check_count(name: str, value: object, lowest: int) -> None:
    if type(value) is not int or not lowest <= value <= 2**20:
        raise StokerError(f"{name} must be an integer from {lowest} to {2**20}, not {value!r}")


def _add_tensors(entries: Any, specs: Specs, where: str) -> None:
    example = "like {'x': ('FP32', [-1, 4])}"
    if not isinstance(specs, Mapping):
        raise StokerError(f"{where} must map names to a datatype and a shape, {example}")
    for name, spec in specs.items():
        try:
            kind, (*shape,) = spec
            is_valid = all(isinstance(size, Integral) and -1 <= int(size) < 2**48 for size in shape)
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid or not isinstance(name, str) or not name or len(shape) >= MAX_RANK:
            raise StokerError(f"{where} has {name!r}: {spec!r}, which is not {example}")
        entries.add(name=name, data_type=data_type_of(_datatype(name, kind)), dims=map(int, shape))


def _datatype(name: str, kind: Any) -> str:
    if isinstance(kind, str) and kind in DTYPES:
        return kind
    try:
        dtype = np.dtype(kind)
        if kind is not None:
            return "BYTES" if dtype.kind in "SU" else DATATYPES[dtype]
    except (TypeError, KeyError):
        pass
    raise StokerError(f"{name!r} has the datatype {kind!r}; use NumPy's or {', '.join(DTYPES)}")


def _match_arguments(function: Function, config: ModelConfig) -> bool:
    """Marks inputs that have a default as optional. Returns whether it takes `parameters`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in
        return False
    names = [entry.name for entry in config.input]
    takes_parameters = "parameters" in signature.parameters and "parameters" not in names
    try:
        signature.bind(**dict.fromkeys([*names, *(["parameters"] * takes_parameters)]))
    except TypeError as error:
        raise StokerError(
            f"the function of {config.name!r} must take its inputs by name ({', '.join(names)}): "
            f"{error}"
        ) from None
    for entry in config.input:
        argument = signature.parameters.get(entry.name)
        entry.optional = argument is not None and argument.default is not argument.empty
    return takes_parameters
