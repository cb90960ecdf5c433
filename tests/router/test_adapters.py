"""Adapters on workers, loaded and unloaded while they serve, and behind a router."""

import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from support.adapters import save_adapter
from support.routing import CHAT, COMPLETIONS, Router, Stream, Worker, answer_of, fresh_tokens, warm
from support.server import wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
BODY = {"prompt": "Once", "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
BODY |= {"return_token_ids": True}


@pytest.fixture(scope="module")
def fleet(tiny_llama, tmp_path_factory):
    """Both workers have the adapter "shared", each from a folder of its own."""
    root = tmp_path_factory.mktemp("adapters")
    flags = "--allow-runtime-lora-updating", "--max-cpu-loras", 3, "--no-speculation"
    with ExitStack() as stack:
        modules = (f"--lora-modules=shared={save_adapter(root / name)}" for name in "ab")
        workers = [stack.enter_context(Worker(tiny_llama, *flags, x, wait=False)) for x in modules]
        for worker in workers:
            worker.wait_for_log("Serving ")
        router = stack.enter_context(Router(workers))
        old, new = (str(save_adapter(root / str(seed), seed)) for seed in (1, 2))
        yield SimpleNamespace(workers=workers, router=router, old=old, new=new)
        assert not any("Traceback" in server.log for server in (router, *workers))


def load(worker, name, path, **more):
    reply = worker.post(LOAD, lora_name=name, lora_path=path, **more)
    assert (reply.status, reply.text) == (
        200,
        f"Success: LoRA adapter '{name}' added successfully.",
    )


@contextmanager
def loaded(fleet, worker, name, path):
    """From when the router knows of it, until it knows that it is gone."""
    load(worker, name, path)
    wait_until(lambda: name in fleet.router.workers()[worker.url]["models"])
    yield
    worker.post(UNLOAD, lora_name=name)
    wait_until(lambda: name not in fleet.router.workers()[worker.url]["models"])


def test_every_protocol_picks_an_adapter_by_model(fleet):
    messages = [{"role": "user", "content": "Hi"}]
    settings = {"temperature": 0, "max_tokens": 6}

    def texts(server, model):
        chat = server.post(CHAT, model=model, messages=messages, **settings).json
        claude = server.post("/v1/messages", model=model, messages=messages, **settings).json
        response = server.post(
            "/v1/responses", model=model, input="Hi", temperature=0, max_output_tokens=6
        ).json
        plain = server.post(
            "/completion", model=model, prompt="Hi", temperature=0, n_predict=6
        ).json
        assert {each["model"] for each in (chat, claude, response, plain)} == {model}
        return [
            chat["choices"][0]["message"]["content"],
            claude["content"][0]["text"],
            response["output"][0]["content"][0]["text"],
            plain["content"],
        ]

    adapted, base = (texts(fleet.workers[0], name) for name in ("shared", "tiny"))
    assert all(one != other for one, other in zip(adapted, base, strict=True))
    assert texts(fleet.router, "shared") == adapted
    for server in (fleet.router, fleet.workers[0]):
        cards = server.get("/v1/models").json["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [
            ("tiny", None),
            ("shared", "tiny"),
        ]
        assert answer_of(server, BODY) == answer_of(server, BODY | {"model": "tiny"})


def test_bad_loads_and_unloads_change_nothing(fleet, tmp_path):
    worker = fleet.workers[0]
    before = answer_of(worker, BODY | {"model": "shared"})
    good = {"lora_name": "x", "lora_path": fleet.old}
    inplace = {"lora_name": "shared", "load_inplace": True}
    for path, body, status, words in [
        (LOAD, good | {"lora_name": "tiny", "load_inplace": True}, 400, "the name of a model"),
        (LOAD, good | {"lora_name": "shared"}, 400, "load_inplace"),
        (LOAD, good | {"lora_name": "a\nb"}, 400, "printable"),
        (LOAD, {"lora_name": "x"}, 400, "lora_path"),
        (LOAD, inplace | {"lora_path": str(tmp_path)}, 400, "no adapter_config.json"),
        (LOAD, inplace | {"lora_path": str(save_adapter(tmp_path / "a", rank=17))}, 400, "is 16"),
        (UNLOAD, {"lora_name": "x"}, 404, "does not exist"),
        (UNLOAD, {"lora_name": "tiny"}, 400, "no adapter that can be unloaded"),
    ]:
        reply = worker.post(path, **body)
        assert reply.status == status and words in reply.error["message"], reply.text
    with loaded(fleet, worker, "y", fleet.old), loaded(fleet, worker, "z", fleet.old):
        assert "limit of 3 adapters" in worker.post(LOAD, **good).error["message"]
        load(worker, "z", fleet.new, load_inplace=True, is_3d_lora_weight=False)
    assert answer_of(worker, BODY | {"model": "shared"}) == before
    reply = fleet.router.post(LOAD, **good)
    assert reply.status == 501 and "each worker" in reply.error["message"]


def test_a_running_request_keeps_its_adapter_and_shows_in_the_metric(fleet):
    worker, body = fleet.workers[0], BODY | {"model": "x"}

    def in_use():
        (sample,) = (each for each in worker.samples() if each.name == "vllm:lora_requests_info")
        assert (sample.labels["max_lora"], sample.value) == (
            "4",
            pytest.approx(time.time(), abs=60),
        )
        return sample.labels["running_lora_adapters"], sample.labels["waiting_lora_adapters"]

    with loaded(fleet, worker, "x", fleet.old):
        expected = answer_of(worker, body)
        with worker.switched("slow"):
            stream = Stream(worker, body)
            stream.read(until=lambda: stream.chunks)
            with worker.switched("hold"):
                load(worker, "x", fleet.new, load_inplace=True)
                later = Stream(worker, body)
                assert worker.post(UNLOAD, lora_name="x", lora_int_id=1).status == 200
                assert worker.post(COMPLETIONS, **body).status == 404
                assert in_use() == ("x", "x")
        assert stream.read().answer == expected != later.read().answer
        assert later.error is None
    assert in_use() == ("", "")
    assert fleet.router.post(COMPLETIONS, **body).status == 404


def test_the_router_scores_and_places_by_an_adapters_weights(fleet):
    router, (first, second), prompt = fleet.router, fleet.workers, fresh_tokens(100)

    def scores(model):
        return router.post("/score_completions", model=model, prompt=prompt).json

    with router.at_rest(fleet.workers), loaded(fleet, second, "x", fleet.old):
        assert {router.place(model="x", prompt="a")[0] for _ in "abc"} == {second.url}
        with loaded(fleet, first, "x", fleet.old):
            warm(first, router, prompt, model="x")
            warm(second, router, prompt)
            assert [scores(name) for name in ("x", "tiny", "shared")] == [
                {first.url: 3},
                {second.url: 3},
                {},
            ]
            assert router.place(model="x", prompt=prompt) == (first.url, 96, 96)
            load(first, "x", fleet.new, load_inplace=True)
            wait_until(lambda: scores("x") == {})
            assert router.place(model="x", prompt=prompt)[1:] == (0, 0)
            router.wait_for_log("'x' with different weights")


def test_a_worker_continues_only_what_its_own_adapter_began(fleet):
    request = {"prompts": [{"type": "text", "text": "a"}], "params": {"max_tokens": 2}}
    for digest in ({}, {"adapter_digest": "0"}):  # release 0.1's routers send none
        progress = {"0": {"token_ids": [5]} | digest}
        reply = fleet.workers[0].post(
            "/stoker/v1/generate", **request, model="shared", progress=progress
        )
        assert reply.status == 503 and "LoRA adapter" in reply.error["message"]


def test_a_stream_fails_over_only_to_the_same_adapter(fleet):
    """It kills a worker, so it comes last."""
    router, (victim, survivor) = fleet.router, fleet.workers
    expected = answer_of(survivor, BODY | {"model": "shared"})
    with loaded(fleet, survivor, "x", fleet.new), victim.switched("stall"):
        load(victim, "x", fleet.old)
        wait_until(lambda: "x" in router.workers()[victim.url]["models"])
        with survivor.switched("unwell"):
            router.wait_for(survivor, healthy=False)
            same, other = (
                Stream(router, BODY | {"model": name, "cache_salt": "stall-3"})
                for name in ("shared", "x")
            )
            same.read(until=lambda: len(same.chunks) == 3)
            other.read(until=lambda: len(other.chunks) == 3)
        router.wait_for(survivor, healthy=True)
        victim.process.kill()
        assert same.read().answer == expected
        assert "no other can continue" in other.read(until=lambda: other.error).error["message"]
        assert len(other.answer["choices"][0]["token_ids"]) == 3
        other.close()
