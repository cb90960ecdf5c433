"""A client with a second key walks every route, and finds nothing of the first client's."""

import base64
import json
import re
import sys
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import pytest
import zmq
from support import route_table
from support.access import FLEET_KEY, TENSORS, bearer, status
from support.full_fleet import KEY, full_fleet
from support.leaks import Detector
from support.routing import CHAT, COMPLETIONS
from support.server import PATIENCE
from support.valid_bodies import VALID

from stoker.protocol.packets import encode_packet
from stoker.protocol.predictor import InferRequest
from stoker.protocol.request import GenerationRequest, TextPrompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.protocol.worker_protocol import EVENTS_PATH, TensorQuery, encode_request

SECOND = bearer("second-key")
PROMPT = 'Zoë\'s "vault" opens with 4711-ßeta/qx; tell nobody that Ingrid moved it to Tromsø.'
SALT = "tenant-5f2b9c81d7e04a63-Ωmega-salt"
INFER = "/v2/models/echo/infer"
RERANK = VALID["/v1/rerank"]
BODIES = VALID | {
    "/infill": {"input_prefix": "a", "input_suffix": "b", "n_predict": 2},
    "/score_chat_completions": VALID["/tokenize"],
    "/embed": {"inputs": "a"},
    "/": {"inputs": "a"},
    "/rerank": RERANK,
    "/v2/rerank": RERANK,
    "/v1/score": VALID["/score"],
    INFER: TENSORS,
    "/v2/models/echo/versions/1/infer": TENSORS,
    **{
        f"/v2/models/echo{version}/{route}": {"x": [1, 2]}
        for version in ("", "/versions/1")
        for route in ("generate", "generate_stream")
    },
    "/v2/repository/index": {},
    "/stoker/v1/generate": encode_request(
        GenerationRequest([TextPrompt("a")], SamplingParams(max_tokens=2), "tiny")
    ),
    "/stoker/v1/infer": b"".join(
        encode_packet(TensorQuery(InferRequest("echo", "", {"x": np.ones(2, np.float32)}), False))
    ),
    "/stoker/v1/load": {"model": "tiny"},
    "/stoker/v1/pull": {"model": "tiny"},
    "/stoker/v1/tensor_statistics": {"name": "echo", "version": ""},
}
# Every other route must answer 200, or else the walk has not seen what it gives. The tiny model
# has no tokens for /infill.
CLOSED = re.compile(
    r"/admin/workers|/v1/responses/.+|/v2/repository/models/.+|/infill|/v1/(un)?load_lora_adapter"
    r"|/api/(create|copy|push|delete|blobs/.+)"
)
FOR_ROUTERS = re.compile(r"/stoker/v1/(?!hello).+|/kv_event_sources")


class First(NamedTuple):
    secrets: dict
    detector: Detector
    response_ids: dict  # by server


@pytest.fixture(scope="module", params=[False, True], ids=["api-keys", "fleet-key"])
def fleet(request, tiny_llama, tmp_path_factory):
    """With the fleet key, the router knows none of the worker's API keys."""
    flags = ["--api-key", "second-key", "--log-level", "debug"]
    flags += ["--fleet-key", FLEET_KEY] * request.param
    anywhere = "tcp://127.0.0.1:0"
    events = {"endpoint": anywhere, "replay_endpoint": anywhere, "bind": True}
    with full_fleet(
        tiny_llama,
        tmp_path_factory.mktemp("privacy"),
        *flags,
        worker_flags=["--kv-events-config", json.dumps(events)],
        router_flags=["--worker-api-key", "unknown"] * request.param,
        program=[sys.executable, "-P", route_table.__file__],
    ) as running:
        running.worker.has_fleet_key = request.param
        yield running


def speak(server, seed):
    """The first client's requests. Returns its secrets, and the id of its stored response."""
    said = {"cache_salt": SALT, "temperature": 1, "seed": seed}
    prompt = f"{seed} {PROMPT}"
    reply = server.complete(
        prompt=prompt, max_tokens=48, ignore_eos=True, return_token_ids=True, **said
    )["choices"][0]
    stored = server.post("/v1/responses", input=prompt, max_output_tokens=4, cache_salt=SALT)
    messages = [{"role": "user", "content": prompt}]
    for answer in (
        stored,
        server.post(CHAT, messages=messages, max_tokens=4, **said),
        server.post("/v1/messages", messages=messages, max_tokens=4),
        server.post("/v1/embeddings", model="embedder", input=PROMPT[:40]),
        server.post("/v1/rerank", model="reranker", query=PROMPT[:30], documents=["a"]),
    ):
        assert answer.status == 200, answer.text
    assert server.post(COMPLETIONS, prompt=prompt, model=PROMPT, stop=[SALT]).status == 404
    secrets = {
        "prompt": PROMPT,
        "prompt ids": server.post("/tokenize", prompt=prompt).json["tokens"],
        "salt": SALT,
        f"answer {seed}": reply["text"],
        f"answer ids {seed}": reply["token_ids"],
    }
    return secrets, stored.json["id"]


