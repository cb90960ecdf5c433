"""Routers and workers prove themselves to each other with --fleet-key."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.access import FLEET_KEY, INFER, OTHER_FLEET_KEY, TENSORS, bearer, status
from support.mock_openai import MockOpenAI
from support.routing import COMPLETIONS, Router
from support.server import error_line, run_stoker, wait_until

import stoker
from stoker.config.server import ServerConfig
from stoker.protocol.fleet_key import Challenge

STATUS = "/stoker/v1/status"
KEYED = "--fleet-key", FLEET_KEY, "--api-key", "client-key"


@pytest.fixture(scope="module")
def router():
    with Router([], *KEYED, "--admin-key", "admin-key") as running:
        running.api_key = "client-key"
        yield running
        assert FLEET_KEY not in running.log


def join(router, url):
    return router.request("POST", "/admin/workers", {"url": url}, bearer("admin-key"))


@contextmanager
def stranger(answer):
    """Gives its URL and all that it is sent. `answer` gives the status and body for a path."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.requestline}\n{self.headers}")
            code, body = answer(self.path)
            self.send_response(code)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def test_a_worker_joins_and_leaves_with_the_fleet_key_alone(router, serve):
    worker = serve(fleet_key=FLEET_KEY, api_key="its-own", router=router.url)
    assert router.post(INFER, **TENSORS).json["outputs"][0]["data"] == [1, 2]
    worker.stop()
    assert router.workers() == {}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "it has no fleet key"),
        ({"api_key": "client-key"}, "it has no fleet key"),
        ({"fleet_key": OTHER_FLEET_KEY}, "it has another --fleet-key"),
    ],
)
def test_a_worker_without_the_key_is_not_admitted(router, serve, options, problem):
    worker = serve(**options)
    assert problem in join(router, worker.url).error["message"]
    assert f"Worker {worker.url} is out: {problem}" in router.log


def test_a_stranger_is_sent_no_key_and_cannot_borrow_a_proof(router, serve):
    recorded = serve(fleet_key=FLEET_KEY).get("/stoker/v1/hello?nonce=1").text
    for answer in (
        lambda path: (200, '{"models": []}'),
        lambda path: (401, ""),
        lambda path: (200, recorded),
        lambda path: (200, router.get(path).text),
    ):
        with stranger(answer) as (url, heard):
            assert "fleet" in join(router, url).error["message"]
        assert heard
        for request in heard:
            assert request.startswith("GET /stoker/v1/hello?")
            assert "authorization" not in request.lower()
            assert FLEET_KEY not in request


def test_a_worker_tells_a_wrong_router_nothing(router, serve):
    with pytest.raises(stoker.StokerError, match="it has another --fleet-key"):
        serve(fleet_key=OTHER_FLEET_KEY, router=router.url)
    with stranger(lambda path: (404, "")) as (url, heard):
        with pytest.raises(stoker.StokerError, match="it has no --fleet-key"):
            serve(fleet_key=FLEET_KEY, api_key="its-own", router=url)
        assert [request.partition("?")[0] for request in heard] == ["GET /stoker/v1/hello"]


def test_a_pass_opens_only_the_server_that_it_is_for(serve):
    first, second = serve(fleet_key=FLEET_KEY), serve(fleet_key=FLEET_KEY)
    challenge = Challenge(FLEET_KEY, "worker")
    hello = first.get(challenge.path)
    token = challenge.bearer_token(hello.text.encode())
    assert [status(each, "GET", STATUS, bearer(token)) for each in (first, second)] == [200, 403]
    for seen in hello.json.values():
        assert status(first, "GET", STATUS, bearer(seen)) == 403
    assert first.post(INFER, **TENSORS).status == 200  # it has no API key


def test_whoever_takes_a_workers_port_must_prove_itself_anew(serve):
    first = serve(fleet_key=FLEET_KEY)
    with Router([first], "--fleet-key", FLEET_KEY) as router:
        assert router.post(INFER, **TENSORS).status == 200
        first.stop()
        with stoker.ModelServer(["same"], port=first.port):
            wait_until(lambda: "no fleet key" in (router.workers()[first.url]["problem"] or ""))
            assert router.post(INFER, **TENSORS).status != 200
        with stoker.ModelServer(["same"], port=first.port, fleet_key=FLEET_KEY):
            router.wait_for(first, healthy=True)
            assert router.post(INFER, **TENSORS).status == 200


def test_keyless_workers_can_be_allowed_and_get_only_their_api_key(serve):
    keyless, other = serve(api_key="theirs"), serve(fleet_key=OTHER_FLEET_KEY)
    keyed = serve(fleet_key=FLEET_KEY)
    flags = "--fleet-key", FLEET_KEY, "--allow-keyless-workers", "--worker-api-key", "theirs"
    with MockOpenAI("m", "vllm") as vllm, Router([vllm, keyless, keyed, other], *flags) as router:
        assert [each["healthy"] for each in router.workers().values()] == [True, True, True, False]
        assert router.post(COMPLETIONS, model="m", prompt="a", max_tokens=2).status == 200
        _, headers, _ = vllm.requests[-1]
        assert headers.get_all("Authorization") == ["Bearer theirs"]


def test_a_router_without_the_flag_is_told_of_it_or_sends_the_key_as_the_workers(serve):
    ours, other = serve(fleet_key=FLEET_KEY, api_key="k"), serve(fleet_key=OTHER_FLEET_KEY)
    with Router([ours, other], "--worker-api-key", FLEET_KEY) as router:
        assert router.post(INFER, **TENSORS).status == 200
        assert "give the router its --fleet-key" in router.workers()[other.url]["problem"]


@pytest.mark.parametrize("key", ["", " ", "secret", "ab" * 20, FLEET_KEY + "é", f"a\n{FLEET_KEY}"])
def test_a_weak_key_is_refused(key):
    with pytest.raises(stoker.StokerError, match="openssl rand"):
        ServerConfig(fleet_key=key)


def test_the_key_is_used_for_nothing_else_and_never_shown():
    for same in ({"api_keys": ("a", FLEET_KEY)}, {"admin_key": FLEET_KEY}):
        with pytest.raises(stoker.StokerError, match="must differ"):
            ServerConfig(fleet_key=FLEET_KEY, **same)
    config = ServerConfig(fleet_key=f"{FLEET_KEY}\n")
    assert config.fleet_key == FLEET_KEY
    assert FLEET_KEY not in repr(config)


def test_the_key_comes_from_a_variable_or_a_file(tmp_path):
    empty = run_stoker("route", "--admin-key", "k", "--port", 0, env={"STOKER_FLEET_KEY": ""})
    assert "the fleet key must be" in error_line(empty)
    (config := tmp_path / "config.yaml").write_text(f"fleet-key: {FLEET_KEY}\n")
    result = run_stoker("route", "--config", config, "--port", 0, "--worker-api-key", FLEET_KEY)
    assert "must differ from the fleet key" in error_line(result)
    assert FLEET_KEY not in result.stderr
