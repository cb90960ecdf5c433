"""Discovery through an etcd of three members that loses its leader."""

import signal
import time
from contextlib import ExitStack

import pytest
from support.control_plane import etcd_cluster
from support.registered import assert_served, tensor_worker, wait_for_workers
from support.routing import Router
from support.server import wait_until

FROZEN_SECONDS = 30  # longer than a lease and a router's patience with a lost entry together
FOUND_WITHIN_SECONDS = 16  # twice the 8 that docs/reference/discovery.md promises


@pytest.mark.parametrize(
    "blow",
    [
        pytest.param(signal.SIGKILL, marks=pytest.mark.outside, id="killed"),
        pytest.param(signal.SIGSTOP, marks=pytest.mark.chaos, id="frozen"),
    ],
)
def test_workers_stay_and_new_ones_are_found(tmp_path, blow):
    with ExitStack() as stack:
        leader, *others = stack.enter_context(etcd_cluster(tmp_path))

        def url(*members):
            return f"etcd://{','.join(each.address for each in members)}/fleet"

        # One worker talks to the leader, and one to a member that passes its renewals on.
        orders = (leader, *others), (*others, leader)
        workers = [stack.enter_context(tensor_worker(url(*each))) for each in orders]
        router = stack.enter_context(Router([], "--discover", url(leader, *others)))
        wait_for_workers(router, *workers)

        def serving(condition):
            def check():
                assert_served(router)
                assert all(router.workers()[each.url]["healthy"] for each in workers)
                return condition()

            wait_until(check)

        def add_worker():
            new = stack.enter_context(tensor_worker(url(leader, *others)))
            serving(lambda: router.workers().get(new.url, {}).get("healthy"))
            workers.append(new)

        assert leader.is_leader()
        leader.process.send_signal(blow)
        struck_at = time.monotonic()
        serving(lambda: any(each.is_leader() for each in others))
        add_worker()
        assert len(others[0].entries()) == len(workers)
        if blow == signal.SIGSTOP:
            assert time.monotonic() < struck_at + FOUND_WITHIN_SECONDS
            serving(lambda: time.monotonic() > struck_at + FROZEN_SECONDS)
            assert len(others[0].entries()) == len(workers)
            leader.process.send_signal(signal.SIGCONT)
            add_worker()
            serving(lambda: len(leader.entries()) == len(workers))
        assert router.log.count(" is in: ") == len(workers)
        assert "Traceback" not in router.log
