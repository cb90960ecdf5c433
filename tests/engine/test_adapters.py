"""Adapters share slots and keep their blocks apart. test_invariants.py mixes them into traffic."""

import itertools

import msgspec
from support.fake_backend import BLOCK_SIZE, fake_adapter, fake_engine, make_sequence, run_to_end

from stoker.engine.kv_cache.changes import as_events
from stoker.engine.kv_cache.connectors.disk.entries import EntryFolder
from stoker.indexer import KVIndexer
from stoker.protocol.kv_events.wire import encode_batch

PROMPT = [0, 1, 2, 3, 4, 5, 5, 4, 1]  # two blocks and a token
TURN = 4


def cached_blocks(engine, adapter=None, salt=None):
    run_to_end(engine, sequence := make_sequence(PROMPT, 1, salt, adapter=adapter))
    return sequence.num_cached_tokens // BLOCK_SIZE


def steps_of_each(engine, sequences, arrivals=lambda: ()):
    steps = {sequence: [] for sequence in sequences}
    engine.add_request(sequences)
    for step in range(400):
        engine.add_request(arrivals())
        for output in engine.step():
            steps.get(output.sequence, []).append(step)
    assert all(each.num_generated == each.max_tokens for each in sequences)
    return list(steps.values())


def test_more_adapters_than_slots_take_turns_and_the_base_model_never_waits():
    engine, backend = fake_engine(256, max_loras=2, adapter_turn_steps=TURN)
    adapters = [None, *map(fake_adapter, range(1, 7))]
    base, *others = steps_of_each(engine, [make_sequence([1], 30, adapter=a) for a in adapters])
    assert base == list(range(30))
    for steps in others:  # four others have their turns, two at a time
        assert max(b - a for a, b in itertools.pairwise([-1, *steps])) <= 2 * TURN + 1
    assert set(backend.marks) == {0, 1, 2}
    assert backend.num_slot_changes <= 6 * (30 // TURN + 1)
    assert engine.scheduler.counters.preemptions == 0


def test_a_stream_of_requests_for_the_adapter_in_the_slot_starves_no_other():
    engine, _ = fake_engine(256, max_loras=1, adapter_turn_steps=TURN)
    cached_blocks(engine, busy := fake_adapter(1))
    (steps,) = steps_of_each(
        engine,
        [make_sequence([1], 12, adapter=fake_adapter(2))],
        lambda: [make_sequence([2], 3, adapter=busy)],
    )
    assert steps[-1] <= 2 * 12


def test_a_slot_is_filled_once_and_the_least_recently_used_is_taken():
    engine, backend = fake_engine(max_loras=2)
    for number in (1, 2, 1, 3, 1, 3):
        cached_blocks(engine, fake_adapter(number))
    assert backend.num_slot_changes == 3


def test_a_strict_priority_takes_a_slot_at_once_and_keeps_it():
    engine, _ = fake_engine(max_loras=1, adapter_turn_steps=TURN, is_priority_strict=True)
    engine.add_request([worse := make_sequence([1], 20, adapter=fake_adapter(1))])
    engine.step()
    engine.add_request([better := make_sequence([1], 20, priority=-1, adapter=fake_adapter(2))])
    while better.num_generated < 20:
        engine.step()
    assert worse.num_generated <= 2


def test_blocks_go_by_an_adapters_weights_in_memory_and_on_disk(tmp_path):
    first, replaced, renamed = fake_adapter(1, "a"), fake_adapter(2, "a"), fake_adapter(1, "b")
    folder = EntryFolder(tmp_path, b"model")
    engine, _ = fake_engine(folder=folder)
    assert [cached_blocks(engine, each) for each in (None, first, first, None)] == [0, 0, 2, 2]
    for salt in (first.digest, f"adapter:{first.digest}:unsalted"):
        assert cached_blocks(engine, salt=salt) == 0
    engine.connector.flush()
    for each in (engine, restarted := fake_engine(folder=folder)[0]):
        assert cached_blocks(each, renamed) == 2
    assert cached_blocks(restarted, replaced) == cached_blocks(restarted, first, "salt") == 0
    assert restarted.connector.stats().num_failed_loads == 0


def test_events_name_the_adapter_as_vllms_do():
    engine, _ = fake_engine()
    engine.take_cache_changes()
    cached_blocks(engine, fake_adapter(1, "sql"), "salt")
    events = as_events(engine.take_cache_changes(), BLOCK_SIZE)
    payload = encode_batch(events, reveals_prompts=True)
    (stored,) = msgspec.msgpack.decode(payload)[1]
    assert (stored["lora_name"], stored["extra_keys"]) == ("sql", [["sql", "salt"], ["sql"]])
    assert b"sql" not in encode_batch(events)
    with KVIndexer() as indexer:
        indexer.add_events("pod", "base", payload)
        assert indexer.score_tokens(PROMPT, "sql", cache_salt="salt") == {"pod": 2}
        assert indexer.score_tokens(PROMPT, "base", cache_salt="salt") == {}
