"""What differs from one kind of device to another."""

import os
import re
from pathlib import Path

from stoker.backends.bucketing.strategies import bucketing_switch
from stoker.backends.torch.devices.base import Device
from stoker.backends.torch.devices.cuda import CudaDevice, PlainCudaDevice
from stoker.backends.torch.devices.gaudi import GaudiDevice
from stoker.backends.torch.devices.plain import CpuDevice, XpuDevice
from stoker.config.engine import EngineConfig
from stoker.protocol.errors import StokerError

# In the order in which `auto` prefers them.
DEVICES: dict[str, type[Device]] = {
    "cuda": CudaDevice,
    "hpu": GaudiDevice,
    "xpu": XpuDevice,
    "cpu": CpuDevice,
}


def visible_accelerator() -> str | None:
    return next((name for name, kind in DEVICES.items() if not kind.is_host and kind.count()), None)


def open_device(config: EngineConfig, threads: int, has_indexer: bool = False) -> Device:
    name = config.device.lower()
    name = visible_accelerator() or "cpu" if name == "auto" else name
    if not (match := re.fullmatch(r"([a-z]+)(?::(\d{1,2}))?", name)) or match[1] not in DEVICES:
        raise StokerError(f"PyTorch has no device {config.device}; use {', '.join(DEVICES)}")
    kind, index = DEVICES[match[1]], int(match[2] or 0)
    if index >= (count := kind.count()):
        raise StokerError(
            f"the device {config.device} is not available: this PyTorch can see "
            f"{count or 'no'} {match[1]} device{'s' * (count != 1)}"
        )
    if kind.has_kernels and has_indexer:
        kind = PlainCudaDevice
    is_static = config.static_shapes
    if is_static is None:
        has_buckets = config.bucket_strategy is not None or config.bucket_file is not None
        is_static = has_buckets or (
            kind.prefers_static and bucketing_switch(os.environ) is not False
        )
    if is_static or kind.has_kernels:
        kind.keep_graphs_in(_graph_folder(config.cache_folder))
    return kind(index, threads, is_static)


def _graph_folder(folder: Path) -> Path:
    # The compilers key what they keep by their own versions. It is code, so it is kept private.
    graphs = folder / "graphs-v1"
    try:
        graphs.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(graphs, os.W_OK):
            raise PermissionError(0, "it is read-only")
    except OSError as error:
        raise StokerError(
            f"cannot keep compiled graphs in {folder}: {error.strerror}; set STOKER_CACHE_DIR"
        ) from None
    return graphs
