"""No input from Python crashes the process. The sanitizers make that check strict."""

import gc
import os
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plans import SILU, normal, operand, pack, pools_for, stacked

from stoker.backends.base import Chunk, StepBatch
from stoker.backends.native import _kernels

BEST = _kernels.instruction_sets()[0]
BATCH = StepBatch.from_chunks(
    [
        Chunk([1, 2, 3], 30, [0, 1], 1, lookaheads=np.array([2, 1, 0])),
        Chunk([4], 0, [3], 1, [2], 1, adapter_slot=1),
    ]
)
ODD_INTS = st.sampled_from([-(2**31), -1, 0, 1, 2, 3, 4, 31, 32, 64, 96, 513, 2**28, 2**31 - 1])


def matrix(outputs, inputs):
    return pack(BEST, normal(outputs, inputs), 8)


def calls():
    """A model with every operation, every kind of block, and a vocabulary of 10."""
    x, norm, ones = operand(0, 64), np.ones(32, "f"), np.ones(2, "f")
    q, k = (operand(1, 32, start, norm=norm, angles=2) for start in (0, 32))
    v, heads = operand(1, 32, 64), operand(3, 32)
    mlp = matrix(128, 64), matrix(64, 64), SILU
    mlps = stacked([mlp[0]] * 2), stacked([mlp[1]] * 2), SILU
    router = normal(64, 16), normal(16), ones, 2, 1, True
    rule = (1, 2, 8, 16, 3), normal(3, 48), ones, ones
    grouped = normal(64, 16), None, None, 4, 1, True, normal(4), 1e-6, 2, 1
    four = stacked([mlp[0]] * 4), stacked([mlp[1]] * 4), SILU
    scan, convolution = (*rule, normal(48), ones), ((0, 2, 0, 16, 3), normal(3, 32), None, None)
    head, thin = matrix(10, 32), (np.full(2 * 16 * size, 60, "B") for size in (64, 32))
    return [
        *(["add_buffer", width, False] for width in (64, 96, 32, 32)),
        *(["add_buffer", width, True] for width in (32, 10)),
        ["add_buffer", 1, False],
        ["add_cache", 1, 32, 0, 2],
        ["add_cache", 1, 32, 5, 1],
        ["add_embed", matrix(10, 64), 1, 0],
        ["add_mlp", operand(0, 64, norm=np.ones(64, "f")), mlp, (0, 0.01, True)],
        ["add_experts", x, x, router, mlps, (0, 0.01, True)],
        ["add_experts", x, x, grouped, four, (0, 0.01, True)],
        ["add_linear", x, (*matrix(96, 64), np.ones(64, "f"), None), (1, 1, False)],
        ["add_angles", np.ones(16, "f"), 1, 2],
        ["add_delta", operand(1, 48), operand(1, 2, 48), operand(1, 2, 94), rule, 3],
        ["add_delta", heads, None, None, convolution, 3],
        ["add_delta", operand(1, 48), operand(1, 2, 48), None, scan, 3],
        ["add_join", operand(1, 8, head_size=4), operand(3, 24, head_size=12), None, 3],
        ["add_head_linear", operand(1, 96, head_size=48), stacked([matrix(16, 48)] * 2), 3],
        ["add_position_gain", 0.1, 16, 6],
        ["add_match", heads, v, 6],
        ["add_index", operand(1, 64), v, (np.ones(64, "f"), 1e-5), ones, 1, 4, 2],
        ["add_attention", q, k, heads, 0, np.ones(1, "f"), 1, 3, True],
        ["add_attention", heads, k, v, 1, None, 1, 3, False, True],
        ["add_attention", heads, None, None, 1, None, 1, 3],
        ["add_full_attention", q, k, heads, 1, 2, 2048, normal(2 * 2048 + 32), 3],
        ["add_copy", operand(1, 32, 7, head_size=8, norm=norm[:8]), (3, 1, True)],
        ["add_layer_norm", heads, normal(2, 32), 1e-5, 3],
        ["add_plain_mlp", heads, matrix(64, 32), "gelu", matrix(32, 64), (3, 1, True)],
        ["add_multiply", heads, operand(1, 1, 95), 3],
        ["add_float_linear", v, normal(2, 32, 16), normal(32), 3],
        ["add_clamp", heads, -2, 2, 3],
        ["add_gather", heads, 4],
        ["add_linear", operand(4, 32), head, (5, 1, False)],
        ["set_adapter", 1, ((head[0], *thin, np.zeros(2, "i"), 16, 16),)],
        ["add_activation", operand(5, 10), "soft_cap", 300, 5],
    ]


