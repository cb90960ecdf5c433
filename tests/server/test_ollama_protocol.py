"""Ollama's routes over a stand-in for the models, for what a real one cannot be made to do."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry
from starlette.testclient import TestClient

from stoker.protocol.errors import RequestError, StokerError, UnknownModelError
from stoker.protocol.generator import Generation, ModelCard
from stoker.protocol.model_host import ModelDescription
from stoker.protocol.model_names import match_name
from stoker.protocol.outputs import Delta
from stoker.protocol.stored import PullProgress, StoredModel
from stoker.server.app import create_app
from stoker.server.ollama.messages import chat_messages
from stoker.server.ollama.names import listed_name
from stoker.server.ollama.request import OllamaChatBody
from stoker.server.ollama.routes import ollama_routes

PAUSE = 0.02
LOADED = StoredModel("m:latest", system="Be brief.", parameters={"stop": ["a", "b"], "top_k": 3})


class Models:
    """It pauses to load, before its first token and after it. What is called `fail` fails."""

    def __init__(self):
        self.loads, self.requests = [], []

    def models(self):
        return [ModelCard(LOADED.name, "", 100, 0)]

    def model(self, name):
        if name != LOADED.name:
            raise UnknownModelError(name, [LOADED.name])
        return self.models()[0]

    async def describe(self, name):
        return ModelDescription(LOADED, "{{ messages }}", ("completion",))

    async def load(self, name, keep_alive):
        self.loads.append((name, keep_alive))

    async def pull(self, name):
        yield PullProgress(f"pulling {name}", "sha256:0", 10, 0, "model.safetensors")
        if name == "fail":
            raise StokerError("the disk is full")
        yield PullProgress("success")

    @asynccontextmanager
    async def generate(self, request):
        async def deltas():
            await asyncio.sleep(PAUSE)
            yield Delta(0, "a", [1])
            await asyncio.sleep(PAUSE)
            if request.cache_salt == "fail":
                raise StokerError("the engine died")
            yield Delta(0, "b", [2], finish_reason="stop")

        self.requests.append(request)
        await asyncio.sleep(PAUSE)
        yield Generation(deltas(), load_seconds=PAUSE)


@pytest.fixture
def models():
    return Models()


@pytest.fixture
def post(models):
    app = create_app(lambda: None, CollectorRegistry(), None)
    app.include_router(ollama_routes(models, models, models))

    def post(route, **body):
        """As `curl -d` sends it. Returns the status and the lines."""
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        content = json.dumps({"model": "m"} | body)
        reply = TestClient(app).post(f"/api/{route}", content=content, headers=form)
        return reply.status_code, [json.loads(line) for line in reply.text.splitlines()]

    return post


def test_each_phase_is_timed_apart(post):
    _, (answer,) = post("generate", prompt="a", stream=False)
    phases = [answer[f"{phase}_duration"] for phase in ("load", "prompt_eval", "eval")]
    assert phases[0] == PAUSE * 1e9
    assert min(phases) > 0.9 * PAUSE * 1e9 and sum(phases) <= answer["total_duration"]


def test_a_late_failure_is_the_streams_last_line(post):
    status, lines = post("generate", prompt="a", cache_salt="fail")
    assert (status, lines[0]["response"], lines[1:]) == (200, "a", [{"error": "the engine died"}])
    assert post("generate", prompt="a", cache_salt="fail", stream=False) == (500, lines[1:])


def test_a_pull_streams_its_progress(post):
    step = {"status": "pulling org/new", "digest": "sha256:0", "total": 10, "completed": 0}
    assert post("pull", model="org/new:latest") == (200, [step, {"status": "success"}])
    assert post("pull", model="org/new", stream=False) == (200, [{"status": "success"}])
    assert post("pull", model="fail")[1][1:] == [{"error": "the disk is full"}]
    assert post("pull", model="fail", stream=False) == (500, [{"error": "the disk is full"}])


def test_keep_alive_reaches_the_host_with_and_without_a_prompt(post, models):
    post("generate", prompt="a", keep_alive="2m")
    assert (models.requests[0].model, models.requests[0].keep_alive) == ("m:latest", 120)
    post("chat", messages=[], keep_alive="0s")
    post("generate", prompt="")
    assert post("embed", input="", keep_alive=-5)[1] == [{"model": "m", "embeddings": []}]
    assert post("embeddings", keep_alive=3)[1] == [{"embedding": []}]
    assert models.loads == [("m:latest", seconds) for seconds in (0, None, -1, 3)]


def test_a_model_that_cannot_think_says_so_in_ollamas_words(post):
    assert post("chat", think="low") == (400, [{"error": '"m:latest" does not support thinking'}])
    assert post("generate", prompt="a", think=False)[0] == 200


def test_a_manifests_settings_are_shown(post):
    _, (shown,) = post("show")
    parameters = [line.split() for line in shown["parameters"].splitlines()]
    assert parameters == [["stop", '"a"'], ["stop", '"b"'], ["top_k", "3"]]
    assert shown["system"] == "Be brief." and 'SYSTEM """Be brief."""' in shown["modelfile"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(None, None), ("", None), (0, 0), (1.5, 1.5), (-7, -1), (10**400, -1)],
        *[("0", 0), ("-0s", 0), ("300", 300), ("-1", -1), ("-1m", -1), ("9999999h", -1)],
        *[("5m0s", 300), ("1h30m", 5400), (" .5h", 1800), ("250ms", 0.25), ("+2000000µs", 2)],
    ],
    ids=lambda value: repr(value)[:12],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert OllamaChatBody(keep_alive=given).keep_alive_seconds == seconds


@pytest.mark.parametrize("given", [True, [], "1d", "m", "5m3", "nan", "1" * 65 + "s"])
def test_another_keep_alive_is_refused(given):
    with pytest.raises(RequestError, match="keep_alive must be"):
        OllamaChatBody(keep_alive=given).to_request()


def test_each_listed_name_leads_back_to_its_model():
    served = ["a", "a:latest", "A", "b:1b", "org/C", "host:80/d"]
    listed = [listed_name(name, served) for name in served]
    assert listed == ["a", "a:latest", "A:latest", "b:1b", "org/C:latest", "host:80/d:latest"]
    assert [match_name(name, served) for name in listed] == served
    assert (match_name("ORG/c", served), match_name("b", served)) == ("org/C", None)
    assert match_name("hf.co/org/c:latest", served) == "org/C"


@pytest.mark.parametrize(
    ("results", "answered"),
    [
        ([{}, {}, {}], [0, 1, 2]),
        ([{"tool_name": "g"}, {"tool_name": "f"}, {"name": "f"}], [1, 0, 2]),
        ([{"tool_call_id": "own"}, {"tool_name": "f"}, {"tool_call_id": "lost"}], [2, 0, 1]),
    ],
)
def test_a_result_finds_its_call_by_id_name_or_order(results, answered):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgf"]
    calls[2]["id"] = "own"
    given = [{"role": "Assistant", "tool_calls": calls}, *({"role": "tool"} | r for r in results)]
    asking, *answers = chat_messages(given)
    expected = [asking["tool_calls"][index] for index in answered]
    assert [(each["tool_call_id"], each["name"]) for each in answers] == [
        (call["id"], call["function"]["name"]) for call in expected
    ]
