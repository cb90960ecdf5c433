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

from stoker.engine.kv_cache.connectors import block_load

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0, 2, 2, 4, 4, 1]  # four blocks and a token


@pytest.fixture
def engine():
    """Its connector has the prompt, and its memory nothing."""
    connector = FakeConnector()
    run_to_end(fake_engine(connector=connector)[0], make_sequence(PROMPT, 1))
    return fake_engine(connector=connector)[0]


def test_a_long_load_is_written_a_piece_at_a_time(engine, monkeypatch):
    monkeypatch.setattr(block_load, "_STEP_BYTES", 1)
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
    engine.connector.deliver()
    assert held_blocks(engine) == [0]
    assert not engine.is_busy
