"""What becomes of the requests of a worker that fails its health check."""

import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
from support.mock_openai import MockOpenAI
from support.routing import COMPLETIONS, Router, Stream
from support.server import PATIENCE, read_reply, wait_until

TIMEOUT = 1  # seconds, of a check
LIVE, STATUS = "/v2/health/live", "/stoker/v1/status"
CARD = {"name": "embedder", "source": "x", "max_model_len": 8, "created": 0, "task": "embed"}
EMBED = {"model": "embedder", "input": "a"}
TEXT = {"model": "m", "prompt": "Hi", "max_tokens": 26}


class Patient(MockOpenAI):
    """`symptoms` maps paths to statuses. An embedding takes until `is_awake` is set."""

    def __init__(self, pages=None):
        super().__init__("m", pages={"/health": ""} | (pages or {}))
        self.symptoms, self.is_awake = {}, threading.Event()
        self.is_awake.set()
        usual = self._server.RequestHandlerClass

        class Handler(usual):
            def do_GET(handler):
                if status := self.symptoms.get(handler.path):
                    return handler.reply(status, "Not now")
                return usual.do_GET(handler)

            def do_POST(handler):
                if handler.path != "/v1/embeddings":
                    return usual.do_POST(handler)
                self.requests.append(handler.rfile.read(int(handler.headers["Content-Length"])))
                self.is_awake.wait(PATIENCE)
                return handler.reply(200, {"data": [{"index": 0, "embedding": [1.0]}]})

        self._server.RequestHandlerClass = Handler


@pytest.fixture(scope="module")
def fleet():
    pages = {STATUS: {"models": [], "pooling": [CARD]}, LIVE: ""}
    with ExitStack() as stack:
        mocks = [stack.enter_context(Patient(each)) for each in (pages, pages, None, None)]
        router = stack.enter_context(Router(mocks, "--health-check-timeout", TIMEOUT))
        yield router, {"stoker": mocks[:2], "foreign": mocks[2:]}


@contextmanager
def only(router, chosen, other):
    """Requests that are sent in the block go to `chosen`."""
    chosen.symptoms, other.symptoms = {}, {STATUS: 503} if LIVE in other.pages else {"/health": 503}
    router.wait_for(chosen, healthy=True)
    router.wait_for(other, healthy=False)
    chosen.requests.clear()
    yield
    other.symptoms = {}
    router.wait_for(other, healthy=True)


def test_liveness_tells_a_stuck_worker_from_one_that_drains(fleet):
    router, (sick, well) = fleet[0], fleet[1]["stoker"]
    sick.is_awake.clear()
    with only(router, sick, well):
        request = router.send("POST", "/v1/embeddings", EMBED)
        wait_until(lambda: sick.requests)
    sick.symptoms = {STATUS: 503}
    router.wait_for(sick, healthy=False)
    time.sleep(2.5 * TIMEOUT)
    assert router.workers()[sick.url]["requests_in_flight"] == 1

    sick.symptoms = {STATUS: 503, LIVE: 503}
    assert read_reply(request).headers["x-stoker-worker"] == well.url
    sick.is_awake.set()


def test_without_liveness_only_the_silent_requests_move(fleet):
    router, (sick, well) = fleet[0], fleet[1]["foreign"]
    has_moved = threading.Event()

    def trickles(handler, body):
        handler.stream([])
        while not has_moved.wait(0.05):
            if body["prompt"] == "Hi":
                handler.wfile.write(b": still here\n\n")
        handler.stream(handler.chunks(body))

    sick.misbehave = trickles
    with only(router, sick, well):
        flowing = Stream(router, TEXT)
        silent = router.send("POST", COMPLETIONS, TEXT | {"prompt": "Hush"})
        wait_until(lambda: len(sick.requests) == 2)
    sick.symptoms = {"/health": 503}
    assert read_reply(silent).headers["x-stoker-worker"] == well.url
    has_moved.set()
    assert flowing.read().error is None
    assert [body["prompt"] for _, _, body in well.requests] == ["Hush"]


def test_a_429_from_a_check_does_not_take_a_worker_out(fleet):
    router, (limited, other) = fleet[0], fleet[1]["foreign"]
    limited.misbehave = None
    with only(router, limited, other):
        limited.symptoms = {"/v1/models": 429}
        time.sleep(0.5)  # some checks
        assert router.place(**TEXT)[0] == limited.url
