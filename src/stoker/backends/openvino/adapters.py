"""LoRA in a fixed graph: a token is multiplied by every slot, and a mask keeps its own."""

from typing import Any

import numpy as np

from stoker.backends.adapters import slot_contents
from stoker.backends.base import StepBatch
from stoker.backends.openvino.nodes import Node, parameter
from stoker.backends.openvino.runtime import opset, ov
from stoker.checkpoint.weights import LowRank, LowRanks, Weight
from stoker.config.engine import AdapterLimits

_SLOTS_INPUT = "adapter_slots"


class Slots:
    """Their matrices are inputs of the graph, so an adapter loads without compiling."""

    def __init__(self, limits: AdapterLimits) -> None:
        self._rank = limits.rank
        self._owners = np.arange(1, limits.slots + 1, dtype=np.int32).repeat(limits.rank)
        self.token_slots = parameter(_SLOTS_INPUT, [-1], ov.Type.i32)
        self._inputs: dict[Weight, list[Node]] = {}  # all slots' `a`, and their `b`, transposed
        self.arrays: dict[Weight, LowRank] = {}  # what those inputs are bound to

    @property
    def parameters(self) -> list[Node]:
        return [self.token_slots, *(node for pair in self._inputs.values() for node in pair)]

    def mask(self, slots: Node) -> Node:
        return opset.equal(opset.unsqueeze(slots, 1), opset.constant(self._owners[None]))

    def change(self, x: Node, mask: Node, weight: Weight) -> Node:
        """What is to be added to the product of `x` and the weight."""
        if weight not in self._inputs:
            (outputs, inputs), count = weight.shape, len(self._owners)
            shapes = {"a": [inputs, count], "b": [count, outputs]}
            self.arrays[weight] = LowRank(*(np.zeros(each, np.float32) for each in shapes.values()))
            self._inputs[weight] = [
                parameter(f"adapter.{len(self._inputs)}.{half}", shape, ov.Type.f32)
                for half, shape in shapes.items()
            ]
        a, b = self._inputs[weight]
        shrunk = opset.select(mask, opset.matmul(x, a, False, False), np.float32(0))
        return opset.matmul(shrunk, b, False, False)

    def bind(self, request: Any) -> None:
        for weight, nodes in self._inputs.items():
            for node, array in zip(nodes, self.arrays[weight], strict=True):
                request.set_tensor(node.output(0).any_name, ov.Tensor(array, shared_memory=True))

    def set(self, slot: int, changes: LowRanks) -> None:
        own = slice((slot - 1) * self._rank, slot * self._rank)
        for weight, (a, b) in self.arrays.items():
            a[:, own], b[own] = (each.T for each in slot_contents(weight, changes, self._rank))


def slot_inputs(batch: StepBatch) -> dict[str, Any]:
    return {_SLOTS_INPUT: batch.token_slots()}
