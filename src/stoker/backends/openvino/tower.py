"""A vision tower as a graph for each of its stages."""

from collections.abc import Callable
from typing import Any

from stoker.backends.base import StepBatch
from stoker.backends.openvino.graph import Graph, build_graph
from stoker.backends.openvino.nodes import Node, parameter, width_of
from stoker.backends.openvino.ops import GraphOps
from stoker.backends.openvino.runtime import infer, ov
from stoker.backends.precision import HeldFormat
from stoker.backends.towers import TileRun
from stoker.checkpoint.weights import Tensors
from stoker.models.vision.tower import Stage, Tower
from stoker.protocol.arrays import Floats


class OpenVINOTower:
    def __init__(
        self,
        tower: Tower,
        tensors: Tensors,
        weight_format: HeldFormat,
        threads: int,
        compile_graph: Callable[[Graph], Any],
    ) -> None:
        self._tower = tower
        self._stages: list[tuple[Graph, Any]] = []
        widths: list[int] = []
        stage: Stage[Node]
        for stage in tower.stages():

            def emit(ops: GraphOps, stage: Stage[Node] = stage) -> list[Node]:
                ops.carried = [
                    parameter(f"carried.{at}", [-1, width], ov.Type.f32)
                    for at, width in enumerate(widths)
                ]
                outputs = stage(ops, ops.carried)
                widths[:] = map(width_of, outputs)
                return outputs

            graph = build_graph(tower, tensors, weight_format, tower.max_len, threads, None, emit)
            self._stages.append((graph, compile_graph(graph)))

    def run(self, batch: StepBatch) -> TileRun:
        cost = sum(self._tower.cost(len(batch.token_ids))) / len(self._stages)
        values: list[Floats] = []
        for graph, compiled in self._stages:
            given = graph.token_inputs(batch) | {"wanted_rows": batch.wanted_rows}
            given |= {f"carried.{at}": rows for at, rows in enumerate(values)}
            inputs = [given[each.get_node().friendly_name] for each in compiled.inputs]
            request = compiled.create_infer_request()
            infer(request, inputs)
            values = [tensor.data.copy() for tensor in request.output_tensors]
            del request
            compiled.release_memory()  # or every stage would keep its largest activations
            yield cost
        return values[0]
