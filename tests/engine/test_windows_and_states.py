"""What is freed, and what stays of use, when a model has windows or recurrent state."""

import numpy as np
import pytest
from support.fake_backend import fake_engine, held_blocks, make_sequence, run_to_end

# Pools that hold a few places to start from, and far from all.
WINDOW = {"window": 9, "spare_windows": 14, "max_num_batched_tokens": 8}
HYBRID = {"num_states": 6, "checkpoint_interval": 16, "max_num_batched_tokens": 19}
each_model = pytest.mark.parametrize("model", [WINDOW, HYBRID], ids=["window", "hybrid"])


def text(length, seed):
    return np.random.default_rng(seed).integers(0, 6, length).tolist()


def cached(engine, prompt, max_tokens=1):
    run_to_end(engine, sequence := make_sequence(prompt, max_tokens))
    return sequence.num_cached_tokens


def test_a_sequence_holds_only_its_window():
    engine, _ = fake_engine(window=9, spare_windows=0)
    engine.scheduler.add(make_sequence(text(150, 0), 100))
    while engine.is_busy:
        engine.step()
        assert held_blocks(engine)[1] <= 3
    assert engine.scheduler.counters.preemptions == 0


@each_model
def test_a_second_turn_starts_near_the_first_ones_end_despite_other_traffic(model):
    engine, _ = fake_engine(256, **model)
    first = text(201, 0)
    cached(engine, first, max_tokens=40)
    cached(engine, text(300, 1))
    assert cached(engine, first[:-2] + text(30, 2)) == 196


@each_model
def test_a_shared_opening_is_kept_once_two_prompts_have_parted_there(model):
    engine, _ = fake_engine(256, **model)
    opening = text(140, 0)
    hits = [cached(engine, [*opening, number, *text(100, number)]) for number in range(4)]
    assert hits[0] == 0 and hits[1] < 140 and hits[2:] == [140, 140]


def test_with_room_a_state_is_kept_at_intervals():
    engine, _ = fake_engine(256, **HYBRID | {"num_states": 32})
    prompt = text(200, 0)
    cached(engine, prompt)
    assert 110 - 2 * 16 <= cached(engine, prompt[:110] + text(9, 1)) <= 110


def test_a_preempted_hybrid_goes_on_from_its_latest_state():
    engine, _ = fake_engine(44, num_states=16, checkpoint_interval=8)
    sequences = [make_sequence(text(80, seed), 12) for seed in range(2)]
    run_to_end(engine, *sequences)
    counters = engine.scheduler.counters
    assert counters.preemptions == 1
    assert counters.computed_tokens <= 2 * 92 + 16


def test_a_hybrid_does_not_speculate_on_a_back_end_that_cannot_roll_back():
    engine, _ = fake_engine(speculate=True, num_states=2)
    run_to_end(engine, make_sequence([0, 1, 2] * 9, 30, temperature=0))
    assert engine.scheduler.counters.drafts == 0
