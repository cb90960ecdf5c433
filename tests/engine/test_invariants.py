"""Whatever the limits, arrivals and cancellations, a sequence gets what it would get alone."""

import math
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_backend import (
    BLOCK_SIZE,
    VOCAB_SIZE,
    FakeConnector,
    fake_adapter,
    fake_engine,
    held_blocks,
    make_choices,
    make_sequence,
    run_to_end,
)

from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder
from stoker.engine.pacing import Pace
from stoker.engine.speculation.proposer import StepCosts

MAX_LEN = 40
tokens = st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=8)
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda shared, own: ([0, 1, 2] * 6)[:shared] + own, st.integers(1, 16), tokens
        ),
        "n": st.sampled_from([1, 1, 2, 4]),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "max_tokens": st.integers(0, 16),
        "salt": st.sampled_from([None, None, "a"]),
        "adapter": st.sampled_from([*[None] * 4, fake_adapter(1), fake_adapter(2)]),
        "seed": st.integers(0, 3),
        "temperature": st.sampled_from([0, 1]),
        "frequency_penalty": st.sampled_from([0, 0.2]),
        "repetition_penalty": st.sampled_from([None, 1.2]),
        "stop_token_ids": st.sampled_from([(), (5,)]),
        "min_tokens": st.sampled_from([0, 6]),
        "logprobs": st.sampled_from([None, 2]),
        "prompt_logprobs": st.sampled_from([None, None, 1]),
    }
)
limits = st.fixed_dictionaries(
    {
        "num_blocks": st.integers(MAX_LEN // BLOCK_SIZE, 16),
        "max_num_seqs": st.integers(1, 6),
        "max_num_batched_tokens": st.integers(1, 24),
        "max_logprob_tokens": st.integers(1, 8),
        "enable_prefix_caching": st.booleans(),
        "speculate": st.booleans(),
        "window": st.just(0) | st.integers(1, 14),
        "spare_windows": st.integers(0, 8),
        "num_states": st.just(0) | st.integers(2, 8),
        "checkpoint_interval": st.integers(1, 12),
        "is_priority_strict": st.booleans(),
        "turn_tokens": st.integers(1, 16),
        "max_loras": st.integers(1, 2),
        "adapter_turn_steps": st.integers(1, 6),
    }
)
allowances = st.just(math.inf) | st.floats(1, 12)
# A request, the step at which it arrives, and perhaps how many steps later it is cancelled.
traffic = st.lists(
    st.tuples(requests, st.integers(0, 10), st.none() | st.none() | st.integers(0, 12)),
    min_size=1,
    max_size=8,
)


@pytest.fixture(autouse=True, scope="module")
def only_tiny_prompts_are_short():
    with patch("stoker.engine.scheduler._SHORT_COST", 8):
        yield


def outcome(sequence, outputs):
    scores = [score for output in outputs for score in output.logprobs]
    return [*sequence.token_ids], scores, sequence.prompt_logprobs, outputs[-1].finish_reason


@settings(max_examples=400)
@given(limits, traffic, allowances)
def test_sequences_do_not_affect_each_other(limits, traffic, allowance):
    check_traffic(limits, traffic, allowance)


@settings(max_examples=60)
@given(limits, traffic, st.integers(0, 3000))
def test_nor_through_the_disk_and_a_restart(limits, traffic, disk_bytes):
    with TemporaryDirectory() as root:
        folder = EntryFolder(Path(root), b"model")
        for _ in range(2):
            engine = check_traffic(limits | {"folder": folder, "disk_bytes": disk_bytes}, traffic)
            disk = engine.connector
            disk.flush()
            sizes = [path.stat().st_size for path in folder.path.iterdir()]
            assert sum(sizes) == disk.num_bytes <= disk_bytes
            stored = {None}
            for change in disk.snapshot():
                content = change.content
                assert (content.block_hash if content.group else content.parent_hash) in stored
                stored.add(content.block_hash)


@settings(max_examples=150)
@given(limits, traffic, st.integers(1, 5), st.none() | st.integers(0, 6), st.sampled_from([4, 99]))
def test_nor_through_a_connector_that_is_slow_and_loses_blocks(
    limits, traffic, delay, lose, step_bytes
):
    connector = FakeConnector()

    def deliver(step):
        if not step % delay:
            connector.deliver(lose)

    with patch("stoker.engine.kv_cache.connectors.block_load.STEP_BYTES", step_bytes):
        for _ in range(2):
            check_traffic(limits | {"connector": connector}, traffic, before_step=deliver)


@settings(max_examples=100)
@given(limits, requests, st.integers(0, 3), allowances)
def test_no_request_starves_in_a_flood_of_shorter_and_more_urgent_ones(
    limits, asked, num_earlier, allowance
):
    engine, _ = paced_engine(limits | {"is_priority_strict": False}, allowance)
    scheduler, awaited = engine.scheduler, make_choices(**asked | {"priority": 1})
    unfinished, flood = set(awaited), set()
    for step in range(10_000):
        if step == num_earlier:
            for sequence in awaited:
                scheduler.add(sequence)
        while len(flood) < 2 * limits["max_num_seqs"] + 2:
            flood.add(newcomer := make_sequence([step % 6, len(flood) % 6], 4, priority=-1))
            scheduler.add(newcomer)
        ended = {output.sequence for output in engine.step() if output.finish_reason}
        flood -= ended
        if not (unfinished := unfinished - ended):
            return
    raise AssertionError("it starves")


def paced_engine(limits, allowance):
    engine, backend = fake_engine(**limits)
    engine.pacer = SimpleNamespace(pace=lambda _: Pace(allowance), record=lambda *_: None)
    return engine, backend


def check_traffic(limits, traffic, allowance=math.inf, before_step=lambda step: None):
    engine, backend = paced_engine(limits, allowance)
    choices = [make_choices(**request) for request, _, _ in traffic]
    outputs, cancelled = defaultdict(list), set()
    scheduler = engine.scheduler
    with patch.object(StepCosts, "min_chance", return_value=0.05):
        for step in range(5_000):
            for group, (_, arrival, patience) in zip(choices, traffic, strict=True):
                for sequence in group:
                    if step == arrival:
                        scheduler.add(sequence)
                    is_active = sequence in scheduler.running or sequence in scheduler.waiting
                    if patience is not None and step == arrival + patience and is_active:
                        scheduler.remove(sequence)
                        cancelled.add(sequence)
            before_step(step)
            if step > 10 and not engine.is_busy:
                break
            for output in engine.step():
                outputs[output.sequence].append(output)
            tables = [(s.block_ids, s.window_block_ids, [s.state_id]) for s in scheduler.running]
            held = [{block for each in tables for block in each[k]} for k in scheduler.cache.pools]
            if scheduler.cache.loading and limits["num_states"]:
                held[-1].update(scheduler.cache._loading.checkpoints)
            assert held_blocks(engine) == list(map(len, held))
            assert len(scheduler.running) <= limits["max_num_seqs"]
            assert sum(group[0].group.num_running for group in choices) == len(scheduler.running)

    assert not engine.is_busy
    assert not scheduler.groups
    assert all(len(b.token_ids) <= limits["max_num_batched_tokens"] for b in backend.batches)
    for group, (request, _, _) in zip(choices, traffic, strict=True):
        for number, sequence in enumerate(group):
            (alone,) = make_choices(**request | {"n": 1, "seed": request["seed"] + number})
            expected = outcome(alone, run_to_end(fake_engine()[0], alone))
            if sequence in cancelled:
                assert [*sequence.token_ids] == alone.token_ids[: len(sequence.token_ids)]
            else:
                assert outcome(sequence, outputs[sequence]) == expected
    return engine
