"""Requests take turns, for sequence slots, for the token budget and for blocks."""

import math
from collections import Counter

import numpy as np
import pytest
from support.fake_backend import fake_engine, make_choices, make_sequence, run_to_end

from stoker.engine.pacing import FULL_STEPS, Pace, Pacer
from stoker.engine.policy import MAX_PASSES
from stoker.engine.sequence import SequenceGroup


def long_prompt(number, length=200):
    return np.random.default_rng(number).integers(6, size=length).tolist()


def start(engine, sequences, steps=1):
    """Returns those that gained a token in the last step."""
    for sequence in sequences:
        engine.scheduler.add(sequence)
    return [[output.sequence for output in engine.step()] for _ in range(steps)][-1]


def finishing_order(engine, *sequences):
    return [output.sequence for output in run_to_end(engine, *sequences) if output.finish_reason]


def test_many_choices_have_every_slot_alone_and_give_one_up_at_once():
    engine, _ = fake_engine(num_blocks=256)
    assert len(start(engine, make_choices([1], 32, max_tokens=50), steps=3)) == 8
    newcomer = make_sequence([2, 3])
    assert newcomer in start(engine, [newcomer], steps=2)
    assert newcomer.num_generated == 2
    assert engine.scheduler.counters.preemptions == 1


def test_two_large_requests_settle_on_half_of_the_slots_each():
    engine, _ = fake_engine(num_blocks=256)
    first, second = (make_choices([token], 16, max_tokens=50) for token in (1, 2))
    start(engine, first, steps=3)
    served = start(engine, second, steps=30)
    assert list(Counter(sequence.group for sequence in served).values()) == [4, 4]
    assert engine.scheduler.counters.preemptions == 4


def test_many_choices_give_up_blocks_and_do_not_take_them_back():
    engine, _ = fake_engine(num_blocks=24)
    start(engine, make_choices([1], 7, max_tokens=40), steps=10)
    newcomer = make_sequence(long_prompt(0, 32), max_tokens=2)
    assert newcomer in start(engine, [newcomer], steps=2)
    assert engine.scheduler.counters.preemptions == 2


def test_a_single_slot_goes_round():
    engine, _ = fake_engine(max_num_seqs=1)
    other = make_sequence([2])
    assert finishing_order(engine, *make_choices([1], 5), other).index(other) == 1


def test_a_long_answer_makes_way_only_after_its_turn():
    engine, _ = fake_engine(max_num_seqs=4, turn_tokens=10)
    start(engine, [make_sequence([token], max_tokens=50) for token in range(4)])
    newcomer = make_sequence([5], max_tokens=20)
    assert newcomer not in start(engine, [newcomer], steps=9)
    assert newcomer in start(engine, [], steps=2)
    assert len(finishing_order(engine)) == 5
    assert engine.scheduler.counters.preemptions == 1


@pytest.mark.parametrize("num_blocks", [64, 512], ids=["one fits", "all fit"])
def test_shorter_prompts_pass_long_ones_which_end_in_order(num_blocks):
    engine, _ = fake_engine(num_blocks, max_num_batched_tokens=16)
    longs = [make_sequence(long_prompt(number), max_tokens=1) for number in range(6)]
    start(engine, longs)
    short, medium = make_sequence([5, 5], 1), make_sequence(long_prompt(9, 40), 1)
    assert start(engine, [short]) == [short]
    assert finishing_order(engine, medium) == [medium, *longs]


def test_a_long_prefix_is_computed_once_while_its_prompt_waits_for_its_turn():
    engine, _ = fake_engine(512, max_num_batched_tokens=16)
    other, twins = long_prompt(0, 300), [[*long_prompt(1), token] for token in range(3)]
    run_to_end(engine, *(make_sequence(prompt, 1) for prompt in (other, *twins)))
    assert engine.scheduler.counters.computed_tokens == 300 + 200 + 3


def test_choices_score_their_prompt_once():
    engine, _ = fake_engine(max_logprob_tokens=8)
    choices = make_choices(long_prompt(0, 41), 6, max_tokens=1, prompt_logprobs=1)
    run_to_end(engine, *choices)
    assert engine.scheduler.counters.computed_tokens == 41 + 5
    assert len(choices[-1].prompt_logprobs) == 40


@pytest.mark.parametrize("is_strict", [False, True])
def test_priority_orders_the_queue(is_strict):
    engine, _ = fake_engine(max_num_seqs=1, is_priority_strict=is_strict)
    sequences = [make_sequence([1], priority=priority) for priority in (5, 0, -5, 0)]
    assert finishing_order(engine, *sequences) == [sequences[at] for at in (2, 1, 3, 0)]


@pytest.mark.parametrize(("is_strict", "place"), [(False, MAX_PASSES), (True, 20)])
def test_only_strict_priority_passes_a_request_without_limit(is_strict, place):
    engine, _ = fake_engine(max_num_seqs=1, is_priority_strict=is_strict)
    plain, urgent = make_sequence([1]), [make_sequence([2], priority=-1) for _ in range(20)]
    assert finishing_order(engine, plain, *urgent).index(plain) == place


@pytest.mark.parametrize("is_strict", [False, True])
def test_only_strict_priority_preempts(is_strict):
    engine, _ = fake_engine(max_num_seqs=1, is_priority_strict=is_strict)
    plain, urgent = make_sequence([1]), make_sequence([2], priority=-1)
    start(engine, [plain])
    assert start(engine, [urgent]) == [urgent if is_strict else plain]


@pytest.mark.parametrize("order", [1, -1])
def test_strict_priority_is_not_paced_for_a_worse_one(order):
    engine, _ = fake_engine(is_priority_strict=True)
    for sequences in [[make_sequence([1])], make_choices([2], 4, priority=-1)][::order]:
        start(engine, sequences)
    assert [group.is_short for group in engine.scheduler.groups] == [False, False]


def test_a_paced_step_holds_all_short_requests_and_the_others_in_rotation():
    engine, _ = fake_engine(256)
    choices, short = make_choices([1], 6, max_tokens=50), make_sequence([2, 3], max_tokens=50)
    start(engine, choices)
    engine.pacer = Pacer()
    engine.pacer.pace = lambda _: Pace(2, math.inf)
    assert start(engine, [short]) == [short]
    steps = [start(engine, []) for _ in range(3)]
    assert all(len(served) == 3 for served in steps)
    assert Counter(each for served in steps for each in served) == {short: 3} | dict.fromkeys(
        choices, 1
    )


def test_steps_are_paced_only_while_both_kinds_of_request_are_about():
    now, short, large = 0, SequenceGroup(is_short=True), SequenceGroup(64)
    pacer = Pacer(lambda: now)
    pacer.record(0.008, np.arange(1))
    pacer.record(0.256, np.arange(256))
    assert pacer.pace([large]) == pacer.pace([short]) == FULL_STEPS
    assert pacer.pace([large]).allowance == pytest.approx(20)
    now = 2
    assert pacer.pace([large]) == FULL_STEPS
    assert pacer.pace([large, short]) != FULL_STEPS
    now = 20
    assert pacer.pace([large]) != FULL_STEPS
    now = 40
    assert pacer.pace([large]) == FULL_STEPS


def test_a_device_on_which_full_steps_are_quick_keeps_them():
    pacer = Pacer()
    pacer.record(0.005, np.arange(1))
    pacer.record(0.008, np.arange(256))
    assert pacer.pace([SequenceGroup(is_short=True), SequenceGroup(64)]).allowance > 256
