"""Small native plans, built by hand."""

import numpy as np

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels
from stoker.backends.native.packing import padded, round_up
from stoker.backends.native.tape import NO_BUFFER, Operand

SILU = (1, 0, np.inf, 0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def pack(instruction_set, values, bits, bias=None):
    tiles = np.zeros(_kernels.packed_size(*values.shape, bits), np.uint8)
    _kernels.pack(instruction_set, values, values.shape, bits, tiles)
    return tiles, None if bias is None else padded(bias, _kernels.PANEL), len(values), bits


def stacked(matrices):
    """Packed matrices as one for each expert."""
    tiles, biases, (outputs, *_), (bits, *_) = zip(*matrices, strict=True)
    bias = None if biases[0] is None else np.concatenate(biases)
    return np.concatenate(tiles), bias, outputs, bits


def operand(buffer, width, start=0, *, head_size=None, norm=None, angles=NO_BUFFER):
    weights = None if norm is None else (padded(norm, _kernels.GROUP), 1e-5)
    return Operand(buffer, start, width, head_size or width, weights, angles)


def pools_for(plan, num_blocks, fill=0):
    return tuple(np.full(num_blocks * size, fill, np.uint8) for size in plan.block_bytes())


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
        return self._read(*self._embedding_plan(), self._shape[1], None)

    def columns(self, start=0, width=None, **preparation):
        """Of the input."""
        return operand(self.input, width or self._shape[1], start, **preparation)

    def read(self, buffer, width=None, chunk_size=None):
        """Runs the plan on all rows as one sequence."""
        return self._read(self.plan, buffer, width or self._shape[1], chunk_size)

    def _read(self, plan, buffer, width, chunk_size):
        count = self._shape[0]
        plan.add_gather(operand(buffer, width), plan.add_buffer(width, True))
        blocks = list(reversed(range(-(-count // _kernels.BLOCK))))
        pools = pools_for(plan, len(blocks), 0xFF)  # NaN wherever unwritten
        rows = np.zeros((count, round_up(width, _kernels.GROUP)), np.float32)
        for start in range(0, count, chunk_size or count):
            tokens = range(count)[start:][:chunk_size]
            chunk = Chunk(tokens, start, blocks, len(tokens), state_id=blocks[0])
            plan.run(StepBatch.from_chunks([chunk]), pools, rows[start:])
        return rows[:, :width]