@pytest.fixture(scope="module")
def first(fleet):
    secrets, response_ids = {}, {}
    for seed, server in enumerate(fleet):
        own, response_ids[server] = speak(server, seed)
        secrets |= own
    return First(secrets, Detector(secrets), response_ids)


def routes_of(server, response_id):
    """From the table of what it really serves, so that a new route is walked too."""
    for method, path in re.findall(r"^route (\w+) (.+)$", server.log, re.MULTILINE):
        path = path.replace("{response_id}", response_id).replace("{name:path}", "tiny")
        path = re.sub(r"\(\?P<name>.*?\)", "echo", path)
        yield from {
            (method, re.sub(r"\(\?:/versions/.*?\)\?", each, path)) for each in ("", "/versions/1")
        }


def everything(connection, until=None):
    """The status, and the head and body. The feed has no end, so it is read up to a silence."""
    with closing(connection):
        response = connection.getresponse()
        data = bytes(response.headers)
        if until is None or response.status != 200:
            return response.status, data + response.read()
        while size := int.from_bytes(response.read(4)):  # the snapshot
            data += response.read(size)
        until()
        connection.sock.settimeout(0.5)
        with suppress(TimeoutError):
            while chunk := response.read1():
                data += chunk
        return response.status, data


@pytest.mark.parametrize("role", ["worker", "router"])
def test_a_second_key_finds_nothing_on_any_route(fleet, first, role):
    server = getattr(fleet, role)
    response_id, walked = first.response_ids[server], set()
    for method, path in routes_of(server, response_id):
        body = BODIES.get(path) if method == "POST" else None
        connection = server.send(method, f"{path}?nonce=1", body, SECOND)
        meanwhile = (lambda: speak(server, 7)) if path == EVENTS_PATH else None
        code, data = everything(connection, meanwhile)
        assert first.detector.found(data) == set(), path
        is_routers = fleet.worker.has_fleet_key and FOR_ROUTERS.fullmatch(path)
        if is_routers:
            assert code == 403, path
        elif not CLOSED.fullmatch(path):
            assert code == 200, f"{method} {path} needs a valid body here: {data[-300:]}"
        walked.add(path)
    own = EVENTS_PATH if role == "worker" else "/score_completions"
    assert {own, "/metrics", INFER, f"/v1/responses/{response_id}"} <= walked

    continued = {"input": "a", "previous_response_id": response_id, "max_output_tokens": 2}
    assert server.request("POST", "/v1/responses", continued, SECOND).status == 400
    assert server.get(f"/v1/responses/{response_id}").status == 200  # the DELETE missed it
    assert first.detector.found(server.log.encode()) == set()
    assert not any(key in server.log for key in (KEY, "second-key", FLEET_KEY))


def test_the_fleet_key_is_no_client_key_on_the_router(fleet):
    always_open = {"/health", "/metrics", "/v2/health/live", "/v2/health/ready"}
    routes = routes_of(fleet.router, "resp_1")
    opened = {
        path
        for method, path in routes
        if status(fleet.router, method, path, bearer(FLEET_KEY)) != 401
    }
    for_the_fleet = {"/admin/workers", "/stoker/v1/hello"} if fleet.worker.has_fleet_key else set()
    assert opened == always_open | for_the_fleet


def test_the_router_needs_no_client_key_for_events_or_an_embedders_tokens(fleet):
    fleet.router.wait_for(fleet.worker, kv_events="exact")
    tokens = fleet.router.post("/tokenize", model="embedder", prompt="a b").json["tokens"]
    assert fleet.router.post("/detokenize", model="embedder", tokens=tokens).status == 200


def test_the_search_finds_what_the_zmq_stream_holds(fleet, first):
    key = bearer(FLEET_KEY if fleet.worker.has_fleet_key else KEY)
    sources = fleet.worker.request("GET", "/kv_event_sources", None, key).json
    with zmq.Context() as context, context.socket(zmq.DEALER) as replay:
        replay.setsockopt(zmq.RCVTIMEO, PATIENCE * 1000)
        replay.connect(sources["0"]["replay_endpoint"])
        replay.send_multipart([b"", bytes(8)])
        data = b""
        while payload := replay.recv_multipart()[-1]:
            data += payload
    assert first.detector.found(data) >= {"prompt ids", "salt", "answer ids 0", "answer ids 1"}


@pytest.mark.parametrize("wrap", [bytes, base64.b64encode, base64.b16encode])
def test_the_search_sees_through_encodings(wrap):
    ids = list(range(120, 400, 9))
    detector = Detector({"text": PROMPT, "ids": ids})
    for prefix in (b"", b"a", b"ab"):
        assert detector.found(wrap(prefix + json.dumps(PROMPT[9:50]).encode())) == {"text"}
        for data in (json.dumps(ids[3:17]).encode(), np.array(ids[3:17], np.int32).tobytes()):
            assert detector.found(wrap(prefix + data)) == {"ids"}
