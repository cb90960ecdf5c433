"""How requests share a model, and how models share the cores."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.runtime import device_lock as turns
from stoker.runtime.pooling.backlog import Backlog, Job
from stoker.runtime.pooling.inputs import Input


def backlog_of(*requests):
    backlog = Backlog()
    jobs = [Job([Input(np.zeros(n), np.zeros(n)) for n in lengths]) for lengths in requests]
    for job in jobs:
        backlog.add(job)
    return backlog, jobs


@given(st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=12), max_size=5))
def test_every_sequence_runs_once_within_the_budget(requests):
    backlog, jobs = backlog_of(*requests)
    taken = []
    while backlog:
        taken += (items := backlog.take(64))
        longest = max(len(item.input.token_ids) for item in items)
        assert len(items) == 1 or len(items) * longest <= 64
    assert len(taken) == len(set(taken))
    assert set(taken) == {(job, at) for job in jobs for at in range(len(job.inputs))}


def test_like_lengths_meet_across_requests():
    backlog, _ = backlog_of([30, 4], [5, 29])
    assert [len(item.input.token_ids) for item in backlog.take(64)] == [30, 29]


def test_a_query_does_not_wait_for_an_upload_and_a_cancelled_one_is_dropped():
    backlog, (upload, query) = backlog_of([32] * 100, [3])
    assert query in [item.job for _ in range(2) for item in backlog.take(64)]
    upload.result.cancel()
    assert backlog.take(64) == []


def test_models_get_equal_time_whatever_their_steps_take(monkeypatch):
    clock, shared = [0], turns.Turns()
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    used = {1: 0, 20: 0}  # by the length of a step

    def work(length):
        while clock[0] < 2000:
            with shared.take(length):
                if len(shared._used) == 2:
                    clock[0] += length
                    used[length] += length
        shared.rest(length)

    threads = [threading.Thread(target=work, args=[length], daemon=True) for length in used]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert used[1] == pytest.approx(1000, abs=40)
    assert used[20] == pytest.approx(1000, abs=40)
