"""Compiles an encoder for a device and runs batches on it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from stoker.backends.base import BackendCounters, EncoderBatch
from stoker.backends.memory import check_weights_fit
from stoker.backends.openvino import weights
from stoker.backends.openvino.backend import compile_for, find_device
from stoker.backends.openvino.encoder_graph import EncoderGraphOps, graph_inputs
from stoker.backends.openvino.runtime import ov, shared_core
from stoker.checkpoint.tensors import Tensors
from stoker.config.engine import EngineConfig
from stoker.models.encoder import Encoder
from stoker.protocol.arrays import Floats
from stoker.protocol.errors import StokerError, last_line
from stoker.utils import host

# Without one of these, int8 weights are widened to floats, which costs accuracy and gains no speed.
_VNNI_FLAGS = {"avx512_vnni", "avx_vnni"}
_STEP_TOKENS = 512  # larger steps were no faster, and keep other models waiting


class OpenVINOEncoder:
    def __init__(
        self, config: EngineConfig, tensors: Tensors, model: Encoder, max_len: int, threads: int
    ) -> None:
        core = shared_core()
        device = find_device(core, config.device)
        has_integers = device == "CPU" and not _VNNI_FLAGS.isdisjoint(host.cpu_flags())
        weight_format = config.weights or ("int8" if has_integers else "float")
        size = sum(weights.served_bytes(each, "float", tensors) for each in model.weights)
        check_weights_fit(size, weight_format)
        with ThreadPoolExecutor(threads) as pool, threadpool_limits(1, "blas"):
            ops = EncoderGraphOps(tensors, weight_format, pool)
            graph = ov.Model([model(ops)], ops.parameters)

        group_size = weights.input_group_size(model.weights, weight_format)
        properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if device == "CPU":
            properties |= {
                "INFERENCE_NUM_THREADS": threads,
                "ENABLE_CPU_PINNING": False,
                "INFERENCE_PRECISION_HINT": "f32",
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": group_size if weight_format == "int8" else 0,
            }
        self.compiled = compile_for(core, graph, device, properties)
        self._request = self.compiled.create_infer_request()
        self.description = f"OpenVINO on {device}, {weight_format} weights"
        self.step_tokens = max(config.max_num_batched_tokens, _STEP_TOKENS)

    def warm_up(self) -> None:
        zeros = np.zeros(2, np.int32)
        try:
            self.encode(EncoderBatch(zeros, zeros, zeros, np.array([0, 2], np.int32), zeros[:1]))
        except RuntimeError as error:
            raise StokerError(f"cannot run {self.description}: {last_line(error)}") from None

    def encode(self, batch: EncoderBatch) -> Floats:
        inputs = graph_inputs(batch)  # keeps the memory alive
        for name, values in inputs.items():
            self._request.set_tensor(name, ov.Tensor(values, shared_memory=True))
        self._request.infer(share_outputs=True)
        hidden: Floats = self._request.get_output_tensor(0).data
        return hidden

    def counters(self) -> BackendCounters:
        return BackendCounters()
