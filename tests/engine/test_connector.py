"""A sequence waits for its blocks from a KV connector, while others run."""

import pytest
from support.fake_backend import (
    FakeConnector,
    fake_engine,
    held_blocks,
    make_choices,
    make_sequence,
    run_to_end,
)

from stoker.engine.kv_cache import manager
from stoker.engine.kv_cache.connectors import block_load

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0, 2, 2, 4, 4, 1]  # four blocks and a token


def cold_engine(*prompts, **limits):
    """Its connector has the prompts, and its memory nothing."""
    connector = FakeConnector()
    run_to_end(fake_engine(connector=connector)[0], *(make_sequence(each, 1) for each in prompts))
    return fake_engine(connector=connector, **limits)[0]


@pytest.fixture
def engine():
    return cold_engine(PROMPT)


def test_a_long_load_is_written_a_piece_at_a_time(engine, monkeypatch):
    monkeypatch.setattr(block_load, "STEP_BYTES", 1)
    engine.add_request([make_sequence([5], 10), loaded := make_sequence(PROMPT, 1)])
    served = []
    while not loaded.num_generated:
        served += [output.sequence for output in engine.step()]
        assert len(engine.connector.asked) <= 2
        engine.connector.deliver()
    assert served.index(loaded) == 4
    assert loaded.num_cached_tokens == 16


def test_choices_load_their_prompt_once(engine):
    engine.add_request(choices := make_choices(PROMPT, 3))
    assert engine.step() == engine.step() == []
    assert len(engine.connector.asked) == 4
    engine.connector.deliver()
    run_to_end(engine)
    assert [each.num_cached_tokens for each in choices] == [16] * 3
    assert engine.scheduler.counters.loaded_tokens == 16


def test_a_lost_block_is_computed_and_not_counted_as_cached(engine):
    engine.add_request([sequence := make_sequence(PROMPT, 1)])
    engine.step()
    engine.connector.deliver(lose=2)
    run_to_end(engine)
    counters = engine.scheduler.counters
    assert sequence.num_cached_tokens == counters.hit_tokens == 8
    assert (counters.computed_tokens, counters.preemptions) == (9, 0)


def test_an_abort_frees_the_blocks_that_it_waited_for(engine):
    engine.add_request([sequence := make_sequence(PROMPT, 1)])
    engine.step()
    assert held_blocks(engine) == [5]
    engine.abort([sequence])
    assert all(future.cancelled() for _, future in engine.connector.asked)
    engine.connector.deliver()
    assert held_blocks(engine) == [0]
    assert not engine.is_busy


@pytest.mark.parametrize("cause", ["no answer in 0 s", "reset by peer"])
def test_prompts_are_computed_when_the_connector_hangs_or_raises(cause, monkeypatch, caplog):
    monkeypatch.setattr(block_load, "PIECE_SECONDS", 0)
    engine = cold_engine(PROMPT, [3, *PROMPT])
    engine.add_request(sequences := [make_sequence(PROMPT, 1), make_sequence([3, *PROMPT], 1)])
    engine.step()
    if cause == "reset by peer":
        for _, future in engine.connector.asked:
            future.set_exception(ConnectionError(cause))
    engine.step()
    assert [(each.num_generated, each.num_cached_tokens) for each in sequences] == [(1, 0)] * 2
    assert len(engine.connector.asked) == 4  # the second did not wait for it as well
    assert caplog.messages == [f"Loading no KV blocks for 60 s: {cause}"]
    assert held_blocks(engine) == [0]


def test_loads_resume_after_the_pause(monkeypatch):
    monkeypatch.setattr(manager, "_PAUSE_SECONDS", 0)
    engine = cold_engine(PROMPT)
    engine.add_request([sequence := make_sequence(PROMPT, 1)])
    engine.step()
    for _, future in engine.connector.asked:
        future.set_exception(ConnectionError())
    engine.connector.asked = []
    engine.step()
    engine.connector.deliver()
    engine.step()
    assert sequence.num_cached_tokens == 16


def test_those_who_wait_for_a_load_hold_up_no_one_else():
    engine = cold_engine(PROMPT, max_num_seqs=32)
    engine.add_request(make_sequence(PROMPT, 1) for _ in range(12))
    engine.step()
    engine.add_request([other := make_sequence([5] * 30, 1)])
    engine.step()
    assert other.num_generated == 1


def test_a_better_strict_priority_takes_over_the_load():
    engine = cold_engine(PROMPT, [3, *PROMPT], is_priority_strict=True)
    engine.add_request([worse := make_sequence(PROMPT, 1, priority=9)])
    engine.step()
    engine.add_request([better := make_sequence([3, *PROMPT], 1, priority=-9)])
    served = []
    while engine.is_busy:
        served += [output.sequence for output in engine.step()]
        engine.connector.deliver()
    assert served == [better, worse]
    assert [each.num_cached_tokens for each in served] == [16, 16]


def test_a_stalled_load_holds_up_only_its_own_prefix(monkeypatch):
    engine = cold_engine(PROMPT, other := [5, *PROMPT[1:]])
    first, same, apart = (make_sequence(each, 1) for each in (PROMPT, PROMPT, other))
    engine.add_request([first, same, apart])
    assert engine.step() == engine.step() == []
    monkeypatch.setattr(block_load, "_STALL_SECONDS", 0)
    assert [output.sequence for output in engine.step()] == [apart]
    engine.connector.deliver()
    run_to_end(engine)
    assert [each.num_cached_tokens for each in (first, same, apart)] == [16, 16, 0]
