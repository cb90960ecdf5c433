"""How an encoder's inputs, which cannot be cut into chunks, share its steps."""

from hypothesis import given
from hypothesis import strategies as st

from stoker.backends.base import PerGroup
from stoker.engine.limits import SchedulerLimits
from stoker.engine.scheduler import Scheduler
from stoker.engine.sequence import PoolingState, Sequence, SequenceGroup
from stoker.engine.tokens import SharedPrompt

LIMITS = SchedulerLimits(
    128, PerGroup(64), 64, 64, enable_prefix_caching=False, enable_chunked_prefill=False
)


def scheduler_with(*requests):
    scheduler, added = Scheduler(LIMITS), []
    for lengths in requests:
        group = SequenceGroup(len(lengths))
        added.append([])
        for length in sorted(lengths, reverse=True):
            sequence = Sequence(SharedPrompt([0] * length), group=group)
            sequence.pooling = PoolingState(range(length))
            scheduler.add(sequence)
            added[-1].append(sequence)
    return scheduler, added


def step(scheduler):
    scheduled = scheduler.schedule()
    for sequence, num_tokens in scheduled:
        assert num_tokens == sequence.num_prompt_tokens
        scheduler.advance(sequence, num_tokens)
        scheduler.remove(sequence)
    return [sequence for sequence, _ in scheduled]


@given(st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=12), max_size=5))
def test_every_sequence_runs_once_within_the_budget(requests):
    scheduler, added = scheduler_with(*requests)
    taken = []
    while scheduler.waiting:
        taken += (sequences := step(scheduler))
        longest = max(each.num_prompt_tokens for each in sequences)
        assert len(sequences) == 1 or len(sequences) * longest <= 64
    assert len(taken) == len(set(taken))
    assert set(taken) == {sequence for request in added for sequence in request}


def test_like_lengths_meet_across_requests():
    scheduler, _ = scheduler_with([30, 4], [5, 29])
    assert [each.num_prompt_tokens for each in step(scheduler)] == [30, 29]


def test_a_query_does_not_wait_for_an_upload():
    scheduler, (_, (query,)) = scheduler_with([32] * 100, [3])
    assert query in step(scheduler) + step(scheduler)


def test_two_uploads_take_turns():
    scheduler, (first, second) = scheduler_with([32] * 100, [8] * 100)
    taken = {sequence for _ in range(4) for sequence in step(scheduler)}
    assert (len(taken.intersection(first)), len(taken.intersection(second))) == (4, 16)
