"""Where a gateway is told to send requests, and what the router counts meanwhile."""

import json
from contextlib import ExitStack

import pytest
from support.gateway import DESTINATION, DUPLEX, Exchange, endpoint_of
from support.routing import BLOCK_SIZE, CHAT, COMPLETIONS, fresh_tokens, warm
from support.server import wait_until

from stoker.protocol.client_json import MAX_BODY_BYTES
from stoker.protocol.kv_transfer import HEIRS_HEADER, PLAN_HEADER

HELLO = {"prompt": "Hello", "max_tokens": 1}


def conversation(path, text):
    turns = [{"role": "user", "content": text}]
    return {
        COMPLETIONS: {"prompt": text, "max_tokens": 2},
        CHAT: {"messages": turns, "max_tokens": 2},
        "/v1/responses": {"input": turns, "max_output_tokens": 16},
        "/v1/messages": {"messages": turns, "max_tokens": 2},
    }[path] | {"model": "tiny"}


def warm_at(path, worker, router, body):
    """Returns the tokens that the worker could reuse, once the router has heard of them all."""
    usage = worker.post(path, **body).json["usage"]
    counts = "prompt_tokens", "input_tokens", "cache_read_input_tokens"
    held = (sum(usage.get(name, 0) for name in counts) - 1) // BLOCK_SIZE * BLOCK_SIZE

    def expected():
        with Exchange(router) as exchange:
            added = exchange.request(path, body, subset=[endpoint_of(worker)]).respond()
            exchange.finish()
        return int(added["x-stoker-matched-tokens"])

    wait_until(lambda: expected() == held)
    router.wait_for(worker, other_sequences=0)
    return held


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"])
def test_a_prompt_goes_to_its_holder(router, workers, path, mode):
    for index, worker in enumerate(workers):
        body = conversation(path, f"{index} {mode} {path} " + "the quick brown fox jumps. " * 6)
        held = warm_at(path, worker, router, body)
        body["stream"] = bool(index)
        cached = router.total("router_cached_tokens_total")
        with Exchange(router, mode) as exchange:
            exchange.request(f"{path}?beta=true", body, piece=7)
            assert exchange.endpoints == [endpoint_of(worker), endpoint_of(workers[1 - index])]
            assert json.loads(exchange.body) == body
            assert exchange.forward().status == 200
            assert router.in_flight() == [0, 0]
        matched = int(exchange.added["x-stoker-matched-tokens"])
        assert exchange.added["x-stoker-worker"] == worker.url and matched == held >= 64
        if not (body["stream"] and path in (COMPLETIONS, CHAT)):  # which have no usage
            assert router.total("router_cached_tokens_total") - cached == matched


def test_ollamas_chat_goes_to_its_holder_under_a_tagged_name(router, workers):
    body = conversation(CHAT, "Ollama " + "the quick brown fox jumps. " * 6)
    held = warm_at(CHAT, workers[1], router, body)
    body = {"model": "Tiny:latest", "messages": body["messages"], "options": {"num_predict": 2}}
    generated = router.total("router_generation_tokens_total")
    with Exchange(router) as exchange:
        assert exchange.request("/api/chat", body).endpoints[0] == endpoint_of(workers[1])
        assert exchange.forward().status == 200
    assert int(exchange.added["x-stoker-matched-tokens"]) == held
    wait_until(lambda: router.total("router_generation_tokens_total") == generated + 2)


def test_parameters_of_other_servers_do_not_hide_the_prompt(router, workers):
    prompt = fresh_tokens(200)
    warm(workers[1], router, prompt, cache_salt="s")
    body = {"prompt": prompt, "cache_salt": "s", "best_of": 3, "novel": 1, "logprobs": 10**6}
    with Exchange(router, mode=None) as exchange:
        assert exchange.request(COMPLETIONS, body).endpoints[0] == endpoint_of(workers[1])
        assert exchange.respond()["x-stoker-matched-tokens"] == "192"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 9999, {"prompt": 5}, {"n": 0}])
def test_the_worker_says_what_is_wrong_with_a_body(router, body):
    with Exchange(router) as exchange:
        assert exchange.request(COMPLETIONS, body).forward().status == 400
        assert exchange.added == {}


@pytest.mark.parametrize("trailers", [False, True])
@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED", "STREAMED"])
@pytest.mark.parametrize("path", [COMPLETIONS, "/other"])
def test_bodies_pass_unchanged(router, path, mode, trailers):
    data = json.dumps(HELLO | {"user": "é" * 50_000}).encode()
    with Exchange(router, mode, mode) as exchange:
        exchange.request(path, data, headers={DESTINATION: "127.0.0.1:1"}, trailers=trailers)
        assert exchange.body == data
        assert "127.0.0.1:1" not in exchange.headers[DESTINATION].split(",")
        exchange.respond()
        assert exchange.respond_with(data, piece=2**14, trailers=trailers) == data
        assert router.in_flight() == [0, 0]
        exchange.finish()


