"""Compiles a graph for a device and runs steps on it."""

import math
from typing import Any

import numpy as np

from stoker import host
from stoker.backends.dynamic import DynamicBackend
from stoker.backends.host_logits import HostLogits, fastest_draw
from stoker.backends.memory import check_weights_fit, zeroed_pages
from stoker.backends.openvino import paged_attention, weights
from stoker.backends.openvino.exported import read_exported
from stoker.backends.openvino.graph import Graph, build_graph
from stoker.backends.openvino.runtime import ov, shared_core
from stoker.checkpoint.source import EXPORTED_GRAPH, Checkpoint
from stoker.checkpoint.tensors import Tensors
from stoker.core.arrays import Bytes, Floats
from stoker.core.backend import Kind, PerKind, StepBatch
from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError, last_line
from stoker.models.ops import Model

# The CPU plugin repacks the weights for its kernels, and keeps the originals too.
_COPIES_OF_WEIGHTS = 2
_PRECISION = "INFERENCE_PRECISION_HINT"
_FIRST_ROW = np.zeros(1, np.int32)


class OpenVINOBackend(DynamicBackend):
    suits_speculation = False  # its logits vary with the batch

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: Model,
        max_model_len: int,
        threads: int,
    ) -> None:
        self._core = shared_core()
        self._device = find_device(self._core, config.device)
        self._is_cpu = self._device == "CPU"
        if config.kv_disk_cache is not None and not self._is_cpu:
            raise StokerError("--kv-disk-cache does not work with OpenVINO on a GPU")
        graph, weight_format = self._load_graph(config, checkpoint, model, max_model_len, threads)
        self._token_inputs = graph.token_inputs
        properties = self._properties(config, graph, threads)
        self.compiled = compile_for(self._core, graph.model, self._device, properties)
        self._request = self.compiled.create_infer_request()
        self._cache_ports = paged_attention.cache_ports(self.compiled)
        self._cache: list[Any] = []  # keeps the memory alive
        self._draw_tokens = fastest_draw()

        self.block_size = paged_attention.block_size(self._device)
        self.block_bytes = PerKind(sum(map(_port_block_bytes, self._cache_ports)))
        precision = self.compiled.get_property(_PRECISION).get_type_name()
        self.description = (
            f"OpenVINO on {self._device}, {weight_format} weights, {precision} activations, "
            f"{self._cache_ports[0].element_type.get_type_name()} KV cache"
        )

    def _load_graph(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: Model,
        max_model_len: int,
        threads: int,
    ) -> tuple[Graph, str]:
        if checkpoint.is_exported:
            if config.weights is not None:
                raise StokerError(
                    f"{checkpoint.name} was exported with its weight format; leave out --weights"
                )
            path = checkpoint.folder / EXPORTED_GRAPH
            if not path.with_suffix(".bin").exists():
                raise StokerError(f"the weights {path.with_suffix('.bin')} are missing")
            check_weights_fit(path.with_suffix(".bin").stat().st_size, "exported")
            return read_exported(self._core, path), "exported"
        weight_format = config.weights or "int8"
        tensors = Tensors(checkpoint.folder)
        tensors.check(model.weights)
        size = sum(weights.served_bytes(weight, weight_format, tensors) for weight in model.weights)
        check_weights_fit(size * (_COPIES_OF_WEIGHTS if self._is_cpu else 1), weight_format)
        return build_graph(model, tensors, weight_format, max_model_len, threads), weight_format

    def _properties(self, config: EngineConfig, graph: Graph, threads: int) -> dict[str, Any]:
        properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        cache_dtype: str = config.kv_cache_dtype
        if self._is_cpu:
            properties["INFERENCE_NUM_THREADS"] = threads
            # Pinned threads of two servers on one machine would land on the same cores.
            properties["ENABLE_CPU_PINNING"] = False
            properties |= graph.properties
            if cache_dtype in ("f16", "f32"):  # bf16 attention cannot read them
                properties[_PRECISION] = "f32"
            default = self._core.get_property("CPU", _PRECISION).get_type_name()
            computes_in_bf16 = properties.get(_PRECISION, default) == "bf16"
            if cache_dtype == "auto":
                # OpenVINO's own default is u8, which is slower, as each token requantises a block.
                cache_dtype = "bf16" if computes_in_bf16 else "f16"
            elif cache_dtype == "bf16" and not computes_in_bf16:
                raise StokerError(
                    "a bf16 KV cache needs quantised weights and a CPU with bf16; use f16"
                )
        if cache_dtype != "auto":
            properties["KV_CACHE_PRECISION"] = cache_dtype
        return properties

    def free_memory(self) -> int:
        if self._is_cpu:
            return host.free_memory()
        total = self._core.get_property(self._device, "GPU_DEVICE_TOTAL_MEM_SIZE")
        used = self._core.get_property(self._device, "GPU_MEMORY_STATISTICS")
        return int(total - sum(used.values()))

    def allocate_cache(self, counts: PerKind, commit: bool = False) -> None:
        num_blocks = counts.full
        for port in self._cache_ports:
            shape = ov.Shape([num_blocks, *_block_shape(port)])
            if self._is_cpu:
                memory = zeroed_pages(num_blocks * _port_block_bytes(port), commit)
                tensor = ov.Tensor(memory, shape, port.element_type)
                memory = memory.reshape(num_blocks, -1)
            else:
                memory = tensor = self.compiled.get_context().create_tensor(
                    port.element_type, shape, {}
                )
            self._cache.append(memory)
            self._request.set_tensor(port.any_name, tensor)

    def read_block(self, kind: Kind, block: int) -> Bytes:
        return np.concatenate([memory[block] for memory in self._cache])

    def write_block(self, kind: Kind, block: int, data: Bytes) -> None:
        for memory in self._cache:
            memory[block], data = np.split(data, [memory.shape[1]])

    def forward(self, batch: StepBatch) -> HostLogits:
        num_wanted = len(batch.wanted_rows)
        inputs = {
            **self._token_inputs(batch),
            **paged_attention.index_inputs(batch),
            "wanted_rows": batch.wanted_rows if num_wanted else _FIRST_ROW,  # it cannot be empty
        }
        for name, values in inputs.items():
            self._request.set_tensor(name, ov.Tensor(values, shared_memory=True))
        self._request.infer(share_outputs=True)
        logits: Floats = self._request.get_output_tensor(0).data
        return HostLogits(logits.reshape(-1, logits.shape[-1])[:num_wanted], self._draw_tokens)


def compile_for(core: Any, model: Any, device: str, properties: dict[str, Any]) -> Any:
    try:
        return core.compile_model(model, device, properties)
    except RuntimeError as error:
        raise StokerError(
            f"OpenVINO cannot compile the model for {device}: {last_line(error)}"
        ) from None


def find_device(core: Any, requested: str) -> str:
    device = requested.upper()
    if device in ("AUTO", "CPU"):
        return "CPU"
    usable = [name for name in core.available_devices if name.startswith(("CPU", "GPU"))]
    # A lone GPU is listed as "GPU", several as "GPU.0", "GPU.1" and so on.
    if {device, f"{device}.0", device.removesuffix(".0")}.isdisjoint(set(usable) - {"CPU"}):
        raise StokerError(
            f"the device {requested} is not available; OpenVINO can use {', '.join(usable)}"
        )
    return device


def _block_shape(port: Any) -> list[int]:
    return [dimension.get_length() for dimension in list(port.partial_shape)[1:]]


def _port_block_bytes(port: Any) -> int:
    return int(math.prod(_block_shape(port)) * port.element_type.bitwidth // 8)
