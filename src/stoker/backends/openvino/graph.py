"""A model as an OpenVINO graph, with what a step must give its inputs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from stoker.backends.base import StepBatch
from stoker.backends.openvino import weights
from stoker.backends.openvino.adapters import Slots, slot_inputs
from stoker.backends.openvino.calibration import Tuning
from stoker.backends.openvino.constants import Constants
from stoker.backends.openvino.full_attention import grid_inputs
from stoker.backends.openvino.nodes import Node
from stoker.backends.openvino.ops import GraphOps
from stoker.backends.openvino.paged_attention import PagedAttention, image_inputs
from stoker.backends.openvino.runtime import ov
from stoker.backends.precision import HeldFormat
from stoker.checkpoint.weights import Tensors
from stoker.models.ops import (
    Model,
)
from stoker.protocol.kv_events.events import CacheGroup

_INPUT_GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_LEAST_INPUT_GROUP = 32


@dataclass(frozen=True)
class Graph:
    """A model that has a `wanted_rows` input, not yet compiled."""

    model: Any
    token_inputs: Callable[[StepBatch], dict[str, Any]]  # all inputs but that and the caches'
    cache_inputs: dict[str, CacheGroup]
    properties: dict[str, Any] = field(default_factory=dict)  # how the CPU should compile it
    has_experts: bool = False
    constants: Constants = field(default_factory=Constants)


def cache_inputs(attention: PagedAttention, states: Sequence[Node] = ()) -> dict[str, CacheGroup]:
    kinds = [(node, cache.kind) for cache, pair in attention.caches.items() for node in pair]
    kinds += [(node, CacheGroup.STATE) for node in states]
    return {node.output(0).any_name: kind for node, kind in kinds}


def build_graph(
    model: Model,
    tensors: Tensors,
    weight_format: HeldFormat,
    max_model_len: int,
    threads: int,
    slots: Slots | None,
    emit: Callable[[GraphOps], list[Node]] | None = None,
    constants: Constants | None = None,
    tuning: Tuning | None = None,
    tiles_experts: bool = False,
) -> Graph:
    """`emit` gives the outputs of a graph of only a part of the model.

    `tuning` is for the matrices that `constants` lacks.
    """
    constants = constants or Constants()
    with ThreadPoolExecutor(threads) as pool, threadpool_limits(1, "blas"):
        source = weights.Matrices(tensors, pool, constants, tuning or Tuning())
        ops = GraphOps(source, weight_format, slots, tiles_experts)
        outputs = emit(ops) if emit else [model(ops)]
    rotations = [
        (rope, rope.frequencies(max_model_len), np.float32(rope.gain)) for rope in ops.ropes
    ]
    looks_ahead = any(spec.looks_ahead for spec in ops.attention.caches)
    id_inputs = list(ops.encoder_ids)
    host_inputs = {node.output(0).any_name: compute for node, compute in ops.host_inputs.values()}

    def token_inputs(batch: StepBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.token_ids}
        if looks_ahead:
            inputs |= image_inputs(batch)
        if slots:
            inputs |= slot_inputs(batch)
        if model.is_encoder:
            positions = model.position_ids(batch.token_ids, batch.positions)
            ids = {"positions": positions, "segment_ids": batch.segments()}
            inputs |= {name: ids[name] for name in id_inputs} | grid_inputs(batch)
        # Outside the graph, where a 16-bit inference precision cannot round the angles.
        for index, (rope, frequencies, gain) in enumerate(rotations):
            angles = batch.rope_positions(rope)[:, None, None] * frequencies
            inputs[f"cos.{index}"] = np.tile(np.cos(angles) * gain, 2)
            inputs[f"sin.{index}"] = np.tile(np.sin(angles) * gain, 2)
        return inputs | {name: compute(batch) for name, compute in host_inputs.items()}

    properties: dict[str, Any] = {}
    if weight_format == "float" or model.is_encoder:
        properties["INFERENCE_PRECISION_HINT"] = "f32"
    if weight_format != "float":
        matrices = [*model.weights, *ops.head_matrices]
        properties[_INPUT_GROUP] = weights.input_group_size(matrices, weight_format)
        # Rounded inputs cost these models most: errors add up in a state, and tip a choice.
        if constants.is_balanced and (model.state_specs or model.has_experts):
            chooses_keys = any(spec.index_size for spec in model.cache_specs)
            properties[_INPUT_GROUP] = 0 if chooses_keys else _LEAST_INPUT_GROUP
    elif model.is_encoder:
        properties[_INPUT_GROUP] = 0
    caches = cache_inputs(ops.attention, ops.recurrence.tables)
    built = ov.Model(outputs, ops.parameters)
    return Graph(built, token_inputs, caches, properties, model.has_experts, constants)
