"""What scaling needs, as far as a few cores can show it: enough tasks."""

import numpy as np
import pytest
from support.plans import SILU, normal, operand, pack, pools_for

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels

BEST = _kernels.instruction_sets()[0]


def one_layer(threads):
    """Of the shape of SmolLM2-360M."""
    plan = _kernels.Plan(BEST, threads)
    x, qkv, mixed = (plan.add_buffer(width, False) for width in (960, 1600, 960))

    def matrix(outputs, inputs):
        return pack(BEST, normal(outputs, inputs) / 30, 7)

    plan.add_embed(matrix(32, 960), 1, x)
    plan.add_linear(operand(x, 960), matrix(1600, 960), (qkv, 1, False))
    heads = [
        operand(qkv, n, start, head_size=64) for n, start in ((960, 0), (320, 960), (320, 1280))
    ]
    plan.add_attention(*heads, plan.add_cache(5, 64, 0), None, 0.1, mixed)
    plan.add_linear(operand(mixed, 960), matrix(960, 960), (x, 1, True))
    plan.add_mlp(operand(x, 960), (matrix(5120, 960), matrix(960, 2560), SILU), (x, 1, True))
    plan.add_gather(operand(x, 960), plan.add_buffer(960, True))
    return plan


@pytest.fixture(scope="module")
def plans():
    return one_layer(1), one_layer(64)


@pytest.mark.parametrize(("tokens", "least_attending"), [(1, 15), (4, 60), (32, 64), (256, 64)])
def test_64_threads_each_get_a_task_and_the_same_bits(plans, tokens, least_attending):
    outputs = np.zeros((2, tokens, 960), np.float32)
    batch = StepBatch.from_chunks([Chunk([1, 2] * (tokens // 2) or [1], 20, range(9), tokens)])
    for plan, output in zip(plans, outputs, strict=True):
        plan.run(batch, pools_for(plan, 9), output)
    assert np.array_equal(*outputs) and outputs.any()

    _, quantizing, qkv, writing, attending, _, out, _, gate_up, down = plans[1].job_sizes()
    assert min(qkv, out, gate_up, down) >= 64
    assert attending >= least_attending
    assert quantizing >= min(tokens * 15 // 20, 64) and writing >= 5 * (tokens // 32)
