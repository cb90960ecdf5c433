"""Graphs that optimum-intel exported."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.backends.base import StepBatch
from stoker.backends.openvino.compiled import Source
from stoker.backends.openvino.graph import Graph, cache_inputs
from stoker.backends.openvino.nodes import Node, parameter
from stoker.backends.openvino.paged_attention import PagedAttention
from stoker.backends.openvino.runtime import opset, ov, paged_attention_transformation
from stoker.models.cache_specs import CacheSpec
from stoker.protocol.errors import StokerError, last_line


def read_exported(core: Any, path: Path, caches: Sequence[CacheSpec]) -> Graph:
    try:
        model = core.read_model(path)
    except RuntimeError as error:
        raise StokerError(f"cannot read {path} or its .bin file: {last_line(error)}") from None
    try:
        paged_attention_transformation(model)
    except RuntimeError as error:
        raise StokerError(
            f"{path} is not a stateful language model ({last_line(error)}); "
            "export it with --task text-generation-with-past"
        ) from None
    attention = PagedAttention()
    attention.adopt(model, caches)
    _gather_wanted_rows(model)

    def token_inputs(batch: StepBatch) -> dict[str, Any]:
        return {
            "input_ids": batch.token_ids.astype(np.int64),
            "position_ids": batch.positions.astype(np.int64),
        }

    # Float weights are chosen for exactness, which the bf16 that some CPUs default to would undo.
    properties = {} if _is_quantised(model) else {"INFERENCE_PRECISION_HINT": "f32"}
    return Graph(model, token_inputs, cache_inputs(attention), properties)


def exported_source(weights: Path, caches: Sequence[CacheSpec]) -> Source | None:
    """OpenVINO has noted each constant's place in the .bin file as it read the graph."""
    if not weights.stat().st_size:
        return None
    return Source(np.memmap(weights, np.uint8, "r"), repr(caches))


def _is_quantised(model: Any) -> bool:
    constants = (node.output(0) for node in model.get_ops() if node.get_type_name() == "Constant")
    return any(
        len(constant.shape) > 1
        and constant.element_type.bitwidth <= 8
        and constant.element_type != ov.Type.boolean
        for constant in constants
    )


def _gather_wanted_rows(model: Any) -> None:
    """Before the head's product, which is otherwise run for every token of a prompt."""
    result = model.get_results()[0]
    node: Node = result
    while node.get_type_name() != "MatMul" and node.get_input_size():
        node = node.input_value(0).get_node()
    consumer = node if node.get_type_name() == "MatMul" else result
    wanted_rows = parameter("wanted_rows", [-1], ov.Type.i32)
    gathered = opset.gather(consumer.input_value(0), wanted_rows, 0)
    consumer.input(0).replace_source_output(gathered.output(0))
    model.add_parameters([wanted_rows])
    model.validate_nodes_and_infer_types()
