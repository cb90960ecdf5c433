"""Which web pages may use a server, and the warning for a server that is open to all."""

import logging
import socket

import pytest
from support.access import INFER, TENSORS, bearer
from support.mock_openai import MockOpenAI
from support.routing import COMPLETIONS, Router

import stoker
from stoker.cli.server_options import _listed
from stoker.config.server import ServerConfig
from stoker.server.middleware.auth import warn_if_exposed

FRIEND, FOE = "https://chat.example", "https://foe.example"
ALLOW = "access-control-allow-origin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
}


def infer(server, origin, **headers):
    return server.request("POST", INFER, TENSORS, {"Origin": origin, **headers})


def test_without_a_key_other_origins_are_refused(serve):
    server = serve(allowed_origins=[FRIEND])
    near = f"http://127.0.0.1:{server.port + 1}", f"{FRIEND}.foe.example", "http://chat.example"
    for origin in (FOE, "null", "", "http://[", *near):
        reply = infer(server, origin)
        assert (reply.status, ALLOW in reply.headers) == (403, False), origin
        assert "--allowed-origins" in reply.json["error"]
    for path in ("/", "/health", "/metrics"):
        assert server.request("GET", path, None, {"Origin": FOE}).status == 403
    assert server.request("OPTIONS", INFER, None, {"Origin": FOE, **PREFLIGHT}).status == 403
    assert server.get("/v2/models/same/stats").json["model_stats"][0]["inference_count"] == 0
    assert infer(server, FRIEND).headers[ALLOW] == FRIEND


def test_its_own_pages_pass_only_under_its_own_names(serve):
    server = serve(allowed_origins="http://box.example:81")
    own = "127.0.0.1:80", "localhost:1", "a.localhost", "[::1]:8000", "192.0.2.7:8000"
    for host in (*own, f"{socket.gethostname()}:8000", "box.example:81"):
        assert infer(server, f"http://{host}", Host=host).status == 200, host
    for host in ("foe.example:8000", "localhost.foe.example", "127.0.0.1.foe.example", "[", ""):
        reply = infer(server, f"http://{host}", Host=host)
        assert reply.status == 403, host
        assert f"--allowed-origins http://{host}" in reply.json["error"]
    assert server.request("POST", INFER, TENSORS, {"Host": "any.example"}).status == 200


def test_cors_is_off_unless_asked_for(serve):
    assert infer(serve(), FRIEND).status == 403
    reply = infer(serve(api_key="k"), FOE)
    assert (reply.status, ALLOW in reply.headers) == (200, False)
    assert infer(serve(allowed_origins=["*"]), "null").headers[ALLOW] == "*"


def test_preflights_need_no_key_and_every_answer_can_be_read():
    flags = "--api-key", "k", "--allowed-origins", f'["{FRIEND}"]'
    with MockOpenAI("m") as worker, Router([worker], *flags) as router:
        origin = {"Origin": FRIEND}
        preflight = router.request("OPTIONS", COMPLETIONS, None, origin | PREFLIGHT)
        assert (preflight.status, preflight.headers[ALLOW]) == (200, FRIEND)
        assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
        body = {"prompt": "a", "max_tokens": 2, "stream": True}
        for code, sent, key in ((401, body, "x"), (400, {"n": 0}, "k"), (200, body, "k")):
            reply = router.request("POST", COMPLETIONS, sent, origin | bearer(key))
            assert (reply.status, reply.headers[ALLOW]) == (code, FRIEND)
        ours = {name for name in map(str.lower, reply.headers) if name.startswith("x-")}
        exposed = reply.headers["access-control-expose-headers"].split(", ")
        assert ours - set(exposed) == {"x-accel-buffering"}  # which is for proxies


@pytest.mark.parametrize(
    "given",
    [
        ['["https://a.example", "http://[::1]:3000"]'],
        ['["https://a.example",', '"http://[::1]:3000"]'],  # a variable
        ["https://a.example, http://[::1]:3000,"],
        ["HTTPS://A.example:443/", "http://[::1]:3000/"],
    ],
)
def test_origins_are_read_as_people_type_them(given):
    config = ServerConfig(allowed_origins=_listed("allowed_origins", given))
    assert config.allowed_origins == ("https://a.example", "http://[::1]:3000")


@pytest.mark.parametrize(
    "given", ["a.example", "https://a.example/chat", "https://*.example", "null", "[a]", "[1]"]
)
def test_what_could_never_match_is_refused(given):
    with pytest.raises(stoker.StokerError, match="--allowed-origins"):
        ServerConfig(allowed_origins=_listed("allowed_origins", [given]))


@pytest.mark.parametrize(
    ("host", "keys", "warns"),
    [
        *((host, (), False) for host in ("127.0.0.1", "127.8.9.1", "::1", "localhost")),
        *((host, (), True) for host in ("0.0.0.0", "::", "192.0.2.7")),
        ("0.0.0.0", ("k",), False),
    ],
)
def test_only_an_open_port_beyond_loopback_is_warned_of(caplog, host, keys, warns):
    warn_if_exposed(ServerConfig(host=host, api_keys=keys), "the port")
    assert ("--api-key" in caplog.text) == warns


def test_each_port_is_warned_of(serve, caplog, monkeypatch):
    monkeypatch.setattr("stoker.server.middleware.auth.is_loopback", lambda host: False)
    server = serve(grpc_port=0)
    warned = [each.args[0] for each in caplog.records if each.levelno == logging.WARNING]
    assert warned == [server.url, f"gRPC at {server.grpc_address}"]
