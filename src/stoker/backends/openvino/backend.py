"""Compiles a graph for a device and runs steps on it."""

import logging
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from stoker.backends.adapters import check_changes
from stoker.backends.base import ENCODER_STEP_TOKENS, DynamicBackend, PerGroup, StepBatch
from stoker.backends.logits import HostLogits, fastest_sampler
from stoker.backends.memory import (
    check_weights_fit,
    copied_from,
    count_as_free,
    free_host_memory,
    move_to_huge_pages,
)
from stoker.backends.openvino import paged_attention, recurrence
from stoker.backends.openvino.adapters import Slots
from stoker.backends.openvino.cache import Pools
from stoker.backends.openvino.compiled import Source, load_compiled
from stoker.backends.openvino.entries import Entries
from stoker.backends.openvino.exported import exported_source, read_exported
from stoker.backends.openvino.graph import Graph
from stoker.backends.openvino.loading import load_graph, load_stages
from stoker.backends.openvino.runtime import has_one_thread, infer, ov, shared_core
from stoker.backends.openvino.tower import OpenVINOTower
from stoker.backends.precision import HeldFormat, held_format
from stoker.backends.sizing import longest_window
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.weights import LowRanks
from stoker.config.engine import EngineConfig
from stoker.models.loader import open_tensors
from stoker.models.ops import Model
from stoker.models.vision.tower import Tower
from stoker.protocol.arrays import Bytes, Floats
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import CacheGroup
from stoker.utils import host

logger = logging.getLogger(__name__)