CALLS = calls()


def build(steps=None, threads=2):
    plan = _kernels.Plan(BEST, threads)
    for name, *arguments in steps or CALLS:
        getattr(plan, name)(*arguments)
    return plan


def run(plan, batch=BATCH, blocks=4, rows=2):
    logits = np.zeros((rows, 64), np.float32)
    plan.run(batch, pools_for(plan, blocks), logits)
    return logits


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"token_ids": ints(1, 2, 10, 4)}, "token id"),
        ({"token_ids": ints()}, "number of tokens"),
        ({"block_ids": ints(0, 4, 3)}, "block id"),
        ({"block_ids": ints(0, -1, 3)}, "block id"),
        ({"window_block_ids": ints(0, 1, 4)}, "window block id"),
        ({"window_block_ids": ints(0, 1)}, "window block id"),
        ({"state_ids": ints(0, 4)}, "state id"),
        ({"state_ids": ints(0)}, "state id"),
        ({"past_lens": ints(62, 0)}, "too few blocks"),
        ({"past_lens": ints(2**31 - 1, 0)}, "past length"),
        ({"positions": ints(0)}, "position for each"),
        ({"token_starts": ints(0, 5, 4)}, "token_starts"),
        ({"block_starts": ints(0, 3)}, "block_starts"),
        ({"num_drafted": ints(1)}, "number for each"),
        ({"num_drafted": ints(3, 0)}, "token before its draft"),
        ({"num_drafted": ints(0, -1)}, "token before its draft"),
        ({"adapter_slots": ints(1)}, "slot is missing"),
        ({"adapter_slots": ints(0, 257)}, "out of range"),
        ({"lookaheads": ints(0)}, "lookahead"),
        ({"lookaheads": ints(3, 2, 1, 0)}, "lookahead"),
        ({"lookaheads": ints(2, 0, 0, 0)}, "lookahead"),
        ({"wanted_rows": ints(4)}, "wanted row"),
        ({"wanted_rows": ints(0, 1, 2)}, "logits do not fit"),
    ],
)
def test_a_bad_step_is_refused_and_the_plan_still_works(change, cause):
    plan = build()
    expected = run(plan)
    with pytest.raises(ValueError, match=cause):
        run(plan, replace(BATCH, **change))
    assert expected.any()
    assert (run(plan) == expected).all()


@pytest.mark.parametrize(("kind", "cause"), [(0, "a block"), (1, "a window block"), (2, "a state")])
def test_each_pool_has_its_own_size(kind, cause):
    plan, logits = build(), np.zeros((2, 64), np.float32)
    pools = [
        pool[: count * size]
        for pool, count, size in zip(pools_for(plan, 4), (4, 3, 2), plan.block_bytes(), strict=True)
    ]
    plan.run(BATCH, tuple(pools), logits)
    pools[kind] = pools[kind][:-1]
    with pytest.raises(ValueError, match=f"{cause} id"):
        plan.run(BATCH, tuple(pools), logits)
    with pytest.raises(ValueError, match="a pool for each"):
        plan.run(BATCH, tuple(pools[:kind]), logits)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (["add_copy", operand(1, 32, 65), (3, 1, False)], "outside its buffer"),
        (["add_copy", operand(1, 32, head_size=5), (3, 1, False)], "whole heads"),
        (["add_copy", operand(1, 32, angles=2), (3, 1, True)], "cannot apply"),
        (["add_copy", operand(1, 32, head_size=16, angles=2), (3, 1, False)], "angles do not fit"),
        (["add_copy", operand(4, 32), (3, 1, False)], "differ in their rows"),
        (["add_multiply", operand(1, 32), operand(1, 2), 3], "factors differ"),
        (["add_activation", operand(1, 32), "swish", 0, 3], "no such activation"),
        (["add_activation", operand(1, 32, norm=normal(32)), "relu", 0, 3], "cannot apply"),
        (["add_attention", operand(1, 32), None, None, 2, None, 1, 3], "no such cache"),
        (["add_attention", operand(1, 32), None, None, 0, normal(2), 1, 3], "sink for each"),
    ],
)
def test_a_bad_operation_is_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        build([*CALLS, call])


