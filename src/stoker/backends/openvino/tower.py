"""A vision tower as a graph for each of its stages."""

from collections.abc import Sequence
from functools import partial

from stoker.backends.base import StepBatch
from stoker.backends.openvino.compiled import Compiled
from stoker.backends.openvino.constants import Constants
from stoker.backends.openvino.graph import Graph, build_graph
from stoker.backends.openvino.nodes import Node, parameter, width_of
from stoker.backends.openvino.ops import GraphOps
from stoker.backends.openvino.runtime import has_one_thread, infer, ov
from stoker.backends.precision import HeldFormat
from stoker.backends.towers import TileRun
from stoker.checkpoint.weights import Tensors
from stoker.models.vision.tower import Stage, Tower
from stoker.protocol.arrays import Floats


def stage_graphs(
    tower: Tower, tensors: Tensors, weight_format: HeldFormat, threads: int, constants: Constants
) -> list[Graph]:
    widths: list[int] = []

    def emit(stage: Stage[Node], ops: GraphOps) -> list[Node]:
        ops.carried = [
            parameter(f"carried.{at}", [-1, width], ov.Type.f32) for at, width in enumerate(widths)
        ]
        outputs = stage(ops, ops.carried)
        widths[:] = map(width_of, outputs)
        return outputs

    build = partial(build_graph, tower, tensors, weight_format, tower.max_len, threads, None)
    stages: Sequence[Stage[Node]] = tower.stages()
    return [build(partial(emit, stage), constants) for stage in stages]


class OpenVINOTower:
    def __init__(self, tower: Tower, stages: list[tuple[Graph, Compiled]]) -> None:
        self._tower, self._stages = tower, stages

    def run(self, batch: StepBatch) -> TileRun:
        cost = sum(self._tower.cost(len(batch.token_ids))) / len(self._stages)
        values: list[Floats] = []
        for graph, (compiled, _) in self._stages:
            given = graph.token_inputs(batch) | {"wanted_rows": batch.wanted_rows}
            given |= {f"carried.{at}": rows for at, rows in enumerate(values)}
            inputs = [given[each.get_node().friendly_name] for each in compiled.inputs]
            request = compiled.create_infer_request()
            infer(request, has_one_thread(compiled), inputs)
            values = [tensor.data.copy() for tensor in request.output_tensors]
            del request
            compiled.release_memory()  # or every stage would keep its largest activations
            yield cost
        return values[0]