_PRECISION = "INFERENCE_PRECISION_HINT"
# Without one of these, an encoder's int8 weights are widened: less accurate, and no faster.
_VNNI_FLAGS = {"avx512_vnni", "avx_vnni"}
_X86 = "x86_64", "AMD64"
_LEAST_MOVED_WEIGHTS = 2**23  # fewer stay in the CPU's caches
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
        self._source = config, checkpoint, threads
        self._device = _find_device(self._core, config.device)
        self._is_cpu = self._device == "CPU"
        self.accelerator = None if self._is_cpu else self._device
        if config.kv_disk_cache is not None and not self._is_cpu and not model.is_encoder:
            raise StokerError("--kv-disk-cache does not work with OpenVINO on a GPU")
        if model.state_specs and not self._is_cpu:
            raise StokerError("recurrent layers do not work with OpenVINO on a GPU")
        self._model, self._adapter_limits = model, config.adapter_limits
        self._entries = Entries(config, checkpoint)
        self._slots = Slots(config.adapter_limits)
        graph, source, weight_format = self._load_graph(
            config, checkpoint, model, max_model_len, threads
        )
        self._token_inputs = graph.token_inputs
        properties = self._properties(config, model, graph, threads)
        self._constants = graph.constants
        if self._is_cpu and model.has_experts:
            source = None  # OpenVINO cannot import the GatherMatmul that it compiles them to
        with self._repacking():
            self.compiled, self._imported_from = load_compiled(
                self._entries, graph.model, source, self._device, properties
            )
        if self._imported_from:
            logger.info("Imported the graph that an earlier start compiled")
        self._request = self.compiled.create_infer_request()
        self._has_one_thread = has_one_thread(self.compiled)
        self._slots.bind(self._request)
        self._pools = Pools(self.compiled, graph.cache_inputs, on_host=self._is_cpu)
        self._window = longest_window(model)
        self._draw_tokens = fastest_sampler()

        self.block_size = paged_attention.block_size(self._device)
        self.block_bytes = self._pools.block_bytes
        self.can_read_during_step = self._is_cpu
        self.step_tokens = config.max_num_batched_tokens
        held = f"{'calibrated ' * graph.constants.is_balanced}{weight_format} weights"
        self.description = f"OpenVINO on {self._device}, {held}"
        if model.is_encoder:
            self.step_tokens = max(self.step_tokens, ENCODER_STEP_TOKENS)
        else:
            precision = self.compiled.get_property(_PRECISION).get_type_name()
            self.description += f", {precision} activations, {self._pools.precision} KV cache"

    def _load_graph(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        model: Model,
        max_model_len: int,
        threads: int,
    ) -> tuple[Graph, Source | None, str]:
        if checkpoint.is_exported:
            if config.weights is not None:
                raise StokerError(
                    f"{checkpoint.name} was exported with its weight format; leave out --weights"
                )
            if model.state_specs:
                raise StokerError(
                    f"{checkpoint.name} is an export of a model with recurrent layers, which is "
                    "not supported; serve the original checkpoint"
                )
            path, constants = checkpoint.weight_files
            if not constants.exists():
                raise StokerError(f"the weights {constants} are missing")
            check_weights_fit(constants.stat().st_size, "exported")
            graph = read_exported(self._core, path, model.cache_specs)
            return graph, exported_source(constants, model.cache_specs), "exported"
        weight_format: HeldFormat
        if model.is_encoder:
            weight_format = config.weights or self._encoder_format()
        else:
            weight_format = held_format(config, model, open_tensors(model, checkpoint))
        graph, source = load_graph(
            *(self._entries, config, checkpoint, model, weight_format, max_model_len, threads),
            slots=self._slots if config.adapter_limits.slots else None,
            # Without calibration, the arithmetic is that of release 0.1.
            tiles_experts=self._is_cpu and platform.machine() in _X86 and config.calibration,
            is_repacked=self._is_cpu and not model.is_encoder,
        )
        return graph, source, weight_format

    def _encoder_format(self) -> HeldFormat:
        has_integers = self._is_cpu and not _VNNI_FLAGS.isdisjoint(host.cpu_flags())
        return "int8" if has_integers else "float"

    def load_tower(self, tower: Tower) -> OpenVINOTower:
        config, checkpoint, threads = self._source
        held = "float" if config.weights == "float" else self._encoder_format()
        stages = []
        for graph, source in load_stages(self._entries, checkpoint, tower, held, threads):
            properties = self._properties(config, tower, graph, threads)
            compiled = load_compiled(self._entries, graph.model, source, self._device, properties)
            stages.append((graph, compiled))
        return OpenVINOTower(tower, stages)

    def _properties(
        self, config: EngineConfig, model: Model, graph: Graph, threads: int
    ) -> dict[str, Any]:
        properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        default = self._core.get_property(self._device, _PRECISION).get_type_name()
        if default == "f16" and model.overflows_float16:  # on GPUs and on Arm
            properties[_PRECISION] = "f32"
        if self._is_cpu:
            properties["INFERENCE_NUM_THREADS"] = threads
            # Pinned threads of two servers on one machine would land on the same cores.
            properties["ENABLE_CPU_PINNING"] = False
            properties |= graph.properties
        if model.is_encoder:
            return properties
        cache_dtype: str = config.kv_cache_dtype
        if self._is_cpu:
            if cache_dtype in ("f16", "f32"):  # bf16 attention cannot read them
                properties[_PRECISION] = "f32"
            if model.state_specs:  # the state takes this precision, and its errors would add up
                properties[_PRECISION] = "f32"
            is_plain_bf16 = default == "bf16" and "amx_bf16" not in host.cpu_flags()
            has_former_experts = graph.has_experts and not config.calibration
            if has_former_experts and is_plain_bf16 and cache_dtype != "bf16":
                properties[_PRECISION] = "f32"  # as in release 0.1, whose cached blocks then match
            computes_in_bf16 = properties.get(_PRECISION, default) == "bf16"
            if cache_dtype == "auto":
                # OpenVINO's own default is u8, which is slower, as each token requantises a block.
                cache_dtype = "bf16" if computes_in_bf16 else "f16"
            elif cache_dtype == "bf16" and not computes_in_bf16:
                raise StokerError(
                    "a bf16 KV cache needs quantised weights, no recurrent layers "
                    "and a CPU with bf16; use f16"
                )
        if cache_dtype != "auto":
            properties["KV_CACHE_PRECISION"] = cache_dtype
        return properties

    def free_memory(self) -> int:
        if self._is_cpu:
            return free_host_memory()
        total = self._core.get_property(self._device, "GPU_DEVICE_TOTAL_MEM_SIZE")
        used = self._core.get_property(self._device, "GPU_MEMORY_STATISTICS")
        return int(total - sum(used.values()))

    def allocate_cache(self, num_blocks: PerGroup, commit: bool = False) -> None:
        self._pools.allocate(self._request, num_blocks, commit)

    def warm_up(self) -> None:
        """The CPU repacks each matrix at its first product, and then never reads the original."""
        with self._repacking():
            super().warm_up()
        if self._constants.mapped is not None:
            count_as_free(self._constants.mapped)
        if self._is_cpu and sum(each.size for each in self._model.weights) >= _LEAST_MOVED_WEIGHTS:
            move_to_huge_pages()

    def _repacking(self) -> AbstractContextManager[None]:
        mapped = self._constants.mapped
        return nullcontext() if mapped is None else copied_from(mapped)

    def read_block(self, kind: CacheGroup, block: int) -> Bytes:
        return self._pools.read(kind, block)

    def write_block(self, kind: CacheGroup, block: int, data: Bytes) -> None:
        self._pools.write(kind, block, data)

    def copy_state(self, source: int, target: int) -> None:
        self._pools.copy_state(source, target)

    def check_adapter(self, changes: LowRanks) -> None:
        check_changes(changes, self._model, self._slots.arrays, self._adapter_limits)

    def set_adapter(self, slot: int, changes: LowRanks) -> None:
        self._slots.set(slot, changes)

    def forward(self, batch: StepBatch) -> HostLogits:
        num_wanted = len(batch.wanted_rows)
        inputs = self._token_inputs(batch)
        inputs["wanted_rows"] = batch.wanted_rows if num_wanted else _FIRST_ROW  # never empty
        if self.block_bytes.full:
            inputs |= paged_attention.index_inputs(CacheGroup.FULL, batch)
        if self.block_bytes.window:
            in_reach = batch.within_window(self._window, self.block_size)
            inputs |= paged_attention.index_inputs(CacheGroup.WINDOW, in_reach)
        if self.block_bytes.state:
            inputs |= recurrence.index_inputs(batch)
            self._pools.clear_states(batch.state_ids[batch.past_lens == 0].tolist())
        for name, values in inputs.items():
            self._request.set_tensor(name, ov.Tensor(values, shared_memory=True))
        infer(self._request, self._has_one_thread)
        logits: Floats = self._request.get_output_tensor(0).data
        return HostLogits(logits.reshape(-1, logits.shape[-1])[:num_wanted], self._draw_tokens)


def _find_device(core: Any, requested: str) -> str:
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
