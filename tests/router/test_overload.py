"""Workers that are full, a router that is, and clients that do not read."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from support.mock_openai import MockOpenAI
from support.routing import COMPLETIONS, Router, Stream, Worker, answer_of
from support.server import PATIENCE, read_reply, wait_until
from support.tensors import floats, infer, serving_functions

import stoker

TEXT = {"model": "vllm", "prompt": "Hi", "max_tokens": 5}
MAX_REQUESTS = 6
SGLANG_FULL = {"object": "error", "message": "The request queue is full.", "code": 503}


def is_full(handler, body):
    handler.reply(429, {"error": {"message": "too many"}})


WAYS_TO_BE_FULL = {
    "429": is_full,
    "503": lambda handler, body: handler.reply(503, SGLANG_FULL),
    "event": lambda handler, body: handler.stream([{"error": SGLANG_FULL}]),
}


@pytest.fixture(scope="module")
def fleet(tiny_llama):
    flags = f"--model=vllm={tiny_llama}", "--max-concurrent-requests", MAX_REQUESTS
    with (
        MockOpenAI("vllm", "vllm") as first,
        MockOpenAI("vllm", "vllm") as second,
        Router([first, second], *flags, "--admin-key", "k", "--health-check-timeout", 60) as router,
    ):
        yield router, (first, second)


@pytest.fixture
def mocks(fleet):
    yield fleet[1]
    for mock in fleet[1]:
        mock.misbehave = None
        mock.requests.clear()


@pytest.fixture
def router(fleet):
    router = fleet[0]
    yield router
    router.wait_until_idle()
    assert "Traceback" not in router.log
    assert not any(f"{mock.url} is out" in router.log for mock in fleet[1])


@pytest.mark.parametrize("way", WAYS_TO_BE_FULL)
def test_a_full_worker_is_passed_over_and_a_full_fleet_answers_429(router, mocks, way):
    num_failures = router.total("router_failures_total")
    for full, free in (mocks, mocks[::-1]):
        full.misbehave, free.misbehave = WAYS_TO_BE_FULL[way], None
        assert router.place(**TEXT)[0] == free.url

    for mock in mocks:
        mock.misbehave = WAYS_TO_BE_FULL[way]
        mock.requests.clear()
    reply = router.post(COMPLETIONS, **TEXT)
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    assert [len(mock.requests) for mock in mocks] == [1, 1]
    assert router.total("router_failures_total") == num_failures


def test_a_worker_with_too_short_a_context_does_not_stand_in_for_a_full_one(router, mocks):
    long, short = mocks
    (card,) = long.pages["/v1/models"]["data"]
    card["max_model_len"] = 4096
    try:
        wait_until(lambda: router.get("/v1/models/vllm").json["max_model_len"] == 4096)
        long.misbehave = is_full
        assert router.post(COMPLETIONS, **TEXT | {"max_tokens": 600}).status == 429
        assert not short.requests
    finally:
        card["max_model_len"] = 512
        wait_until(lambda: router.get("/v1/models/vllm").json["max_model_len"] == 512)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_has_lost_its_worker_waits_for_room(router, mocks, stream):
    def num_asked():
        return sum(len(mock.requests) for mock in mocks)

    def dies_and_is_then_full(handler, body):
        if num_asked() == 1:
            handler.stream([{"choices": [{"index": 0, "text": "X", "token_ids": [70]}]}])
        elif num_asked() < 8:
            is_full(handler, body)
        else:
            handler.stream(handler.chunks(body))

    for mock in mocks:
        mock.misbehave = dies_and_is_then_full
    assert answer_of(router, TEXT, stream)["choices"][0]["text"] == "Xabcd"
    assert num_asked() == 8


def test_the_routers_own_requests_are_bounded(router, mocks):
    release = threading.Event()

    def waits(handler, body):
        release.wait(PATIENCE)
        handler.stream(handler.chunks(body))

    for mock in mocks:
        mock.misbehave = waits
    held = [router.send("POST", COMPLETIONS, TEXT) for _ in range(MAX_REQUESTS)]
    wait_until(lambda: sum(len(mock.requests) for mock in mocks) == MAX_REQUESTS)
    reply = router.post(COMPLETIONS, **TEXT)
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    assert f"limit of {MAX_REQUESTS}" in reply.error["message"]

    held[0].close()  # a client that leaves makes room
    wait_until(lambda: sum(w["requests_in_flight"] for w in router.workers().values()) < len(held))
    held[0] = router.send("POST", COMPLETIONS, TEXT)
    release.set()
    assert {read_reply(each).status for each in held} == {200}


def test_a_client_that_does_not_read_stops_its_own_worker_and_no_one_else(router, mocks):
    chunk = {"choices": [{"index": 0, "text": "a" * 2**14}]}
    event, flood, sent = f"data: {json.dumps(chunk)}\n\n".encode(), 2**27, [0]

    def floods(handler, body):
        for mock in mocks:
            mock.misbehave = None
        handler.stream([])
        while sent[0] < flood:
            handler.wfile.write(event)
            sent[0] += len(event)

    def has_stopped():
        before = sent[0]
        time.sleep(0.3)
        return sent[0] == before > 0

    for mock in mocks:
        mock.misbehave = floods
    with closing(Stream(router, TEXT)) as stalled:
        wait_until(has_stopped)
        assert answer_of(router, TEXT, stream=True)["choices"][0]["text"] == "abcde"
        held = sent[0]
        assert held < flood / 2  # which leaves room for four of the kernel's buffers
        stalled.read(until=lambda: sent[0] > held)
        assert stalled.error is None


def test_a_full_embedder_is_passed_over(router, mocks):
    def embeds(handler, body):
        handler.reply(200, {"data": [{"index": 0, "embedding": [1.0]}]})

    def post(handler):
        body = handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.server.mock.misbehave(handler, body)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mocks[0]._server.RequestHandlerClass, "do_POST", post)
        for full, free in (mocks, mocks[::-1]):
            full.misbehave, free.misbehave = is_full, embeds
            reply = router.post("/v1/embeddings", model="vllm", input="a")
            assert (reply.status, reply.headers["x-stoker-worker"]) == (200, free.url)
        free.misbehave = is_full
        reply = router.post("/v1/embeddings", model="vllm", input="a")
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")


def test_full_tensor_workers(router):
    release, vector, x = threading.Event(), ("FP32", [-1]), {"x": floats(1)}
    num_started = threading.Semaphore(0)

    def waits(x):
        num_started.release()
        release.wait(PATIENCE)
        return x

    specs = {"inputs": {"x": vector}, "outputs": {"y": vector}}
    stoker.register_model("narrow", waits, **specs, max_queue_size=1)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(serving_functions("narrow", router=router.url, admin_key="k"))
            for _ in range(2)
        ]
        pool = stack.enter_context(ThreadPoolExecutor(5))
        stack.callback(release.set)
        calls = [pool.submit(infer, worker, "narrow", x) for worker in workers]
        assert all(num_started.acquire(timeout=PATIENCE) for _ in workers)
        # Each has room for one more, so of these three exactly one is refused.
        routed = [pool.submit(infer, router, "narrow", x) for _ in range(3)]
        last = wait_until(lambda: next((call for call in routed if call.done()), None))
        assert str(last.exception()).startswith("[429] no worker has room")
        assert all(router.workers()[worker.url]["healthy"] for worker in workers)
        release.set()
        assert [call.result()["y"] for call in calls + routed if call is not last] == [1] * 4


def test_a_stoker_worker_with_a_full_queue(tiny_llama):
    body = {"prompt": "Hi", "max_tokens": 2}
    with (
        Worker(tiny_llama, "--max-num-seqs", 1, "--max-queued-requests", 1, wait=False) as worker,
        Router([worker]) as router,
    ):
        router.wait_for(worker, healthy=True)
        with worker.switched("hold"):
            accepted = Stream(router, body)
            # Whether the first counts as running or as waiting, there is no room for two more.
            others = [router.send("POST", COMPLETIONS, body | {"stream": True}) for _ in range(2)]
            heads = [each.getresponse() for each in others]
            assert (429, "1") in [(head.status, head.headers["Retry-After"]) for head in heads]
        assert accepted.read().error is None
        for each in heads + others:
            each.close()
        assert router.total("router_failures_total") == 0
        assert " is out" not in router.log.partition(" is in")[2]
