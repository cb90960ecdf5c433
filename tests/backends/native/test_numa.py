"""Threads and pages by NUMA node, on made-up nodes."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.steps import open_backend, run_together
from support.tiny import random_tokens

from stoker.backends.native import numa
from stoker.utils import host


def test_nodes_are_read_from_the_system_within_the_affinity(tmp_path, monkeypatch):
    for node, cpus in enumerate([(0, 1, 10), (2, 3), (4, 5), ()]):
        folder = tmp_path / f"sys/devices/system/node/node{node}"
        (folder / "cpumap").mkdir(parents=True)
        for cpu in cpus:
            (folder / f"cpu{cpu}").mkdir()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 3, 10})
    assert host.numa_nodes(tmp_path) == [[0, 1, 10], [3]]


@pytest.mark.parametrize(
    ("threads", "expected"), [(16, []), (24, [(0, 16), (16, 24)]), (18, [(0, 12), (12, 18)])]
)
def test_threads_that_outgrow_a_node_are_divided_by_size(monkeypatch, threads, expected):
    monkeypatch.setattr(host, "numa_nodes", lambda: [list(range(32)), list(range(32, 48))])
    monkeypatch.setattr(host, "usable_cores", lambda: 24)  # of two threads each
    divided = [(node.threads.start, node.threads.stop) for node in numa.divide_threads(threads)]
    assert divided == expected


@pytest.mark.skipif(host.usable_cores() < 2 or not host.numa_nodes(), reason="needs two CPUs")
def test_two_nodes_bind_their_threads_and_change_no_bit(tiny_llama, tmp_path, monkeypatch):
    def thread_ids():
        return {int(path.name) for path in Path("/proc/self/task").iterdir()}

    def logits(backend):
        return run_together(backend, [random_tokens(40)], [39, 1])[0]

    expected = logits(open_backend(tiny_llama, backend="native"))
    own = os.sched_getaffinity(0)
    first, second = sorted(own)[:2]
    monkeypatch.setattr(host, "numa_nodes", lambda: [[first], [second]])
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    backends = []
    for _ in ("packed", "from the weight cache"):
        before = thread_ids()
        backends.append(
            open_backend(tiny_llama, threads=4, backend="native", cache_dir=str(tmp_path))
        )
        assert np.array_equal(logits(backends[-1]), expected)
        bound = sorted(sorted(os.sched_getaffinity(each)) for each in thread_ids() - before)
        assert bound == [[first], [second], [second]]
    assert os.sched_getaffinity(0) == own