@pytest.mark.parametrize(
    "token_ids",
    [
        np.arange(4),
        np.arange(8, dtype="i")[::2],
        [1, 2, 3, 4],
        np.zeros(17, "B")[1:].view("i"),
        None,
    ],
)
def test_arrays_of_the_wrong_kind_are_refused(token_ids):
    with pytest.raises((TypeError, ValueError)):
        run(build(), replace(BATCH, token_ids=token_ids))


@settings(max_examples=300)
@given(st.data())
def test_any_step_runs_or_is_refused(data):
    given_fields = [name for name, value in vars(BATCH).items() if isinstance(value, np.ndarray)]
    field = data.draw(st.sampled_from(given_fields))
    values = getattr(BATCH, field).tolist()
    start = data.draw(st.integers(0, len(values)))
    values[start : start + data.draw(st.integers(0, 2))] = data.draw(st.lists(ODD_INTS, max_size=2))
    try:
        logits = run(build(), replace(BATCH, **{field: ints(*values)}))
    except ValueError:
        return
    assert np.isfinite(logits).all()


TOWER_CALLS = [
    *(["add_buffer", 32, False] for _ in range(2)),
    ["add_buffer", 64, True],
    ["add_import", normal(8, 32), 0],
    ["add_full_attention", *[operand(0, 32)] * 3, 1, 8, 8, None, 1],
    ["add_gather", operand(1, 32), 2],
]
RANGES = st.tuples(*[ODD_INTS | st.integers(0, 8)] * 2) | st.sampled_from([(0, 2), (1, 3)])


@settings(max_examples=300)
@given(RANGES, RANGES, RANGES, st.lists(st.integers(0, 8), max_size=3))
def test_any_slice_runs_or_is_refused(ops, rows, wanted, wanted_rows):
    batch = replace(
        StepBatch.from_chunks([Chunk([0] * 8, 0, [0], 0)]), wanted_rows=ints(*wanted_rows)
    )
    output = np.full((4, 64), 7, np.float32)
    try:
        build(TOWER_CALLS).run_slice(batch, output[:3], ops, rows, wanted)
    except ValueError:
        assert (output == 7).all()
    else:
        assert max(wanted_rows, default=0) < 7 and wanted[1] <= len(wanted_rows) and rows[1] <= 8
    assert (output[3] == 7).all()


def test_only_operations_on_rows_alone_are_sliced():
    plan, batch = build(), StepBatch.from_chunks([Chunk([1], 0, [0], 1)])
    with pytest.raises(ValueError, match="block id"):
        plan.run_slice(batch, np.zeros((1, 64), "f"), (0, 1), (0, 1), (0, 1))
    plan = build(
        [
            TOWER_CALLS[0],
            ["add_buffer", 32, True],
            ["add_embed", matrix(10, 32), 1, 0],
            ["add_gather", operand(0, 32), 1],
        ]
    )
    with pytest.raises(ValueError, match="cannot be sliced"):
        plan.run_slice(batch, np.zeros((1, 64), "f"), (0, 1), (0, 1), (0, 1))


def damaged(data, value):
    if isinstance(value, tuple) and value:
        index = data.draw(st.integers(0, len(value) - 1))
        return (*value[:index], damaged(data, value[index]), *value[index + 1 :])
    if isinstance(value, np.ndarray):
        all_ones = np.full(value.nbytes, 255, "B").view(value.dtype)  # NaN as floats and as scales
        shorts = np.zeros(value.shape, "h")
        return data.draw(st.sampled_from([value[:-1], value[:0], shorts, all_ones, None]))
    return data.draw(ODD_INTS | st.integers(0, 6) | st.sampled_from([None, (), np.nan, 2**64]))