@pytest.mark.parametrize("shows_headers", [True, False])
def test_a_gateway_that_sends_no_bodies_holds_load_until_it_closes(router, shows_headers):
    accepted = router.total("router_requests_total")
    with Exchange(router, "NONE", "NONE") as exchange:
        exchange.request(COMPLETIONS, HELLO)
        if shows_headers:
            exchange.respond()
        assert sum(router.in_flight()) == 1
        exchange.finish()
        assert sum(router.in_flight()) == 0
    assert router.total("router_requests_total") == accepted + 1


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED", "NONE"])
def test_a_client_cannot_name_peers(router, mode):
    given = {PLAN_HEADER: "mine", HEIRS_HEADER: "mine", "x-other": "mine"}
    with Exchange(router, mode) as exchange:
        exchange.request(COMPLETIONS, HELLO, headers=given)
    assert given.keys() & exchange.headers.keys() == {"x-other"}


def test_requests_without_a_body_take_turns(router, workers):
    picked = set()
    for path in ("/v1/models", "/v1/models/tiny"):
        with Exchange(router) as exchange:
            assert "tiny" in exchange.request(path).forward().text
            picked.add(exchange.endpoints[0])
    assert picked == set(map(endpoint_of, workers))


def test_load_is_held_from_the_pick_and_seen_by_the_router(router, workers):
    with Exchange(router) as exchange:
        body = {"prompt": [fresh_tokens(400) for _ in range(40)], "stream": True}
        exchange.request(COMPLETIONS, body, subset=[endpoint_of(workers[0])])
        router.wait_for(workers[0], requests_in_flight=1, prefill_tokens=16000)
        assert {router.place(prompt=fresh_tokens(20))[0] for _ in range(3)} == {workers[1].url}
        exchange.respond(content_type="text/event-stream")
        exchange.respond_with(b'data: {"type":"message_start"}\n\n', is_last=False)
        assert router.workers()[workers[0].url]["prefill_tokens"] == 16000
        for part in (b'data: {"cho', b'ices":[]}\n\n'):
            assert exchange.respond_with(part, is_last=False).streamed_response.body == part
        assert router.workers()[workers[0].url]["prefill_tokens"] == 0
        assert router.in_flight() == [1, 0]
    wait_until(lambda: router.in_flight() == [0, 0])  # the stream has broken


def test_load_moves_to_the_endpoint_that_served(router, workers):
    by_endpoint = {endpoint_of(worker): worker for worker in workers}
    with Exchange(router) as exchange:
        exchange.request(COMPLETIONS, {"prompt": fresh_tokens(100)})
        picked, served = (by_endpoint[each] for each in exchange.endpoints)
        failures = router.total("router_failures_total", worker=picked.url)
        assert exchange.respond(served=endpoint_of(served))["x-stoker-worker"] == served.url
        state = router.workers()
        assert [state[each.url]["prefill_tokens"] for each in (picked, served)] == [0, 100]
        assert router.total("router_failures_total", worker=picked.url) == failures + 1
    with Exchange(router) as exchange:
        assert exchange.request(COMPLETIONS, HELLO).respond(served="127.0.0.1:1") == {}
        wait_until(lambda: router.in_flight() == [0, 0])


def test_the_subset_overrules_the_cache(router, workers):
    prompt, allowed = fresh_tokens(200), endpoint_of(workers[1])
    warm(workers[0], router, prompt)
    for subset in (["127.0.0.1:1", allowed], f"127.0.0.1:1, {allowed}"):
        for mode in (DUPLEX, "BUFFERED"):
            with Exchange(router, mode) as exchange:
                exchange.request(COMPLETIONS, {"prompt": prompt}, subset=subset)
                assert exchange.endpoints == [allowed]


def refusal(router, *arguments, **options):
    with Exchange(router) as exchange:
        return exchange.request(*arguments, **options).refusal


@pytest.mark.parametrize("subset", [[], ["127.0.0.1:1"]])
def test_no_eligible_endpoint_is_503(router, subset):
    status, headers, body = refusal(router, COMPLETIONS, HELLO, subset=subset)
    assert status == 503 and "retry-after" in headers and "subset" in body["error"]["message"]
    assert refusal(router, "/v1/models", subset=subset)[0] == 503


def test_an_unknown_model_is_404_in_the_shape_of_the_api(router):
    status, _, body = refusal(router, "/v1/messages", {"model": "absent"})
    assert (status, body["error"]["type"]) == (404, "not_found_error")
    assert "tiny" not in body["error"]["message"]
    status, _, body = refusal(router, "/v2/models/absent/infer", b"")
    assert (status, body) == (404, {"error": "the model 'absent' does not exist"})


def test_a_body_past_the_limit_is_413(router):
    declared = {"content-length": str(MAX_BODY_BYTES + 1)}
    assert refusal(router, COMPLETIONS, HELLO, headers=declared)[0] == 413
    assert refusal(router, COMPLETIONS, b" " * (MAX_BODY_BYTES + 1), piece=2**20)[0] == 413


def test_full_workers_are_spared_and_then_requests_are_shed(router):
    def is_shed():
        """A slow machine may outlast the second for which a worker counts as full."""
        with ExitStack() as stack:
            first, second, third = (stack.enter_context(Exchange(router)) for _ in range(3))
            if first.request(COMPLETIONS, HELLO).refusal:
                return False
            first.respond(429)
            if second.request(COMPLETIONS, HELLO).endpoints != first.endpoints[1:]:
                return False
            second.respond(429)
            return third.request(COMPLETIONS, HELLO).refusal

    status, headers, _ = wait_until(is_shed)
    assert (status, headers["retry-after"]) == (429, "1")

    def is_over():
        with Exchange(router) as exchange:
            return len(exchange.request(COMPLETIONS, HELLO).endpoints or ()) == 2

    wait_until(is_over)
