"""Choosing and loading a back end. Each is imported only if it is chosen."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from stoker.backends.base import Backend
from stoker.checkpoint.base import Checkpoint
from stoker.compat import load_adapted
from stoker.config.engine import BACKEND_ENTRY_POINTS, BUILT_IN_BACKENDS, EngineConfig
from stoker.models.loader import with_stored_head
from stoker.models.ops import Model
from stoker.protocol.errors import StokerError

logger = logging.getLogger(__name__)

_NO_TORCH = "that is not installed"
_NATIVE_ONLY = ("int6", "int5")
_BELOW_INT8 = (*_NATIVE_ONLY, "int4")
_KERNELS = "stoker.backends.native._kernels"
# NVIDIA, AMD, Gaudi, Intel, and any GPU under WSL.
_DEVICE_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/accel", "/dev/dri", "/dev/dxg")

_Load = Callable[[EngineConfig, Checkpoint, Model, int, int], Backend]


def load_backend(
    config: EngineConfig, checkpoint: Checkpoint, model: Model, max_model_len: int, threads: int
) -> Backend:
    """Loads the weights. The caller then sizes the cache, allocates it and warms up."""
    config = settle_backend(config, checkpoint, model.is_encoder)
    load = _import_backend(config.backend)
    try:
        return load(config, checkpoint, with_stored_head(model, checkpoint), max_model_len, threads)
    except MemoryError:
        raise StokerError(f"ran out of memory while loading {config.model}") from None
    finally:
        checkpoint.release_tensors()


def _import_backend(name: str) -> _Load:
    load: _Load
    match name:
        case "native":
            from stoker.backends.native.backend import NativeBackend as load
        case "torch":
            from stoker.backends.torch.backend import TorchBackend as load
        case "openvino":
            from stoker.backends.openvino.backend import OpenVINOBackend as load
        case _:
            try:
                load = partial(load_adapted, entry_points(group=BACKEND_ENTRY_POINTS)[name].load())
            except (ImportError, AttributeError) as error:
                raise StokerError(f"the back end {name} does not load: {error}") from None
    return load


def settle_backend(
    config: EngineConfig, checkpoint: Checkpoint, is_encoder: bool = False
) -> EngineConfig:
    """A config that names its back end, so that loading neither chooses nor explains again."""
    if is_encoder and config.weights in _BELOW_INT8:
        logger.info(
            "Using int8 weights for the encoder, since %s would distort its output", config.weights
        )
        config = replace(config, weights="int8")
    name = choose_backend(config, checkpoint)
    if is_encoder and name == "native":
        config = replace(config, weights="int8")  # also for a file of fewer bits
    if is_encoder and name not in BUILT_IN_BACKENDS:
        raise StokerError(f"encoders run on the built-in back ends, not on {name}")
    dtype = "auto" if name in ("native", "openvino") else config.dtype
    return replace(config, backend=name, dtype=dtype)


def choose_backend(config: EngineConfig, checkpoint: Checkpoint) -> str:
    if config.backend not in BUILT_IN_BACKENDS:
        return config.backend
    if config.backend == "auto" and _torch_option(config) == "--dtype":
        config = _weigh_dtype(config, checkpoint)
    torch_option = _torch_option(config)
    if config.backend == "torch" or (config.backend == "auto" and torch_option):
        if find_spec("torch") is None:
            raise StokerError(
                f"{torch_option or 'the torch back end'} needs PyTorch; install Stoker's extra, "
                'as in `pip install ".[torch]"`'
            )
        if obstacle := _why_torch_cannot(config, checkpoint):
            raise StokerError(f"the torch back end cannot be used: {obstacle}")
        return "torch"
    if torch_option:
        raise StokerError(f"{torch_option} needs --backend torch, not {config.backend}")
    if config.backend == "openvino":
        if config.weights in _NATIVE_ONLY:
            raise StokerError(f"OpenVINO has float, int8 and int4 weights, not {config.weights}")
        return config.backend
    if config.backend == "auto" and (device := _accelerator(config, checkpoint)):
        logger.info("Using PyTorch, because it can see the device %s", device)
        return "torch"
    obstacle = _why_native_cannot(config, checkpoint)
    if config.backend == "native" or config.weights in _NATIVE_ONLY:
        if obstacle:
            asked = (
                "the native back end"
                if config.backend == "native"
                else f"--weights {config.weights}"
            )
            raise StokerError(f"{asked} cannot be used: {obstacle}")
        return "native"
    if reason := obstacle or _why_native_is_slower():
        logger.info("Using OpenVINO, because %s", reason)
        return "openvino"
    return "native"


def _weigh_dtype(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """vLLM's command lines carry --dtype by habit, but only PyTorch can follow it."""
    obstacle = _why_torch_cannot(config, checkpoint) if find_spec("torch") else _NO_TORCH
    if obstacle:
        logger.warning(
            "--dtype %s is ignored: it is for PyTorch, and %s. --weights sets the precision",
            config.dtype,
            obstacle,
        )
        return replace(config, dtype="auto")
    if not _accelerator(config, checkpoint):
        logger.warning(
            "--dtype %s selects PyTorch, which on a CPU is much slower than the default back end. "
            "Leave out --dtype for that one, or add --backend torch to keep this one",
            config.dtype,
        )
    return config


def _torch_option(config: EngineConfig) -> str | None:
    """An option that only the torch back end can honour."""
    given = {
        f"--device {config.device}": config.device.lower().startswith(("cuda", "xpu", "hpu")),
        "--static-shapes": config.static_shapes,
        "--bucket-strategy": config.bucket_strategy,
        "--bucket-file": config.bucket_file,
        "--dtype": config.dtype != "auto",  # last, so that it is named only when it is alone
    }
    return next((flag for flag, is_given in given.items() if is_given), None)


def _why_torch_cannot(config: EngineConfig, checkpoint: Checkpoint) -> str | None:
    if checkpoint.is_exported:
        return "the checkpoint is an exported OpenVINO graph"
    if config.weights in _BELOW_INT8:
        return f"it has float and int8 weights, not {config.weights}"
    if config.kv_cache_dtype != "auto":
        return "its KV cache follows --dtype, not --kv-cache-dtype"
    return None


def _accelerator(config: EngineConfig, checkpoint: Checkpoint) -> str | None:
    if config.device.lower() != "auto" or _why_torch_cannot(config, checkpoint):
        return None
    # Importing PyTorch takes seconds and hundreds of megabytes, so it needs a reason.
    has_driver = any(Path(node).exists() for node in _DEVICE_NODES)
    if sys.modules.get("torch") is None and not (has_driver and find_spec("torch")):
        return None
    from stoker.backends.torch.devices import visible_accelerator

    return visible_accelerator()


def _why_native_cannot(config: EngineConfig, checkpoint: Checkpoint) -> str | None:
    if config.device.upper() not in ("AUTO", "CPU"):
        return f"the native kernels run on the CPU, not on {config.device}"
    if checkpoint.is_exported:
        return "the checkpoint is an exported OpenVINO graph"
    if config.weights == "float":
        return "the native kernels need int8, int6, int5 or int4 weights"
    if config.kv_cache_dtype not in ("auto", "u8"):
        return f"the native KV cache is 16-bit or 8-bit integers, not {config.kv_cache_dtype}"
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
    if import_module(_KERNELS).instruction_sets()[0] == "portable":
        return "the native kernels are not tuned for this CPU"
    return None
