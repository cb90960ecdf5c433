"""What `stoker doctor` finds out. It loads no model and starts neither vLLM nor SGLang."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

from stoker.backends.choice import choose_backend
from stoker.checkpoint.safetensors import SafetensorsCheckpoint
from stoker.config.engine import EngineConfig
from stoker.plugins.entry import is_on, obstacles
from stoker.plugins.settings import read_settings
from stoker.plugins.startup import TESTED_VERSIONS, installed_version, version_warning
from stoker.protocol.errors import StokerError, first_line
from stoker.utils import host
from stoker.utils.units import format_bytes
from stoker.version import VERSION

_FLAGS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8")
_ENTRY_POINT_GROUPS = {
    "vllm": ("vllm.platform_plugins", "vllm.general_plugins"),
    "sglang": ("sglang.srt.platforms", "sglang.srt.plugins"),
}


class Finding(NamedTuple):
    name: str
    text: str
    is_fault: bool = False


def diagnose() -> dict[str, list[Finding]]:
    return {
        f"Stoker {VERSION}, Python {platform.python_version()}": list(_machine()),
        "Back ends": list(_backends()),
        "Plugin": list(_plugin()),
    }


def _machine() -> Iterator[Finding]:
    name = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    yield Finding("CPU", name)
    if flags := [flag for flag in _FLAGS if flag in host.cpu_flags()]:
        yield Finding("features", ", ".join(flags))
    yield Finding("cores", f"{host.usable_cores()} usable")
    yield Finding("memory", f"{format_bytes(host.free_memory())} free")


def _backends() -> Iterator[Finding]:
    probes: dict[str, Callable[[], str]] = {
        "native": _native,
        "openvino": _openvino,
        "torch": _torch,
    }
    for name, probe in probes.items():
        try:
            yield Finding(name, probe())
        except ModuleNotFoundError:
            yield Finding(name, "not built" if name == "native" else "not installed")
        except Exception as error:  # a broken driver can raise anything
            yield Finding(name, f"does not load: {first_line(error)}")
    try:
        checkpoint = SafetensorsCheckpoint("", Path(os.devnull))  # only its format is asked for
        yield Finding("chosen", choose_backend(EngineConfig(**read_settings()), checkpoint))
    except StokerError as error:
        yield Finding("chosen", str(error), is_fault=True)


def _native() -> str:
    kernels = import_module("stoker.backends.native._kernels")
    return f"kernels: {', '.join(kernels.instruction_sets())}"


def _openvino() -> str:
    from stoker.backends.openvino.runtime import shared_core

    return f"{metadata.version('openvino')}, devices: {', '.join(shared_core().available_devices)}"


def _torch() -> str:
    from stoker.backends.torch.devices import DEVICES

    found = [
        name if kind.is_host else f"{name}:{index}"
        for name, kind in DEVICES.items()
        for index in range(kind.count())
    ]
    return f"{metadata.version('torch')}, devices: {', '.join(found)}"


def _plugin() -> Iterator[Finding]:
    versions = {name: installed_version(name) for name in TESTED_VERSIONS}
    if not is_on():
        yield Finding("state", "off; STOKER_PLUGIN=1 turns it on")
    elif any(versions.values()):
        yield Finding("state", "on")
    else:
        yield Finding("state", "on, but this environment has no host", is_fault=True)
    for name, version in versions.items():
        if version is None:
            yield Finding(name, "not installed")
            continue
        yield Finding(name, version_warning(name, version) or f"{version}, tested")
        for obstacle in _obstacles(name):
            yield Finding(name, obstacle, is_fault=is_on())


def _obstacles(name: str) -> Iterator[str]:
    """What would keep vLLM or SGLang from loading the plugin, mostly with no message."""
    groups = _ENTRY_POINT_GROUPS[name]
    if not all(metadata.entry_points(group=group, name="stoker") for group in groups):
        yield "Stoker's entry points are missing; install Stoker again"
    yield from obstacles(name)
