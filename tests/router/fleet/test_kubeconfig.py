"""Kubeconfigs, against a TLS server on loopback that reports who asked."""

import asyncio
import base64
import json
import os
import ssl
import sys
import tempfile
import time
from contextlib import aclosing, asynccontextmanager

import psutil
import pytest
import trustme
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from support.server import wait_until

from stoker import StokerError
from stoker.router.fleet.discovery import kubernetes_access
from stoker.router.fleet.discovery.source import open_source
from stoker.router.fleet.discovery.url import DiscoveryUrl

SECRET = "hunter2"
API = "client.authentication.k8s.io/v1"
AUTHORITY = trustme.CA()
CLIENT = AUTHORITY.issue_cert("client.test")
CA = AUTHORITY.cert_pem.bytes().decode()
CERT, KEY = (pem.bytes().decode() for pem in (CLIENT.cert_chain_pems[0], CLIENT.private_key_pem))


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def jwt(expires_in):
    return f"e30.{encoded(json.dumps({'exp': time.time() + expires_in})).rstrip('=')}.{SECRET}"


def plugin(script, **more):
    return {"exec": {"apiVersion": API, "command": sys.executable, "args": ["-c", script], **more}}


def answering(status, version=API):
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": status}
    return plugin(f"print({json.dumps(answer)!r})")


def provider(name, config):
    return {"auth-provider": {"name": name, "config": config}}


def save(path, user, cluster):
    parts = {"cluster": cluster, "user": user, "context": {"cluster": "a", "user": "a"}}
    lists = {f"{kind}s": [{"name": "a", kind: part}] for kind, part in parts.items()}
    path.write_text(yaml.safe_dump({"current-context": "a", **lists}))


async def read(options):
    return await kubernetes_access.find_credentials(DiscoveryUrl.parse(f"k8s://?{options}")).read()


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Lists Pods. Returns the Authorization header, and whether a certificate came with it."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for name, text in {"ca": CA, "cert": CERT, "key": KEY, "token": "filed\r\n"}.items():
        (tmp_path / name).write_text(text)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=CA)
    tls.verify_mode = ssl.CERT_OPTIONAL
    AUTHORITY.issue_cert("127.0.0.1", "api.test").configure_cert(tls)
    seen = []

    async def answer(request):
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})
        if request.path == "/token":
            form = dict(await request.post())
            is_known = request.headers["Authorization"] == f"Basic {encoded('me:pass')}"
            if is_known and form == {"grant_type": "refresh_token", "refresh_token": "good"}:
                return web.json_response({"id_token": "renewed"})
            return web.Response(status=400, text=str(form))
        seen.append(
            (request.headers.get("Authorization"), bool(request.get_extra_info("peercert")))
        )
        return web.json_response({"metadata": {}})

    async def run(user, cluster):
        async with serving(answer, tls) as url:
            user = json.loads(json.dumps(user).replace("ISSUER", url))
            save(
                tmp_path / "config", user, {"server": url, "certificate-authority": "ca"} | cluster
            )
            source = open_source(f"k8s://?selector=app&kubeconfig={tmp_path / 'config'}")
            async with aclosing(source.watch()) as listings:
                await anext(listings)
        return seen.pop()

    yield lambda user, cluster=None: asyncio.run(run(user, cluster or {}))
    assert list(scratch.iterdir()) == []


@asynccontextmanager
async def serving(handler, tls):
    server = RawTestServer(handler, host="127.0.0.1")
    await server.start_server(ssl=tls)
    try:
        yield str(server.make_url("/"))
    finally:
        await server.close()


FRESH = jwt(86_400)
OIDC = {
    "id-token": jwt(-1),
    "refresh-token": "good",
    "client-id": "me",
    "client-secret": "pass",
    "idp-issuer-url": "ISSUER",
    "idp-certificate-authority-data": encoded(CA),
}
GCLOUD = """-c 'print("{\\"credential\\": {\\"access_token\\": \\"new\\"}}")'"""
GCP = {"access-token": "old", "cmd-path": sys.executable, "cmd-args": GCLOUD}
ECHO = """
import json, os
request = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
print(json.dumps(request | {"status": {"token": os.environ["WORD"]}}))
"""
USERS = {
    "nobody": ({}, None, False),
    "token": ({"token": 123, "tokenFile": "absent"}, "Bearer 123", False),
    "token file": ({"tokenFile": "token"}, "Bearer filed", False),
    "password": ({"username": "me", "password": 1}, f"Basic {encoded('me:1')}", False),
    "files": ({"client-certificate": "cert", "client-key": "key"}, None, True),
    "data": (
        {"client-certificate-data": encoded(CERT), "client-key-data": encoded(KEY)},
        None,
        True,
    ),
    "plugin": (plugin(ECHO, env=[{"name": "WORD", "value": "said"}]), "Bearer said", False),
    "plugin's key": (answering({"clientCertificateData": CERT, "clientKeyData": KEY}), None, True),
    "oidc": (provider("oidc", {"id-token": FRESH}), f"Bearer {FRESH}", False),
    "old oidc": (provider("oidc", OIDC), "Bearer renewed", False),
    "gcp": (provider("gcp", GCP | {"expiry": "2999-01-01T00:00:00Z"}), "Bearer old", False),
    "old gcp": (provider("gcp", GCP | {"expiry": "2020-01-01T00:00:00Z"}), "Bearer new", False),
}


