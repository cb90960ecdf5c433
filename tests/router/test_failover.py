"""Workers that die, freeze or drain in the middle of their answers."""

import signal
import time

import pytest
from support.routing import COMPLETIONS, Router, Stream, Worker, answer_of, joined
from support.server import PATIENCE, read_reply, wait_until

LENGTH = 12
SHARED = {"max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True, "seed": 5}


def requests_to_break(worker):
    plain = SHARED | {"prompt": "Once upon a time"}
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.3}
    few_tokens = {"logit_bias": dict.fromkeys(map(str, range(70, 76)), 20)}
    letters = plain | few_tokens
    stop = answer_of(worker, letters)["choices"][0]["text"][5:10]
    two_bytes = worker.post("/tokenize", prompt="é").json["tokens"]
    accents = plain | {"logit_bias": dict.fromkeys(map(str, two_bytes), 30), "temperature": 3}
    assert "é" in answer_of(worker, accents)["choices"][0]["text"]
    return [
        plain | {"logprobs": 2, "echo": True},
        letters | penalties,
        letters | {"stop": [stop]},
        accents,
        SHARED | {"prompt": ["One", "Two"], "n": 2},
        SHARED | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True},
    ]


def lengths(answer):
    return {index: len(choice["token_ids"]) for index, choice in answer["choices"].items()}


def read_until_stalled(stream, count, expected):
    wanted = {index: min(count + index, whole) for index, whole in lengths(expected).items()}
    stream.read(until=lambda: lengths(stream.answer) == wanted)


@pytest.mark.parametrize("blow", ["SIGKILL", "SIGSTOP", "SIGTERM"])
def test_answers_go_on_unchanged_from_any_token(tiny_llama, workers, blow):
    survivor = workers[0]
    cases = [(body, answer_of(survivor, body)) for body in requests_to_break(survivor)]
    timeout = 1.5 if blow == "SIGSTOP" else 60
    with (
        Worker(tiny_llama, "--no-speculation", "--shutdown-timeout", 1, wait=False) as victim,
        Router([victim, survivor], "--health-check-timeout", timeout) as router,
        victim.switched("stall"),
    ):
        with survivor.switched("unwell"):
            router.wait_for(survivor, healthy=False)
            router.wait_for(victim, healthy=True)
            streams = []
            for body, expected in cases:
                for count in range(1, LENGTH):
                    stream = Stream(router, body | {"cache_salt": f"stall-{count}"})
                    assert stream.worker == victim.url
                    read_until_stalled(stream, count, expected)
                    streams.append((stream, expected))
            num_accepted = router.total("router_requests_total")
            whole = router.send("POST", COMPLETIONS, cases[0][0] | {"cache_salt": "stall-3"})
            wait_until(lambda: router.total("router_requests_total") > num_accepted)
        router.wait_for(survivor, healthy=True)

        victim.process.send_signal(getattr(signal, blow))
        for stream, expected in streams:
            assert stream.read().error is None
            assert stream.answer == expected
        reply = read_reply(whole)
        assert reply.headers["x-stoker-worker"] == survivor.url
        assert joined([reply.json]) == cases[0][1]
        router.wait_for(victim, healthy=False, indexed_blocks=0)
        router.wait_until_idle()
        assert "Traceback" not in router.log


def test_with_no_worker_left_then_a_new_one_on_the_same_port(tiny_llama):
    body = SHARED | {"prompt": list(range(10, 110)), "cache_salt": "stall-2"}
    with Worker(tiny_llama) as victim, victim.switched("stall"), Router([victim]) as router:
        stream = Stream(router, body)
        stream.read(until=lambda: stream.chunks)
        victim.process.kill()
        assert "no other can continue" in stream.read().error["message"]
        assert victim.url in stream.error["message"]

        router.wait_for(victim, healthy=False)
        for reply in (router.post(COMPLETIONS, **body), router.get("/health")):
            assert reply.status == 503
            assert int(reply.headers["Retry-After"]) > 0
            assert victim.url in reply.error["message"]
        router.wait_until_idle()

        with Worker(tiny_llama, "--port", victim.port):
            router.wait_for(victim, healthy=True, kv_events="exact")
            assert router.place(**body) == (victim.url, 0, 0)


def test_a_draining_worker_keeps_its_requests_however_quiet(tiny_llama, workers):
    other, body = workers[0], SHARED | {"prompt": "Once upon a time"}
    with (
        Worker(tiny_llama, "--shutdown-timeout", PATIENCE, wait=False) as leaver,
        Router([leaver, other], "--health-check-timeout", 1.5) as router,
    ):
        with leaver.switched("hold"):
            stream = stream_on(leaver, other, router, body)
            leaver.process.terminate()
            router.wait_for(leaver, healthy=False)
            assert router.place(**body)[0] == other.url
            time.sleep(3.5)  # after twice the timeout, a silent request would have been moved
        assert stream.read().answer == answer_of(other, body)
        assert router.total("router_failures_total") == 0
        assert leaver.process.wait() == 0


def test_a_stuck_worker_loses_its_requests(tiny_llama, workers):
    other, body = workers[0], SHARED | {"prompt": "Once upon a time"}
    with (
        Worker(tiny_llama, "--stuck-timeout", 0.4, wait=False) as stuck,
        Router([stuck, other], "--health-check-timeout", PATIENCE) as router,
    ):
        with stuck.switched("stall"):
            stream = stream_on(stuck, other, router, body | {"cache_salt": "stall-2"})
            stream.read(until=lambda: lengths(stream.answer) == {0: 2})
        with stuck.switched("hold"):
            blocked = stuck.send("POST", COMPLETIONS, body)
            assert stream.read().answer == answer_of(other, body)
            router.wait_for(stuck, healthy=False)
            blocked.close()
        router.wait_for(stuck, healthy=True)


def stream_on(worker, other, router, body):
    with other.switched("unwell"):
        router.wait_for(other, healthy=False)
        router.wait_for(worker, healthy=True)
        stream = Stream(router, body)
    assert stream.worker == worker.url
    router.wait_for(other, healthy=True)
    return stream
