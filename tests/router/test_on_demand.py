"""A router and a gateway in front of two workers that load models on demand."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gateway import Exchange, PickingRouter, endpoint_of
from support.on_demand import OnDemandServer, cache_model
from support.routing import CHAT, COMPLETIONS, fresh_tokens
from support.server import wait_until

A, B, C, BROKEN = (f"acme/{name}" for name in ("a", "b", "c", "broken"))
WORKER = "x-stoker-worker"
USER = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def cache(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("hub")
    for name in (A, B, C):
        cache_model(folder, name, tiny_llama)
    (cache_model(folder, BROKEN, tiny_llama) / "tokenizer.json").write_text("{")
    (folder / "config.yaml").write_text(f"models: {{vectors: {{model: {A}, runner: pooling}}}}")
    return folder


@pytest.fixture(scope="module")
def fleet(cache):
    flags = "--max-loaded-models", 2, "--config", cache / "config.yaml"
    with (
        OnDemandServer(cache, *flags, wait=False) as first,
        OnDemandServer(cache, *flags) as second,
    ):
        first.wait_for_log("Serving ")
        with PickingRouter([first, second]) as router:
            yield router, {first.url: first, second.url: second}


@pytest.fixture
def router(fleet):
    router, workers = fleet
    for worker in workers.values():
        worker.unload_all()
    assert not any(card["loaded"] for card in router.get("/v1/models").json["data"])
    yield router
    assert "is out" not in router.log and "Traceback" not in router.log


@pytest.fixture
def workers(fleet):
    return fleet[1]


def ask(router, model, prompt="a", **fields):
    reply = router.post(COMPLETIONS, model=model, prompt=prompt, max_tokens=2, **fields)
    assert reply.status == 200, reply.text
    return reply


def preload(router, worker, model):
    assert worker.post("/stoker/v1/load", model=model).status == 200
    wait_until(lambda: model not in router.workers()[worker.url]["unloaded_models"])


def test_a_crowd_of_first_requests_loads_a_model_on_one_worker(router, workers):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: ask(router, A, fresh_tokens(n)), range(1, 17)))
    (url,) = {reply.headers[WORKER] for reply in replies}
    assert any(float(reply.headers.get("x-stoker-load-seconds", 0)) for reply in replies)
    assert [each.url for each in workers.values() if each.loaded()] == [url]
    assert ask(router, B).headers[WORKER] != url  # which has more room


def test_the_worker_that_has_it_loaded_is_preferred(router, workers):
    for worker, model in zip(workers.values(), (B, C), strict=True):
        preload(router, worker, model)
        assert {ask(router, f"{model}:latest").headers[WORKER] for _ in "abc"} == {worker.url}
        with Exchange(router) as exchange:
            picked = exchange.request(COMPLETIONS, {"model": model, "prompt": "a"})
            assert picked.endpoints[0] == endpoint_of(worker)


def test_the_gateway_sends_first_requests_to_one_worker(router):
    for path, body in (
        (CHAT, {"model": C, "messages": USER}),
        ("/v1/embeddings", {"model": "vectors", "input": "a"}),
    ):
        with Exchange(router) as first, Exchange(router) as second:
            assert first.request(path, body).endpoints[0] == second.request(path, body).endpoints[0]


def test_a_model_that_comes_and_goes_leaves_the_others_index_alone(router, workers):
    worker, prompt = next(iter(workers.values())), fresh_tokens(65)
    preload(router, worker, A)
    ask(router, A, prompt)
    router.wait_for(worker, indexed_blocks=2, kv_events="exact")
    preload(router, worker, B)
    ask(router, B, fresh_tokens(97))
    router.wait_for(worker, indexed_blocks=5)
    ask(router, B, keep_alive=0)
    router.wait_for(worker, indexed_blocks=2)
    assert ask(router, A, prompt).headers["x-stoker-matched-tokens"] == "64"
    assert router.log.count(" is in: ") == 2


def test_every_api_loads_a_model(router, workers):
    for path, body in {
        CHAT: {"messages": USER, "max_tokens": 1},
        "/v1/messages": {"messages": USER, "max_tokens": 1},
        "/v1/responses": {"input": "a", "max_output_tokens": 16},
        "/v1/embeddings": {"input": "a", "model": "vectors"},
    }.items():
        reply = router.request("POST", path, {"model": A} | body)
        assert reply.status == 200 and "x-stoker-load-seconds" in reply.headers, reply.text
        workers[reply.headers[WORKER]].unload_all()
    reply = router.post("/v1/embeddings", model="vectors", input="a", keep_alive="10ms")
    wait_until(lambda: not workers[reply.headers[WORKER]].loaded())


def test_the_router_tokenises_without_loading(router, workers, cache, tiny_llama):
    cache_model(cache, "acme/new", tiny_llama)
    assert "acme/new" in [card["id"] for card in router.get("/v1/models").json["data"]]
    tokens = router.post("/tokenize", model="acme/new", messages=USER).json["tokens"]
    assert not any(worker.loaded() for worker in workers.values())
    worker = next(iter(workers.values()))
    assert worker.post("/tokenize", model="acme/new", messages=USER).json["tokens"] == tokens


def test_a_model_that_does_not_load_gives_its_cause(router, workers):
    for server in (router, *workers.values()):
        for path in (COMPLETIONS, "/tokenize"):
            reply = server.post(path, model=BROKEN, prompt="a")
            assert (reply.status, reply.error["code"]) == (500, "model_load_failed")
            assert "is not a valid tokenizer" in reply.error["message"]
        assert server.get("/health").status == 200