@pytest.mark.parametrize("name", USERS)
def test_each_kind_of_user(ask, name):
    user, *expected = USERS[name]
    assert list(ask(user)) == expected


@pytest.mark.parametrize(
    "cluster",
    [
        {"certificate-authority": "absent", "certificate-authority-data": encoded(CA)},
        {"certificate-authority": None, "insecure-skip-tls-verify": True},
        {"tls-server-name": "api.test"},
    ],
)
def test_each_way_to_trust_the_server(ask, cluster):
    assert ask({"token": "t"}, cluster) == ("Bearer t", False)


@pytest.mark.parametrize(
    ("user", "cluster", "complaint"),
    [
        ({}, {"certificate-authority": None}, "is not trusted"),
        ({}, {"tls-server-name": "other.test"}, "is not trusted"),
        ({}, {"certificate-authority": "absent"}, "no file .*absent"),
        ({}, {"server": None}, "names no server"),
        ({"token": [SECRET]}, {}, r"the user a is malformed: .*\$.token"),
        ({"token": f"{SECRET}\nHost: a"}, {}, "line break"),
        ({"tokenFile": "absent"}, {}, "cannot read .*absent"),
        ({"client-key-data": SECRET}, {}, "client-key-data is not base64"),
        ({"client-certificate": "cert", "client-key-data": encoded(SECRET)}, {}, "in client-key-d"),
        (plugin("", command="./absent"), {}, "cannot run .*/absent: No such file"),
        (plugin(f"print('{SECRET}'); exit('log in first')"), {}, "returned 1: log in first"),
        (plugin(f"print('{SECRET}')"), {}, "plugin cannot be read"),
        (answering({"clientKeyData": SECRET}), {}, "a certificate with its key"),
        (answering({"token": SECRET}, "v0"), {}, "speaks v0"),
        (provider("oidc", {"id-token": SECRET}), {}, "not a JWT"),
        (provider("oidc", OIDC | {"refresh-token": SECRET}), {}, "issuer answered 400"),
        (provider("oidc", OIDC | {"idp-certificate-authority-data": ""}), {}, "is not trusted"),
    ],
)
def test_a_fault_is_named_and_no_secret_is(ask, user, cluster, complaint):
    with pytest.raises(StokerError, match=complaint) as caught:
        ask(user, cluster)
    assert SECRET not in str(caught.value)


def test_the_first_file_wins_and_paths_start_at_their_own_file(tmp_path):
    first, second = tmp_path / "first", tmp_path / "more" / "second"
    second.parent.mkdir()
    (second.parent / "token").write_text("filed")
    proxy = "http://127.0.0.1:2"
    save(second, {"tokenFile": "token"}, {"server": "http://127.0.0.1:3"})
    first.write_text(f"""
        current-context: b
        contexts: [{{name: b, context: {{cluster: a, user: a, namespace: team}}}}]
        clusters: [{{name: a, cluster: {{server: "http://127.0.0.1:1/", proxy-url: "{proxy}"}}}}]
        users: [{{name: unused, user: broken}}]
    """)
    option = f"kubeconfig={os.pathsep.join(map(str, [tmp_path / 'absent', first, '', second]))}"
    access = asyncio.run(read(option))
    assert (access.server, access.proxy) == ("http://127.0.0.1:1", proxy)
    assert (access.namespace, access.authorization) == ("team", "Bearer filed")
    assert asyncio.run(read(f"{option}&context=a")).namespace == "default"


def test_a_plugin_that_hangs_holds_nothing_up_and_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes_access, "_PLUGIN_SECONDS", 0.5)
    script = f"import time; time.sleep(60)  # {tmp_path}"
    save(tmp_path / "config", plugin(script), {"server": "http://127.0.0.1:1"})

    def is_running():
        children = (child.as_dict(["cmdline"]) for child in psutil.Process().children())
        return any(script in (child["cmdline"] or ()) for child in children)

    async def run():
        with pytest.raises(StokerError, match="did not answer in time"):
            await read(f"kubeconfig={tmp_path / 'config'}")
        await asyncio.to_thread(wait_until, lambda: not is_running())

    asyncio.run(run())
