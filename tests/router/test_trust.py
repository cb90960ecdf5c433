"""What the router takes on a worker's or a client's word, and what it passes on."""

import shutil
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.control_plane import certificate
from support.mock_openai import MockOpenAI
from support.routing import CHAT, COMPLETIONS, Router
from support.server import Server, error_line, run_stoker

from stoker import StokerError
from stoker.router.remotes.auth import worker_tls_context

TEXT = {"prompt": "Hi", "max_tokens": 5}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("certificates"), "ca", "/CN=ca")


def over_https(mock, cert, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    mock._server.socket = context.wrap_socket(mock._server.socket, server_side=True)
    mock.url = mock.url.replace("http:", "https:")
    return mock


def test_https_workers_need_a_trusted_certificate_and_get_request_ids(authority, tmp_path):
    signed = certificate(tmp_path, "signed", "/CN=worker", authority)
    forged = certificate(tmp_path, "forged", "/CN=worker", certificate(tmp_path, "x", "/CN=x"))
    bundle = tmp_path / "bundle.pem"
    bundle.write_text(f"# Café's CA\n\n{authority[0].read_text()}", "utf-8-sig", newline="\r\n")
    with (
        over_https(MockOpenAI("m"), *signed) as good,
        over_https(MockOpenAI("m"), *forged) as bad,
        Router([good, bad], "--worker-ca-certs", bundle) as router,
    ):
        router.wait_for(good, healthy=True)
        assert "certificate is not trusted" in router.workers()[bad.url]["problem"]
        for given in ({"X-Request-Id": "trace-7"}, {}):
            reply = router.request("POST", COMPLETIONS, TEXT, given)
            assert (reply.status, reply.headers["x-stoker-worker"]) == (200, good.url)
            passed_on = good.requests[-1][1]["X-Request-Id"]
            assert (
                passed_on == reply.headers["X-Request-Id"] == given.get("X-Request-Id", passed_on)
            )
            assert passed_on


def test_a_bad_file_of_authorities_is_named(authority, tmp_path):
    cert, key = authority
    damaged = tmp_path / "damaged.pem"
    damaged.write_text(cert.read_text().replace("MII", "AAA", 1))
    for path, cause in (
        (key, "no certificate"),
        (damaged, "damaged cert"),
        (tmp_path, "directory"),
    ):
        with pytest.raises(StokerError, match=cause):
            worker_tls_context(str(path))
    flags = "--admin-key", "k", "--port", 0, "--worker-ca-certs", tmp_path / "absent.pem"
    assert "absent.pem: No such file" in error_line(run_stoker("route", *flags))


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_error(404)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class OnlineRouter(Server):
    subcommand = "route"


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_operator_can_make_the_router_download(hub, tiny_llama, tmp_path):
    repository = tmp_path / "models--acme--cached"
    shutil.copytree(tiny_llama, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    url = f"http://127.0.0.1:{hub.server_port}"
    env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 0, "HF_TOKEN": "none"}
    info = {"/model_info": {"tokenizer_path": "acme/tokens"}}
    with (
        MockOpenAI("acme/listed", "vllm") as listed,
        MockOpenAI("sg", "sglang", info) as sglang,
        MockOpenAI("acme/cached") as cached,
        OnlineRouter(*(f"--worker={m.url}" for m in (listed, sglang, cached)), env=env) as router,
    ):
        assert router.post(COMPLETIONS, model="acme/listed", **TEXT).status == 200
        assert router.post("/tokenize", model="acme/cached", prompt="Hi").json["tokens"]
        talk = {"messages": [{"role": "user", "content": "Hi"}]}
        for model in ("acme/listed", "acme/unknown"):
            for path, body in (
                ("/tokenize", {"prompt": "Hi"}),
                ("/detokenize", {"tokens": [1]}),
                ("/score_completions", {"prompt": "Hi"}),
                ("/score_chat_completions", talk),
            ):
                assert router.post(path, model=model, **body).status in (400, 404)
        assert router.post(CHAT, model="acme/unknown", **talk).status == 404
    assert hub.paths == []

    error_line(run_stoker("route", "--admin-key=k", "--port=0", "--model=acme/named", env=env))
    assert "acme/named" in hub.paths[0]
