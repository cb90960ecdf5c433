"""What the runtimes share: completing a config from a graph, and running batches on a thread."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from stoker.protocol.datatypes import DTYPES
from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import Tensors
from stoker.tensor.call import Call, Runner, send_outputs, stack_inputs
from stoker.tensor.kserve.protos import ModelConfig, data_type_of, datatype_of
from stoker.tensor.sequence_controls import hidden_tensors
from stoker.tensor.signature import fits

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's


class RuntimeLimitError(StokerError):
    """The runtime cannot run the graph, though another might."""


class Port(NamedTuple):
    """An input or an output of a graph."""

    name: str
    aliases: set[str]  # all of its names
    datatype: str  # KServe's, or the runtime's own word for a type that it cannot serve
    shape: list[int] | None  # None if even the rank is unknown
    may_lack_rank: bool = False  # a config's dims then overrule the shape


class GraphRunner(Runner):
    def __init__(self, infer: Callable[[Tensors], Tensors], config: ModelConfig) -> None:
        """`infer` blocks, and returns arrays that its next call leaves alone."""
        self._infer = infer
        self._is_batched = config.max_batch_size > 0
        self._thread = ThreadPoolExecutor(1, f"stoker-{config.name}")

    async def run(self, calls: list[Call]) -> None:
        loop = asyncio.get_running_loop()
        outputs = await loop.run_in_executor(self._thread, lambda: self._infer(stack_inputs(calls)))
        send_outputs(calls, outputs, self._is_batched)

    async def close(self) -> None:
        self._thread.shutdown(wait=False)


def all_tensors(config: ModelConfig) -> tuple[list[Any], list[Any]]:
    """The config's entries for all that the graph takes and gives, with controls and states."""
    inputs, outputs = hidden_tensors(config)
    return [*config.input, *inputs], [*config.output, *outputs]


def complete_config(config: ModelConfig, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Fills in what the config leaves out, and checks the rest against the graph."""
    has_dims = any(entry.dims for entry in (*config.input, *config.output))
    can_batch = all(port.shape and port.shape[0] == -1 for port in (*inputs, *outputs))
    if not config.max_batch_size and not has_dims and can_batch:
        config.max_batch_size = _DEFAULT_MAX_BATCH_SIZE
        if not config.HasField("sequence_batching"):
            config.dynamic_batching.SetInParent()
    listed_inputs, listed_outputs = ({e.name for e in side} for side in all_tensors(config))
    for port in inputs:
        if listed_inputs.isdisjoint(port.aliases):
            config.input.add(name=port.name)
    for port in () if config.output else outputs:
        if listed_outputs.isdisjoint(port.aliases):
            config.output.add(name=port.name)
    for entries, ports in zip(all_tensors(config), (inputs, outputs), strict=True):
        for entry in entries:
            _complete_entry(entry, _find(ports, entry.name), config.max_batch_size > 0)


def model_shape(entry: Any, is_batched: bool) -> list[int]:
    return [-1] * is_batched + list(
        entry.reshape.shape if entry.HasField("reshape") else entry.dims
    )


def _complete_entry(entry: Any, port: Port, is_batched: bool) -> None:
    if port.datatype not in DTYPES:
        raise RuntimeLimitError(
            f"{entry.name!r} has the type {port.datatype}, which is not supported"
        )
    entry.data_type = entry.data_type or data_type_of(port.datatype)
    if (listed := datatype_of(entry.data_type)) != port.datatype:
        raise StokerError(f"{entry.name!r} is {port.datatype}, but the config says {listed}")
    if getattr(entry, "optional", False):
        raise StokerError(f"{entry.name!r} is optional, which is not supported in a graph")
    if (shape := port.shape) is None or (port.may_lack_rank and entry.dims):
        if not entry.dims:
            raise StokerError(f"the graph does not give the rank of {entry.name!r}; set its dims")
        return
    if not entry.dims:
        entry.dims.extend(shape[is_batched:] or [1])
        if not shape[is_batched:]:  # Triton has no scalars
            entry.reshape.SetInParent()
    wanted = model_shape(entry, is_batched)
    if not fits(wanted, shape) or (is_batched and shape[0] != -1):
        note = ", with the batch axis that max_batch_size adds" if is_batched else ""
        raise StokerError(
            f"{entry.name!r} has the shape {shape}, but the config says {wanted}{note}"
        )
    if not entry.HasField("reshape") and hasattr(entry, "optional"):
        entry.dims[:] = map(max, entry.dims, shape[is_batched:])  # so that requests are checked


def _find(ports: Sequence[Port], name: str) -> Port:
    for port in ports:
        if name in port.aliases:
            return port
    raise StokerError(f"the graph has no {name!r}; it has {', '.join(p.name for p in ports)}")
