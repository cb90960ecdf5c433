"""`--discover` URLs, the choice of a Pod's ports, and DNS."""

import asyncio
import socket
from contextlib import aclosing

import msgspec
import pytest
from support.routing import Router
from support.server import error_line, run_stoker
from support.tensors import floats, infer, serving_functions

import stoker
from stoker import StokerError
from stoker.router.fleet.address import Address
from stoker.router.fleet.discovery.pods import Pod, PortChoice
from stoker.router.fleet.discovery.source import open_source
from stoker.router.fleet.discovery.url import DiscoveryUrl

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))


def first_listing(url):
    async def run():
        async with aclosing(open_source(url).watch()) as listings:
            return await anext(listings)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        (f"http://me:{SECRET}@localhost", "must be like"),
        (f"me:{SECRET}@localhost", "must be like"),
        ("etcd://", "needs a host"),
        ("etcd://localhost:0", "needs a host"),
        ("etcd://localhost:1,", "needs a host"),
        (f"etcd://me:{SECRET}/fleet", "needs a host"),
        (f"etcd://me:1/{SECRET}@localhost", "%2F"),
        ("etcd://me@localhost", "password_file="),
        (f"etcd://:{SECRET}@localhost", "password_file="),
        ("etcd://me@localhost?password_file=/absent", "cannot read /absent"),
        (f"etcd://localhost?password={SECRET}", "no option 'password'"),
        ("etcd://localhost?ttl=1", "ttl must be from 2"),
        ("etcd://localhost?ttl=5&ttl=6", "needs one value"),
        ("etcd://localhost?cacert=/absent", "no file /absent"),
        (f"etcd://localhost?cacert={__file__}", "cannot read certificates"),
        (f"etcd://localhost?cert={__file__}", "cannot use the certificate"),
        (f"etcd://localhost?cacert={__file__}&tls=false", "tls must be true"),
        ("etcd://localhost?key=file", "needs cert="),
        ("k8s://team", "needs a label selector"),
        ("k8s://team/pods?selector=app", "name of a namespace"),
        ("k8s://team?selector=app&port=70000", "port must be"),
        ("k8s://team?selector=app", "no kubeconfig at"),
        ("k8s://team?selector=app&service_account=/absent", "KUBERNETES_SERVICE_HOST"),
        (f"dns://me:{SECRET}@localhost", "no user or password"),
        ("dns://localhost/name", "no path"),
        ("dns://localhost?replay=1", "needs events="),
        ("dns://localhost?scheme=ftp", "http or https"),
    ],
)
def test_bad_urls(url, complaint):
    with pytest.raises(StokerError, match=complaint) as caught:
        open_source(url)
    assert SECRET not in str(caught.value)


def test_a_worker_registers_only_in_etcd():
    flags = "--port", 0, "--triton", "127.0.0.1:1", "--discover", "k8s://team?selector=app"
    result = run_stoker("triton-worker", *flags)
    assert "only the router needs the flag" in error_line(result)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f'users:\n- user: {{token: "{SECRET}}}\n', "is not valid YAML"),
        (f"current-context: a\ncontexts: [{{name: a, b: {SECRET}}}]", "has no key context"),
        ("current-context: a", "has no .* a"),
        ("", "malformed"),
    ],
)
def test_a_bad_kubeconfig_is_not_quoted(tmp_path, text, complaint):
    (tmp_path / "config").write_text(text)
    with pytest.raises(StokerError, match=complaint) as caught:
        first_listing("k8s://?selector=app")
    assert SECRET not in str(caught.value)


def pod_worker(options, ports, ip="127.0.0.2"):
    ports = [{"name": name, "containerPort": port} for name, port in ports.items()]
    pod = {"metadata": {}, "spec": {"containers": [{}, {"ports": ports}]}, "status": {"podIP": ip}}
    choice = PortChoice.of(DiscoveryUrl.parse(f"k8s://?{options}"))
    return Address.parse(choice.worker(msgspec.convert(pod, Pod)))


@pytest.mark.parametrize(
    ("options", "ports", "expected"),
    [
        ("", {}, "IP:8000"),
        ("", {"api": 1}, "IP:1"),
        ("", {"metrics": 1, "http": 2}, "IP:2"),
        ("", {"metrics": 1, "api": 8000}, "IP:8000"),
        ("port=api&scheme=https", {"http": 1, "api": 2}, "https://IP:2"),
        ("port=3&events=4&ranks=2", {"http": 1}, "IP:3,events=tcp://IP:4,ranks=2"),
        (
            "",
            {"api": 1, "kv-events": 2, "kv-replay": 3},
            "IP:1,events=tcp://IP:2,replay=tcp://IP:3",
        ),
        ("events=zmq", {"zmq": 1, "api": 2}, "IP:2,events=tcp://IP:1"),
    ],
)
def test_a_pods_ports(options, ports, expected):
    assert pod_worker(options, ports) == Address.parse(expected.replace("IP", "127.0.0.2"))
    assert pod_worker(options, ports, "::1") == Address.parse(expected.replace("IP", "[::1]"))


@pytest.mark.parametrize(("options", "complaint"), [("", "several ports"), ("port=c", "named c")])
def test_a_pods_port_is_not_guessed(options, complaint):
    with pytest.raises(StokerError, match=complaint):
        pod_worker(options, {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("answers", "hosts"),
    [(["127.0.0.2", "::1", "127.0.0.3"], ["127.0.0.2", "127.0.0.3"]), (["::1"], ["[::1]"])],
)
def test_each_address_of_a_name_is_a_worker(monkeypatch, answers, hosts):
    found = [(0, 0, 0, "", (each, 1)) for each in answers]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert set(map(Address.parse, first_listing("dns://workers:1?events=2"))) == {
        Address(f"http://{host}:1", f"tcp://{host}:2") for host in hosts
    }


def test_a_failed_lookup_is_an_outage_and_not_an_empty_fleet(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(StokerError, match="cannot look up workers: Name or"):
        first_listing("dns://workers")


def test_an_unreadable_entry_in_etcd_hides_no_other():
    entries = {b"text": b"no JSON", b"bare": b"{}", b"good": b'{"version": 1, "url": "http://a:1"}'}
    assert open_source("etcd://127.0.0.1:1")._listing(entries) == {"http://a:1"}


def test_a_router_joins_its_flags_and_its_sources():
    spec = ("FP32", [-1])
    stoker.register_model("found", lambda x: -x, inputs={"x": spec}, outputs={"y": spec})
    with (
        serving_functions("found") as given,
        serving_functions("found") as found,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        etcd = f"127.0.0.1:{closed.getsockname()[1]}/fleet"
        urls = f"dns://localhost:{found.port}", f"etcd://me:{SECRET}@{etcd}"
        with Router([given], *(f"--discover={url}" for url in urls)) as router:
            assert router.workers().keys() == {given.url, found.url}
            given.stop()
            assert infer(router, "found", {"x": floats(2)})["y"].tolist() == [-2]
            dns, down = router.get("/workers").json["discovery"]
            assert dns == {"source": urls[0], "workers": 1, "problem": None}
            assert down["source"] == f"etcd://{etcd}"
            assert "Connection refused" in down["problem"]
            assert SECRET not in router.log + router.get("/metrics").text
