"""Choosing and loading a back end. Each is imported only if it is chosen."""

import logging
from collections.abc import Callable
from importlib import import_module

from stoker import host
from stoker.checkpoint.source import Checkpoint
from stoker.core.backend import Backend
from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.models.ops import Model

logger = logging.getLogger(__name__)

_KERNELS = "stoker.backends.native._kernels"


def load_backend(
    config: EngineConfig, checkpoint: Checkpoint, model: Model, max_model_len: int, threads: int
) -> Backend:
    load: Callable[[EngineConfig, Checkpoint, Model, int, int], Backend]
    if choose_backend(config, checkpoint) == "native":
        from stoker.backends.native.backend import NativeBackend as load
    else:
        from stoker.backends.openvino.backend import OpenVINOBackend as load
    return load(config, checkpoint, model, max_model_len, threads)


def choose_backend(config: EngineConfig, checkpoint: Checkpoint) -> str:
    if config.backend == "openvino":
        return config.backend
    obstacle = _why_native_cannot(config, checkpoint)
    if config.backend == "native":
        if obstacle:
            raise StokerError(f"the native back end cannot be used: {obstacle}")
        return config.backend
    if reason := obstacle or _why_native_is_slower():
        logger.info("Using OpenVINO, because %s", reason)
        return "openvino"
    return "native"


def _why_native_cannot(config: EngineConfig, checkpoint: Checkpoint) -> str | None:
    if config.device.upper() not in ("AUTO", "CPU"):
        return f"the native kernels run on the CPU, not on {config.device}"
    if checkpoint.is_exported:
        return "the checkpoint is an exported OpenVINO graph"
    if config.weights == "float":
        return "the native kernels need int8 or int4 weights"
    if config.kv_cache_dtype != "auto":
        return f"the native KV cache is 16-bit integers, not {config.kv_cache_dtype}"
    try:
        import_module(_KERNELS)
    except ModuleNotFoundError:
        return (
            "the native kernels were not built when Stoker was installed; install a C compiler "
            "and Python's headers, then reinstall it (pip install -v shows the build)"
        )
    except ImportError as error:
        return f"the native kernels do not load ({error})"
    return None


def _why_native_is_slower() -> str | None:
    if "amx_int8" in host.cpu_flags():
        return "this CPU has AMX, which only OpenVINO uses"
    if import_module(_KERNELS).instruction_sets()[0] == "portable":
        return "the native kernels are not tuned for this CPU"
    return None
