"""Compiles a graph, or imports what an earlier start compiled.

Compiled models are entries of the weight cache. OpenVINO's own `CACHE_DIR` has no bound on its
size and no checksum, writes its files in place, and on a CPU cannot read a decoder back.
"""

import logging
import platform
from typing import Any, NamedTuple

import numpy as np

from stoker.backends.memory import free_host_memory
from stoker.backends.openvino.blob import export_blob, import_blob, is_exportable, prepare_export
from stoker.backends.openvino.entries import Entries
from stoker.backends.openvino.runtime import ov, shared_core
from stoker.protocol.arrays import Bytes
from stoker.protocol.errors import StokerError, last_line
from stoker.utils import host

logger = logging.getLogger(__name__)

_EXPORT_COPIES = 4  # that OpenVINO and its binding make of a blob on its way to Python


class Source(NamedTuple):
    """What a graph was made from."""

    weights: Bytes  # the file that its large constants lie in
    identity: str  # differs between two graphs of one checkpoint


class Compiled(NamedTuple):
    model: Any
    memory: tuple[Bytes, ...] = ()  # must outlive the model, which reads it in place


def load_compiled(
    entries: Entries, model: Any, source: Source | None, device: str, properties: dict[str, Any]
) -> Compiled:
    """Without a `source`, nothing is kept."""
    kept = None
    if source:
        settings = "compiled", source.identity, sorted(properties.items()), _target(device)
        kept = entries.open(settings, str, "compiled graphs")
    if not source or not kept:
        return Compiled(_compile(model, device, properties))
    if found := kept.load():
        try:
            imported = _import(blob := found[1], source.weights, device, properties)
        except RuntimeError as error:  # after a GPU's driver has changed, for one
            logger.warning("Compiling, since OpenVINO refuses %s: %s", kept.path, last_line(error))
        else:
            return Compiled(imported, (blob, source.weights))
    if not _can_be_exported(model, source, device):
        return Compiled(_compile(model, device, properties))
    exporting = prepare_export(model, source.weights) if device == "CPU" else {}
    compiled = _compile(model, device, properties | exporting)
    try:
        entries.write(kept, device, [np.frombuffer(export_blob(compiled), np.uint8)])
    except RuntimeError as error:
        logger.warning("The compiled graph is not kept: %s", last_line(error))
    return Compiled(compiled)


def _compile(model: Any, device: str, properties: dict[str, Any]) -> Any:
    try:
        return shared_core().compile_model(model, device, properties)
    except RuntimeError as error:
        raise StokerError(
            f"OpenVINO cannot compile the model for {device}: {last_line(error)}"
        ) from None


def _can_be_exported(model: Any, source: Source, device: str) -> bool:
    if device == "CPU":
        return all(map(is_exportable, model.get_ops()))
    if _EXPORT_COPIES * len(source.weights) > free_host_memory():
        logger.warning("The compiled graph is not kept: too little memory is free to export it")
        return False
    return True


def _import(blob: Bytes, weights: Bytes, device: str, properties: dict[str, Any]) -> Any:
    if device == "CPU":
        return import_blob(blob, weights, properties)
    # A GPU's export is whole, with the weights in the device's own layout.
    tensor = ov.Tensor(blob, ov.Shape([len(blob)]), ov.Type.u8)
    return shared_core().import_model(tensor, device, properties)


def _target(device: str) -> tuple[object, ...]:
    """The release and the hardware, which decide what a graph is compiled to."""
    names = "FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES"
    described = [shared_core().get_property(device, name) for name in names]
    return ov.get_version(), device, described, platform.machine(), sorted(host.cpu_flags())
