from support.fake_backend import fake_engine, make_sequence, run_to_end

from stoker.engine.engine import Engine
from stoker.engine.speculation.ngram import NgramMatcher
from stoker.engine.speculation.proposer import StepCosts

MAX_DRAFT = 12
ANY, LIKELY = [0] * MAX_DRAFT, [0.2] * MAX_DRAFT


def test_a_draft_is_what_followed_the_latest_match():
    text = [1, 2, 8, 8, 1, 2, 3, 4, 5, 9, 1, 2]
    assert NgramMatcher().draft(text, ANY)[:4] == [3, 4, 5, 9]
    assert NgramMatcher().draft([1, 2, 3, 4], ANY) == []


def test_a_long_match_wins_over_a_later_short_one():
    text = [1, 2, 3, 4, 5, 6, 0, 4, 5, 7, 1, 2, 3, 4, 5]
    assert NgramMatcher().draft(text, ANY)[0] == 6


def test_a_match_must_start_on_a_token():
    # The bytes of 1, 2 appear inside those of 256, 512, 0.
    assert NgramMatcher().draft([256, 512, 0, 9, 1, 2], ANY) == []


def test_drafts_grow_while_they_are_right_then_stop_and_come_back():
    matcher, passage = NgramMatcher(), list(range(100, 300))
    text = passage + passage[:5]
    first = len(matcher.draft(text, LIKELY))
    for token in passage[5:40]:
        text.append(token)
        draft = matcher.draft(text, LIKELY)
    assert 0 < first < len(draft) == MAX_DRAFT

    for surprise in range(1_000, 1_030):
        text += [surprise, *passage[:5]]
        draft = matcher.draft(text, LIKELY)
    assert draft == []

    text += passage[50:55]
    for token in passage[55:70]:
        text.append(token)
        draft = matcher.draft(text, LIKELY)
    assert draft[:2] == passage[70:72]


def test_no_draft_pays_once_the_batch_is_compute_bound():
    memory_bound, compute_bound = StepCosts(), StepCosts()
    for costs in (memory_bound, compute_bound):
        costs.record(0.256, num_computed=256, num_generated=None)
    memory_bound.record(0.015, num_computed=1, num_generated=1)
    compute_bound.record(0.070, num_computed=64, num_generated=64)
    assert memory_bound.min_chance(1) < 0.1
    assert compute_bound.min_chance(64) > 1


def test_the_rows_that_hide_behind_the_weights_are_cheaper():
    costs = StepCosts()
    costs.record(2.56, num_computed=256, num_generated=None)
    costs.record(0.052, num_computed=1, num_generated=1)
    chances = costs.for_drafts(1, 5).min_chances
    assert chances[0] == chances[2] < chances[3] / 4
    assert costs.for_drafts(4, 5).min_chances[0] == chances[3]


def test_another_proposer_saves_steps_and_is_told_when_a_sequence_ends(monkeypatch):
    monkeypatch.setattr(StepCosts, "min_chance", lambda *_: 0)
    plain, backend = fake_engine()
    run_to_end(plain, expected := make_sequence([1, 2], 13))
    observed, released = [], []

    class Oracle:
        release = released.append

        def observe(self, computed):
            observed.extend((each.position, len(each.rows)) for each in computed)

        def propose(self, sequences, costs):
            return [expected.token_ids[len(each.token_ids) :][:3] for each in sequences]

    engine = Engine(backend, plain.limits, Oracle())
    outputs = run_to_end(engine, sequence := make_sequence([1, 2], 13))
    assert [len(output.token_ids) for output in outputs] == [1, 4, 4, 4]
    assert [*sequence.token_ids] == [*expected.token_ids]
    assert engine.scheduler.counters.accepted_tokens == 9
    assert observed == [(0, 2), (2, 4), (6, 4), (10, 4)]
    assert released == [sequence]
