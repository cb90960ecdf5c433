"""Triton's `generate` and `generate_stream` routes, on a worker and through a router."""

import json
import threading

import numpy as np
import pytest
from support.routing import Router
from support.server import PATIENCE
from support.tensors import serving_functions

import stoker

TEXT = "BYTES", [1]
closed = threading.Event()


def describe(text, grid=None, parameters=None):
    shape = () if grid is None else grid.shape
    return {"said": [json.dumps([text[0].decode(), shape, parameters])], "pair": [1.5, np.nan]}


def spell(text):
    try:
        for letter in text[0].decode():
            if letter == "!":
                raise stoker.RequestError("no shouting")
            yield [letter]
        while text[0].endswith(b"..."):
            yield ["."]
    finally:
        closed.set()


@pytest.fixture(scope="module")
def worker():
    inputs = {"text": TEXT, "grid": ("INT8", [-1, 2, -1])}
    outputs = {"said": TEXT, "pair": ("FP32", [2])}
    stoker.register_model("describe", describe, inputs=inputs, outputs=outputs)
    stoker.register_model("spell", spell, inputs={"text": TEXT}, outputs={"letter": TEXT})
    with serving_functions(["describe", "spell"]) as running:
        yield running


@pytest.fixture(scope="module", params=["worker", "router"])
def server(request, worker):
    if request.param == "worker":
        yield worker
    else:
        with Router([worker]) as router:
            yield router


def events(reply):
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    return [json.loads(each.removeprefix("data: ")) for each in reply.text.split("\n\n") if each]


def test_fields_become_inputs_or_parameters(server):
    body = {"id": "7", "text": "é\n", "top_k": 2, "parameters": {"grid": [1] * 6, "fast": True}}
    answer = server.request("POST", "/v2/models/describe/versions/1/generate", body).json
    assert json.loads(answer.pop("said")) == [
        "é\n",
        [1, 2, 3],
        {"id": "7", "top_k": 2, "fast": True},
    ]
    assert str(answer.pop("pair")) == "[1.5, nan]"
    assert answer == {"id": "7", "model_name": "describe", "model_version": "1"}


def test_nested_arrays_keep_their_shape(server):
    reply = server.post("/v2/models/describe/generate_stream", text="", grid=[[[1], [2]]] * 3)
    (event,) = events(reply)
    assert json.loads(event["said"])[1] == [3, 2, 1]


def test_each_response_is_an_event_and_so_is_a_late_error(server):
    first, second, last = events(server.post("/v2/models/spell/generate_stream", text="a\n!"))
    assert (first["letter"], second["letter"], last) == ("a", "\n", {"error": "no shouting"})
    assert events(server.post("/v2/models/spell/generate_stream", text="")) == []
    assert server.post("/v2/models/spell/generate", text="a").json["letter"] == "a"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("absent/generate", {}, 404, "no model"),
        ("describe/generate", {}, 400, "needs the input 'text'"),
        ("describe/generate", [], 400, "not valid"),
        ("describe/generate", {"text": 1}, 400, "holds int"),
        ("describe/generate", {"text": "", "id": 1}, 400, "id must be a string"),
        ("describe/generate", {"text": "", "stop": ["a"]}, 400, "'stop' is no input"),
        ("describe/generate", {"text": "", "grid": [1]}, 400, "do not fill the shape"),
        ("describe/generate", {"text": "", "grid": [1, 300]}, 400, "does not fit"),
        ("describe/generate", {"text": "", "parameters": 1}, 400, "must be an object"),
        ("describe/generate", {"text": "", "parameters": {"text": ""}}, 400, "twice"),
        ("spell/generate", {"text": "ab"}, 400, "use generate_stream"),
        ("spell/generate_stream", {"text": "!"}, 400, "no shouting"),
    ],
)
def test_refusals(server, path, body, status, cause):
    reply = server.request("POST", f"/v2/models/{path}", body)
    assert reply.status == status and cause in reply.json["error"]


def test_a_client_that_leaves_ends_the_model(server):
    connection = server.send("POST", "/v2/models/spell/generate_stream", {"text": "..."})
    response = connection.getresponse()
    assert response.readline().startswith(b"data: ")
    closed.clear()
    response.close()
    connection.close()
    assert closed.wait(PATIENCE)
