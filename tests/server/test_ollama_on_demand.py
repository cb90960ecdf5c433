"""Ollama's API loads, unloads and pulls real models, at a worker and through a router."""

import json
import shutil
import time
from datetime import datetime

import pytest
from support.gguf_files import save_llama_gguf
from support.hub import MODEL, serve_hub
from support.ollama_store import write_manifest
from support.on_demand import OnDemandServer, cache_model
from support.routing import Router
from support.server import wait_until

A, B, BROKEN = "acme/a", "acme/b", "acme/broken"
USER = {"role": "user", "content": "a"}
SHORT = {"stream": False, "options": {"num_predict": 2}}
PENALTIES = {"presence_penalty": -2, "frequency_penalty": -2}
REQUESTS = {
    "chat": {"model": A, "messages": [USER], **SHORT},
    "generate": {"model": A, "prompt": "a", **SHORT},
    "embed": {"model": "vectors", "input": "a"},
    "embeddings": {"model": "vectors", "prompt": "a"},
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("hub")
    for name in (A, B):
        cache_model(folder, name, tiny_llama)
    (cache_model(folder, BROKEN, tiny_llama) / "tokenizer.json").write_text("{")
    models = {"vectors": {"model": A, "runner": "pooling"}, "brief": {"model": A, "keep-alive": 0}}
    (folder / "config.yaml").write_text(json.dumps({"models": models}))
    save_llama_gguf(file := folder / "model.gguf", tiny_llama)
    layers = {"model": file, "system": "Be brief.", "params": {"num_predict": 3, "temperature": 0}}
    write_manifest(folder / "none", "registry.ollama.ai/library/own/1b", **layers)
    layers["params"] = PENALTIES | {"temperature": 0, "num_predict": 24, "seed": 1}
    write_manifest(folder / "none", "registry.ollama.ai/library/own/varied", **layers)
    return folder


@pytest.fixture(scope="module")
def servers(cache, tiny_llama):
    flags = "--config", cache / "config.yaml", "--allow-pull", "--max-loaded-models", 1
    with (
        serve_hub(tiny_llama) as hub,
        OnDemandServer(cache, *flags, hub=hub) as worker,
        Router([worker]) as router,
    ):
        yield {"worker": worker, "router": router}


@pytest.fixture(params=["worker", "router"])
def server(request, servers):
    servers["worker"].unload_all()
    server = servers[request.param]
    assert not any(card["loaded"] for card in server.get("/v1/models").json["data"])
    yield server
    assert "Traceback" not in server.log


def api(server, route, **body):
    reply = server.post(f"/api/{route}", **body)
    assert reply.status == 200, reply.text
    return reply.json


def seconds_left(server):
    """By the name of each model that is loaded."""
    return {
        each["name"].removesuffix(":latest"): round(
            datetime.fromisoformat(each["expires_at"]).timestamp() - time.time(), -2
        )
        for each in server.get("/api/ps").json["models"]
    }


def test_listing_and_showing_load_nothing(server):
    names = {each["name"] for each in server.get("/api/tags").json["models"]}
    assert names >= {f"{name}:latest" for name in (A, B, "vectors")}
    assert "completion" in api(server, "show", model="ACME/a:latest")["capabilities"]
    assert api(server, "show", model="vectors:latest")["capabilities"] == ["embedding"]
    assert seconds_left(server) == {}


@pytest.mark.parametrize("route", REQUESTS)
def test_keep_alive_decides_how_long_a_model_stays(server, route):
    body = REQUESTS[route]
    name = body["model"]
    first = api(server, route, **body | {"model": f"{name}:latest"}, keep_alive="1h")
    assert seconds_left(server) == {name: 3600}
    second = api(server, route, **body, keep_alive=0)
    wait_until(lambda: seconds_left(server) == {})
    if route != "embeddings":
        assert first["total_duration"] > first["load_duration"] > second["load_duration"] == 0


@pytest.mark.parametrize("route", REQUESTS)
def test_an_empty_request_only_loads_or_unloads(server, route):
    name = REQUESTS[route]["model"]
    reasons = [api(server, route, model=name, keep_alive=-1).get("done_reason")]
    assert seconds_left(server)[name] > 100 * 365 * 86400
    api(server, route, model=name, keep_alive="10m")
    assert seconds_left(server) == {name: 600}
    reasons.append(api(server, route, model=name, keep_alive=0).get("done_reason"))
    assert seconds_left(server) == {}
    assert reasons == (["load", "unload"] if name == A else [None, None])


@pytest.mark.parametrize(("name", "keep_alive"), [(A, 0), ("brief", None)], ids=["own", "server's"])
def test_a_first_request_that_is_truncated_loads_its_model_once(server, servers, name, keep_alive):
    api(server, "generate", model=B)
    before = servers["worker"].log.count(f"Unloading {name}")
    turn = [{"role": role, "content": "~" * 60} for role in ("user", "assistant")]
    answer = api(
        server, "chat", model=name, messages=[*turn * 9, USER], keep_alive=keep_alive, **SHORT
    )
    assert answer["dropped_messages"] > 0 and answer["load_duration"] > 0
    wait_until(lambda: seconds_left(server) == {})
    assert servers["worker"].log.count(f"Unloading {name}") == before + 1


@pytest.mark.parametrize("body", [{}, {"messages": [USER]}], ids=["empty", "chat"])
def test_a_model_that_does_not_load_gives_its_cause(server, body):
    reply = server.post("/api/chat", model=BROKEN, **body)
    assert (reply.status, "is not a valid tokenizer" in reply.json["error"]) == (500, True)


def test_a_pulled_model_answers_at_once(server, cache, tiny_llama):
    shutil.rmtree(cache / f"models--{MODEL.replace('/', '--')}", ignore_errors=True)
    assert MODEL not in server.get("/api/tags").text
    assert server.post("/api/generate", model=MODEL).status == 404
    reply = server.post("/api/pull", model=f"hf.co/{MODEL}:latest")
    steps = [json.loads(line) for line in reply.text.splitlines()]
    assert steps[-1] == {"status": "success"}
    size = (tiny_llama / "model.safetensors").stat().st_size
    assert any(step.get("total") == step.get("completed") == size for step in steps)
    for name in (MODEL, f"hf.co/{MODEL}:latest"):
        assert api(server, "generate", model=name, prompt="a", **SHORT)["eval_count"] > 0
    missing = server.post("/api/pull", model="acme/absent", stream=False)
    assert missing.status >= 400 and "acme/absent" in missing.json["error"]


def test_a_model_in_ollamas_store_keeps_its_name_and_its_settings(server):
    assert "own:1b" in [each["name"] for each in server.get("/api/tags").json["models"]]
    assert api(server, "show", model="own:1b")["system"] == "Be brief."
    answer = api(server, "generate", model="Own:1B", prompt="a", raw=True, stream=False)
    assert (answer["eval_count"], answer["done_reason"]) == (3, "length")
    assert list(seconds_left(server)) == ["own:1b"]


def test_a_request_turns_a_modelfiles_penalties_off_or_changes_their_window(server):
    def answer(model="own:varied", **options):
        body = {"model": model, "prompt": "abc", "raw": True, "stream": False}
        return api(server, "generate", **body, options={"num_predict": 24} | options)["response"]

    off = dict.fromkeys(PENALTIES, 0)
    penalised, narrow = answer(), answer(repeat_last_n=1)
    plain = answer("own:1b")
    assert penalised == answer("own:1b", **PENALTIES, repeat_last_n=64) != plain
    assert narrow == answer("own:1b", **PENALTIES, repeat_last_n=1) != penalised
    assert answer(**off) == answer(repeat_last_n=0) == plain
    reply = server.post("/v1/completions", model="own:varied", prompt="abc", max_tokens=24, **off)
    assert reply.json["choices"][0]["text"] == plain
