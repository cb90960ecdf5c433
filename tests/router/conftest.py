import pytest
from support.routing import Router, Worker


@pytest.fixture(scope="session")
def workers(tiny_llama):
    """Two, under the names "tiny" and "alias"."""
    flags = "--served-model-name", "alias"
    with Worker(tiny_llama, *flags, wait=False) as first, Worker(tiny_llama, *flags) as second:
        first.wait_for_log("Serving ")
        yield first, second


@pytest.fixture(scope="session")
def block_size(workers):
    return workers[0].get("/stoker/v1/status").json["block_size"]


@pytest.fixture(scope="session")
def shared_router(workers):
    with Router(workers) as running:
        yield running


@pytest.fixture
def router(shared_router, workers):
    """With both workers in and at rest. Its load counts must be back at zero after the test."""
    for worker in workers:
        shared_router.wait_for(worker, healthy=True, kv_events="exact", other_sequences=0)
    yield shared_router
    shared_router.wait_until_idle()
    assert "Traceback" not in shared_router.log


@pytest.fixture
def new_router(workers):
    """For a test of the policy's choice, which also depends on all that was routed before."""
    with Router(workers) as running:
        for worker in workers:
            running.wait_for(worker, kv_events="exact", other_sequences=0)
        yield running
        running.wait_until_idle()
