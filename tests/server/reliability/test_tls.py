"""HTTP and gRPC over TLS."""

import codecs
import socket
import ssl
import urllib.request
from types import SimpleNamespace

import pytest
import tritonclient.grpc
import trustme
from cryptography.hazmat.primitives import serialization
from support.routing import Router
from support.server import PATIENCE, error_line, run_stoker
from support.tensors import floats, infer
from tritonclient.utils import InferenceServerException

from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError
from stoker.server.tls import server_context


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    own, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    key, cert = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    contents = {
        "ca": authority.cert_pem.bytes(),
        "key": key,
        "cert": cert,
        "both_from_windows": codecs.BOM_UTF8 + (cert + key).replace(b"\n", b"\r\n"),
        "client_key": client.private_key_pem.bytes(),
        "client_cert": client.cert_chain_pems[0].bytes(),
        "damaged": cert[:100] + cert[200:],
        "locked": serialization.load_pem_private_key(key, None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"password"),
        ),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return SimpleNamespace(**{name: str(folder / name) for name in (*contents, "absent")})


def ask_http(server, pems, key=None, cert=None):
    context = ssl.create_default_context(cafile=pems.ca)
    if cert:
        context.load_cert_chain(cert, key)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(f"{server.url}/v2/models/gate", timeout=PATIENCE) as response:
        return b'"gate"' in response.read()


def ask_grpc(server, pems, key=None, cert=None):
    files = {"root_certificates": pems.ca, "private_key": key, "certificate_chain": cert}
    with tritonclient.grpc.InferenceServerClient(server.grpc_address, ssl=True, **files) as client:
        return client.is_model_ready("gate")


def test_both_ports_speak_only_tls(gated, pems):
    server = gated(ssl_certfile=pems.both_from_windows)
    assert server.url.startswith("https://127.0.0.1:")
    assert ask_http(server, pems) and ask_grpc(server, pems)
    with pytest.raises(OSError):
        server.get("/health")
    with (
        tritonclient.grpc.InferenceServerClient(server.grpc_address) as plain,
        pytest.raises(InferenceServerException),
    ):
        plain.is_server_live()


def test_a_client_that_ignores_the_goodbye_does_not_hold_up_a_shutdown(gated, pems, caplog):
    server = gated(ssl_certfile=pems.cert, ssl_keyfile=pems.key, client_timeout=0.4)
    context = ssl.create_default_context(cafile=pems.ca)
    plain = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(b"GET /health")
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")
        server.stop()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_clients_can_be_required_to_have_a_certificate(gated, pems):
    server = gated(
        ssl_certfile=pems.cert, ssl_keyfile=pems.key, ssl_ca_certs=pems.ca, ssl_cert_reqs=2
    )
    for ask in (ask_http, ask_grpc):
        assert ask(server, pems, pems.client_key, pems.client_cert)
        with pytest.raises((OSError, InferenceServerException)):
            ask(server, pems)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"certfile": "absent"}, "--ssl-certfile .*absent cannot be read: No such file"),
        ({"certfile": "key"}, "--ssl-certfile .*key holds no certificate"),
        ({"certfile": "damaged"}, "cannot use the certificate in .*damaged"),
        ({"certfile": None}, "need --ssl-certfile"),
        ({"keyfile": None}, "without --ssl-keyfile, .* holds no private key"),
        ({"keyfile": "client_key"}, "client_key does not belong to the certificate"),
        ({"keyfile": "locked"}, "locked is encrypted"),
        ({"ca_certs": "damaged"}, "--ssl-ca-certs .*damaged"),
        ({"cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ciphers": "rot13"}, "selects no cipher"),
    ],
)
def test_bad_settings_are_named(pems, changes, cause):
    given = {"certfile": "cert", "keyfile": "key"} | changes
    settings = {f"ssl_{name}": vars(pems).get(value, value) for name, value in given.items()}
    with pytest.raises(StokerError, match=cause):
        server_context(ServerConfig(**settings))


def test_the_command_says_so_in_one_line(pems):
    result = run_stoker("route", "--admin-key", "key", "--port", 0, "--ssl-certfile", pems.absent)
    assert "absent cannot be read" in error_line(result)


def test_a_worker_joins_a_router_under_its_https_url(gated, pems):
    with Router([], "--admin-key", "key", "--worker-ca-certs", pems.ca) as router:
        worker = gated(ssl_certfile=pems.both_from_windows, router=router.url, admin_key="key")
        router.wait_for_log(f"Worker {worker.url} is in")
        assert len(infer(router, "gate", {"x": floats(3)})["y"]) == 3
        worker.stop()