@settings(max_examples=1500)
@given(st.data())
def test_any_plan_runs_or_is_refused(data):
    steps = [list(call) for call in CALLS]
    for _ in range(data.draw(st.integers(1, 2))):
        step = steps[data.draw(st.integers(0, len(steps) - 1))]
        index = data.draw(st.integers(1, len(step) - 1))
        step[index] = damaged(data, step[index])
    logits = np.full((3, 64), 7, np.float32)
    try:
        plan = build(steps)
        plan.run(BATCH, pools_for(plan, 4), logits[:2])
    except (ValueError, TypeError, OverflowError):
        assert (logits == 7).all()
    assert (logits[2] == 7).all()


@pytest.mark.parametrize(
    "draw",
    [
        (2, 1, 0, 1, 0, 0),
        (-1, 1, 0, 1, 0, 0),
        (0, np.nan, 0, 1, 0, 0),
        (0, 1, -1, 1, 0, 0),
        (0, 1, 0, 2, 0, 0),
        (0,),
        5,
    ],
)
def test_a_bad_draw_is_refused(draw):
    with pytest.raises((ValueError, TypeError)):
        build().sample(np.zeros((2, 64), np.float32), 64, 10, (draw,))


@pytest.mark.parametrize(
    ("tokens", "starts", "states", "cause"),
    [
        (ints(0, 2), ints(0, 2), ints(0), "did not draft"),
        (ints(0, 0, 0), ints(0, 3), ints(0), "did not draft"),
        (ints(0, 1), ints(0, 1), ints(0), "token_starts"),
        (ints(0, 1), ints(0, 2), ints(), "token_starts"),
        (ints(0, 1), ints(0, 2), ints(4), "state id"),
    ],
)
def test_only_the_last_step_s_drafts_are_accepted_and_only_once(tokens, starts, states, cause):
    plan = build()
    pool = pools_for(plan, 4)[2]
    run(plan, replace(BATCH, num_drafted=ints(2, 0)))
    with pytest.raises(ValueError, match=cause):
        plan.accept_drafts(tokens, starts, states, pool)
    plan.accept_drafts(ints(0, 1), ints(0, 2), ints(3), pool)
    with pytest.raises(ValueError, match="did not draft"):
        plan.accept_drafts(ints(0, 1), ints(0, 2), ints(3), pool)


@pytest.mark.parametrize(
    "call",
    [
        ["add_export", operand(1, 30, 5), np.zeros((3, 30), "f")],
        ["add_import", np.zeros((3, 32), "f"), 3],
    ],
)
def test_a_step_must_fit_the_arrays_that_it_reads_and_writes(call):
    plan = build([*CALLS[:-1], call, CALLS[-1]])
    with pytest.raises(ValueError, match="number of tokens"):
        run(plan)
    assert run(plan, StepBatch.from_chunks([Chunk([1, 2, 3], 0, [0], 1)])).any()


def test_a_plan_keeps_its_weights_alive():
    steps = calls()
    plan = build(steps)
    expected = run(plan)
    del steps
    gc.collect()
    assert (run(plan) == expected).all()


def test_a_second_caller_is_refused_while_a_step_runs():
    plan, outcomes = build(), set()
    long = StepBatch.from_chunks([Chunk([1] * 2048, 0, range(64), 1)])
    expected, deadline = run(plan, long, blocks=64), time.monotonic() + 30

    def hammer():
        while len(outcomes) < 2 and time.monotonic() < deadline:
            try:
                outcomes.add((run(plan, long, blocks=64) == expected).all())
            except RuntimeError as error:
                outcomes.add(str(error))

    other = threading.Thread(target=hammer)
    other.start()
    hammer()
    other.join()
    assert outcomes == {True, "the plan is running on another thread"}


def test_idle_threads_use_no_cpu():
    plan = build(threads=8)
    run(plan)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_the_plan():
    plan = build()
    expected = run(plan)
    time.sleep(0.05)
    if not (child := os.fork()):
        is_same = (run(plan) == expected).all()
        del plan
        os._exit(0 if is_same else 1)
    assert os.waitpid(child, 0)[1] == 0
