"""Small native plans, built by hand."""

import numpy as np

from stoker.backends.native import _kernels
from stoker.backends.native.packing import padded, round_up
from stoker.core.backend import Chunk, StepBatch


def pack(instruction_set, values, bits, bias=None):
    tiles = np.zeros(_kernels.packed_size(*values.shape, bits), np.uint8)
    _kernels.pack(instruction_set, values, values.shape, bits, tiles)
    return tiles, None if bias is None else padded(bias, _kernels.PANEL), len(values), bits


class Harness:
    """A plan that starts with the rows of `table` in the buffer `input`."""

    def __init__(self, instruction_set, table, bits=8):
        self._set, self._shape = instruction_set, table.shape
        self._table = pack(instruction_set, table, bits)
        self.plan, self.input = self._embedding_plan()

    def _embedding_plan(self):
        plan = _kernels.Plan(self._set, 2)
        buffer = plan.add_buffer(self._shape[1], False)
        plan.add_embed(self._table, 1, buffer)
        return plan, buffer

    @property
    def values(self):
        """The table as it was quantised."""
        return self._read(*self._embedding_plan(), self._shape[1])

    def norm(self, weight, multiple=_kernels.GROUP):
        return padded(weight, multiple), 1e-5

    def read(self, buffer, width=None):
        """Runs the plan on all rows as one sequence."""
        return self._read(self.plan, buffer, width or self._shape[1])

    def _read(self, plan, buffer, width):
        # A plan must end in a product, so it adds zero times one onto the gathered rows.
        wanted, count = plan.add_buffer(width, True), self._shape[0]
        plan.add_gather(buffer, wanted)
        plan.add_product(
            wanted,
            None,
            pack(self._set, np.zeros((width, width), np.float32), 4),
            None,
            0,
            True,
            wanted,
        )
        blocks = list(reversed(range(-(-count // _kernels.BLOCK))))
        cache = np.full(len(blocks) * plan.block_bytes(), 0xFF, np.uint8)  # NaN wherever unwritten
        rows = np.zeros((count, round_up(width, _kernels.GROUP)), np.float32)
        plan.run(StepBatch.from_chunks([Chunk(range(count), 0, blocks, count)]), cache, rows)
        return rows[:, :width]
