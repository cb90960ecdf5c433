from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_backend import make_sequence

from stoker.backends.logits import HostLogits, LogitsProcessors, LogprobsQuery
from stoker.engine.logits_processors import logits_processors
from stoker.engine.sampler import sampling_seed


def edited(generated=(), draft=(), **params):
    """Each row of logits, after a prompt of the tokens 0 and 1."""
    sequence = make_sequence([0, 1], **params)
    sequence.token_ids += generated
    logits = np.tile(np.float32([2, -2, 1, 1]), (1 + len(draft), 1))
    edits = (logits_processors(sequence, row, list(draft[:row])) for row in range(len(logits)))
    HostLogits(logits).sample([], list(filter(None, edits)))
    return logits.tolist()


def test_repetition_penalty_covers_the_prompt_once_per_token():
    assert edited([2, 2], repetition_penalty=2) == [[1, -4, 0.5, 1]]


def test_a_window_limits_every_penalty_to_the_last_tokens():
    rows = edited([2], [3], repetition_penalty=2, repeat_last_n=2)
    assert rows == [[2, -4, 0.5, 1], [2, -2, 0.5, 0.5]]
    assert edited([2, 2, 3], frequency_penalty=0.5, repeat_last_n=2) == [[2, -2, 0.5, 0.5]]
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    assert edited([2, 2], [3], **penalties, repeat_last_n=9) == edited([2, 2], [3], **penalties)


def test_frequency_and_presence_penalties_cover_only_the_output():
    assert edited([2, 2, 3], frequency_penalty=0.5, presence_penalty=0.25) == [[2, -2, -0.25, 0.25]]


def test_logit_bias():
    assert edited(logit_bias={1: 5, 3: -100}) == [[2, 3, 1, -99]]


def test_drafted_tokens_count_toward_penalties_and_min_tokens():
    rows = edited(draft=[2, 2], frequency_penalty=1, min_tokens=2, stop_token_ids=[3])
    assert rows == [[2, -2, 1, -np.inf], [2, -2, 0, -np.inf], [2, -2, -1, 1]]


def test_drafted_tokens_can_begin_a_bad_word():
    sequence = make_sequence([1])
    sequence.bad_words = ([2, 3], [1, 4])
    assert logits_processors(sequence, 0, []) is None
    tokens, amounts = logits_processors(sequence, 1, [2]).bias
    assert (list(tokens), list(amounts)) == ([3], [-np.inf])


def test_choices_of_a_seeded_request_get_their_own_noise():
    assert sampling_seed(7, 0) == sampling_seed(7, 0)
    assert (
        len({sampling_seed(7, 0), sampling_seed(7, 1), sampling_seed(8, 0), sampling_seed(-7, 0)})
        == 4
    )
    assert sampling_seed(None, 0) != sampling_seed(None, 0)


def test_a_score_ignores_edits():
    logits = HostLogits(np.log(np.float32([[1, 4, 3, 2]])))
    logits.sample([], [LogitsProcessors(0, allowed=np.int32([0b0101]))])
    assert np.isfinite(logits.to_array()).tolist() == [[True, False, True, False]]
    (result,) = logits.logprobs([LogprobsQuery(0, token_id=3, num_top=2)])
    assert (result.rank, result.logprob) == (3, pytest.approx(np.log(0.2)))
    assert dict(result.top) == pytest.approx({1: np.log(0.4), 2: np.log(0.3)})


token_lists = st.lists(st.integers(0, 7), max_size=4)


@given(token_lists, st.lists(st.tuples(token_lists, token_lists), max_size=6))
def test_penalties_that_are_kept_up_to_date_equal_those_counted_anew(prompt, rounds):
    sequence = make_sequence([0, *prompt], repetition_penalty=2, frequency_penalty=1)
    for generated, drafted in rounds:
        sequence.token_ids += generated
        edit = logits_processors(sequence, 0, drafted)
        assert sorted(edit.repetition[0]) == sorted({*sequence.token_ids, *drafted})
        tokens, amounts = edit.penalty or ((), np.empty(0))
        assert dict(zip(tokens, -amounts, strict=True)) == Counter(
            sequence.token_ids.output + drafted
        )
