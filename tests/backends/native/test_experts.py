"""The router and the weighted sum, against each expert run alone."""

import numpy as np
import pytest
from support.plans import SILU, Harness, error, normal, operand, pack, pools_for, stacked

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels
from stoker.backends.native.packing import padded


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
@pytest.mark.parametrize(
    ("rows", "count", "top_k", "is_plain"),
    [(1, 20, 8, True), (300, 3, 2, False), (27, 17, 17, True), (30, 20, 1, False)],
)
def test_experts(instruction_set, rows, count, top_k, is_plain):
    table, norm, width = normal(rows, 70 + 21), normal(70, seed=1), 530
    mlps = [
        (
            pack(
                instruction_set, normal(256, 70, seed=n) / 8, 8, None if is_plain else normal(256)
            ),
            pack(instruction_set, normal(width, 128, seed=n), 4, normal(width, seed=n)),
        )
        for n in range(count)
    ]
    weights = normal(count, 21, seed=2) / 2
    bias, scales = (None, None) if is_plain else normal(2, count, seed=3)

    def run(method, *arguments, accumulate=False):
        harness = Harness(instruction_set, table)
        x, output = harness.columns(0, 70, norm=norm), harness.plan.add_buffer(width, False)
        for adds in [False, accumulate]:
            getattr(harness.plan, method)(x, *arguments, (output, 0.5, adds))
        return harness.read(output, width)

    harness = Harness(instruction_set, table)
    odds = np.exp(harness.values[:, 70:].astype(float) @ weights.T + (0 if is_plain else bias))
    chosen = odds * (odds >= np.sort(odds)[:, -top_k, None])
    shares = chosen / chosen.sum(1)[:, None] if is_plain else scales * chosen / odds.sum(1)[:, None]
    expected = sum(
        shares[:, [n]] * run("add_mlp", (*mlps[n], SILU)) for n in np.flatnonzero(shares.any(0))
    )

    for n in np.flatnonzero(~shares.any(0)):
        mlps[n][0][0][:] = mlps[n][1][0][:] = 0xFF  # NaN, had they been used
    panels = padded(weights, _kernels.ROUTER_PANEL).reshape(-1, _kernels.ROUTER_PANEL, 21)
    bias = None if is_plain else padded(bias, _kernels.ROUTER_PANEL)
    router = panels.transpose(0, 2, 1).copy(), bias, scales, count, top_k, is_plain
    stacks = *map(stacked, zip(*mlps, strict=True)), SILU
    actual = run("add_experts", harness.columns(70, 21), router, stacks, accumulate=is_plain)
    assert max(map(error, actual, expected * (1 + is_plain))) < 2e-5


def test_a_table_and_a_stack_of_experts_can_pass_two_gibibytes():
    """Only the last row and the last expert are written, so the rest takes no memory."""
    instruction_set = _kernels.instruction_sets()[0]

    def at_the_end(matrix, count):
        tiles = np.zeros(count * len(matrix[0]), np.uint8)
        tiles[-len(matrix[0]) :] = matrix[0]
        assert len(tiles) - len(matrix[0]) > 2**31
        return tiles

    width, rows, count = 8960, 2**18, 1024
    panel = pack(instruction_set, normal(_kernels.PANEL, width), 8)
    gate_up = pack(instruction_set, normal(256, width, seed=1) / 100, 8)
    down = pack(instruction_set, normal(32, 128), 4)
    bias = np.arange(count, dtype="f") * 100
    router = np.zeros(count * 64, "f"), bias, None, count, 1, True
    stacks = (at_the_end(gate_up, count), *gate_up[1:]), stacked([down] * count), SILU

    plan = _kernels.Plan(instruction_set, 2)
    x, output = plan.add_buffer(width, False), plan.add_buffer(32, False)
    plan.add_embed((at_the_end(panel, rows // _kernels.PANEL), None, rows, 8), 1, x)
    plan.add_experts(operand(x, width), operand(x, 64), router, stacks, (output, 1, False))
    plan.add_gather(operand(output, 32), plan.add_buffer(32, True))
    actual = np.zeros((1, 64), np.float32)
    plan.run(StepBatch.from_chunks([Chunk([rows - 1], 0, [0], 1)]), pools_for(plan, 1), actual)

    small = Harness(instruction_set, normal(_kernels.PANEL, width))
    output = small.plan.add_buffer(32, False)
    small.plan.add_mlp(small.columns(), (gate_up, down, SILU), (output, 1, False))
    assert np.array_equal(actual[0, :32], small.read(output, 32)[-1])
