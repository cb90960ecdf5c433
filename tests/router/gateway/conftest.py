import pytest
from support.gateway import PickingRouter
from support.routing import Worker


@pytest.fixture(scope="package")
def workers(tiny_llama):
    with Worker(tiny_llama, wait=False) as first, Worker(tiny_llama) as second:
        first.wait_for_log("Serving ")
        yield first, second


@pytest.fixture(scope="package")
def shared_router(workers):
    with PickingRouter(workers, "--ext-proc-fallbacks", 2) as running:
        yield running


@pytest.fixture
def router(shared_router, workers):
    with shared_router.at_rest(workers):
        yield shared_router
