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
    with shared_router.at_rest(workers):
        yield shared_router


@pytest.fixture
def new_router(workers):
    """For a test of the policy's choice, which also depends on all that was routed before."""
    with Router(workers) as running:
        for worker in workers:
            running.wait_for(worker, kv_events="exact", other_sequences=0)
        yield running
        running.wait_until_idle()
