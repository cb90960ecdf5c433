from stoker.engine.speculation.ngram import MAX_DRAFT, Lookup, StepCosts


def test_a_draft_is_what_followed_the_latest_match():
    text = [1, 2, 8, 8, 1, 2, 3, 4, 5, 9, 1, 2]
    assert Lookup().draft(text, min_chance=0)[:4] == [3, 4, 5, 9]
    assert Lookup().draft([1, 2, 3, 4], min_chance=0) == []


def test_a_long_match_wins_over_a_later_short_one():
    text = [1, 2, 3, 4, 5, 6, 0, 4, 5, 7, 1, 2, 3, 4, 5]
    assert Lookup().draft(text, min_chance=0)[0] == 6


def test_a_match_must_start_on_a_token():
    # The bytes of 1, 2 appear inside those of 256, 512, 0.
    assert Lookup().draft([256, 512, 0, 9, 1, 2], min_chance=0) == []


def test_drafts_grow_while_they_are_right_then_stop_and_come_back():
    lookup, passage = Lookup(), list(range(100, 300))
    text = passage + passage[:5]
    first = len(lookup.draft(text, 0.2))
    for token in passage[5:40]:
        text.append(token)
        draft = lookup.draft(text, 0.2)
    assert 0 < first < len(draft) == MAX_DRAFT

    for surprise in range(1_000, 1_030):
        text += [surprise, *passage[:5]]
        draft = lookup.draft(text, 0.2)
    assert draft == []

    text += passage[50:55]
    for token in passage[55:70]:
        text.append(token)
        draft = lookup.draft(text, 0.2)
    assert draft[:2] == passage[70:72]


def test_no_draft_pays_once_the_batch_is_compute_bound():
    memory_bound, compute_bound = StepCosts(), StepCosts()
    for costs in (memory_bound, compute_bound):
        costs.record(0.256, num_computed=256, num_generated=None)
    memory_bound.record(0.015, num_computed=1, num_generated=1)
    compute_bound.record(0.070, num_computed=64, num_generated=64)
    assert memory_bound.min_chance(1) < 0.1
    assert compute_bound.min_chance(64) > 1
