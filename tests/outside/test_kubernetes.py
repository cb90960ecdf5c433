"""deploy/kubernetes on a real API server, and discovery under its role. Tests play the kubelet."""

import asyncio
import base64
import copy
import json
import logging
import signal
import sys
import time
from contextlib import aclosing
from pathlib import Path

import pytest
from support.access import FLEET_KEY
from support.control_plane import ApiServer, Etcd, free_ports
from support.routing import BLOCK_SIZE, Router, fresh_tokens
from support.server import PATIENCE, Server, wait_until
from support.transfer import started, total

from stoker import StokerError
from stoker.router.fleet.discovery import kubernetes
from stoker.router.fleet.discovery.source import open_source

pytestmark = pytest.mark.outside

MANIFESTS = Path(__file__).parents[2] / "deploy" / "kubernetes"
ROLES = MANIFESTS.with_name("kubernetes-roles")
NAMESPACE = "serving"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
API_KEY = "client-key"


class Cluster(ApiServer):
    def install(self):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        keys = {"api-key": API_KEY, "fleet-key": FLEET_KEY}
        secret = {"metadata": {"name": "stoker"}, "stringData": keys}
        self.call("POST", f"{CORE}/secrets", secret)
        self.apply(MANIFESTS)

    def apply(self, folder):
        self.kubectl("apply", "-n", NAMESPACE, "--validate=strict", "-k", folder)

    def get(self, group, kind, name):
        return self.call("GET", f"/apis/{group}/namespaces/{NAMESPACE}/{kind}/{name}")

    def template(self, role):
        return self.get("apps/v1", "deployments", f"stoker-{role}")["spec"]["template"]

    def add_pod(self, name, ip, *, role="worker", port=8000, labels=None, ready=True):
        pod = copy.deepcopy(self.template(role))
        pod["metadata"] |= {"name": name} | ({"labels": labels} if labels else {})
        pod["spec"]["nodeName"] = "node"  # without one, deleting it skips the grace period
        pod["spec"]["containers"][0]["ports"][0]["containerPort"] = port
        self.call("POST", f"{CORE}/pods", pod)
        self.set_status(name, ip, ready)

    def set_status(self, name, ip, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": ip, "conditions": conditions}
        self.call("PATCH", f"{CORE}/pods/{name}/status", {"status": status})

    def remove_pod(self, name):
        self.call("DELETE", f"{CORE}/pods/{name}?gracePeriodSeconds=0")

    def token(self):
        account = self.template("router")["spec"]["serviceAccountName"]
        made = self.call("POST", f"{CORE}/serviceaccounts/{account}/token", {"spec": {}})
        return made["status"]["token"]

    def mount_account(self, folder):
        (folder / "token").write_text(self.token())
        (folder / "namespace").write_text(NAMESPACE)
        (folder / "ca.crt").write_bytes(self.authority[0].read_bytes())

    def container(self, role):
        """Its arguments, on loopback, and its variables."""
        (container,) = self.template(role)["spec"]["containers"]
        variables = {}
        for source in container.get("envFrom", ()):
            name = source["configMapRef"]["name"]
            variables |= self.call("GET", f"{CORE}/configmaps/{name}")["data"]
        for each in container["env"]:
            wanted = each["valueFrom"]["secretKeyRef"]
            data = self.call("GET", f"{CORE}/secrets/{wanted['name']}")["data"]
            if wanted["key"] in data or not wanted.get("optional"):
                variables[each["name"]] = base64.b64decode(data[wanted["key"]]).decode()
        arguments = [each for each in container["args"][1:] if each != "--host=0.0.0.0"]
        return [*arguments, "--port=0"], variables

    def worker(self, role, checkpoint):
        flags, variables = self.container(role)
        variables |= {"STOKER_MODEL": checkpoint, "STOKER_KV_CACHE_TOKENS": 2048}
        worker = Server(*flags, env=variables, wait=False)
        worker.api_key = API_KEY
        return worker

    def router(self, account):
        flags, variables = self.container("router")
        router = Router([], *(f"{each}&{account}" if "k8s://" in each else each for each in flags))
        router._env |= variables
        router.api_key = API_KEY
        return router

    def probe(self, role, server):
        (container,) = self.template(role)["spec"]["containers"]
        paths = (container[f"{kind}Probe"]["httpGet"]["path"] for kind in PROBES)
        return [server.request("GET", path, None, {"Authorization": ""}).status for path in paths]


PROBES = "startup", "liveness", "readiness"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Etcd(folder) as etcd, Cluster(folder, etcd) as server:
        server.install()
        yield server


@pytest.fixture
def account(cluster, tmp_path, monkeypatch):
    """The option that gives a source the router's service account."""
    cluster.mount_account(tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    return f"service_account={tmp_path}"


def watching(url, steps):
    """Runs `steps(until)`, where `until(*hosts)` waits for a listing of just those."""

    async def run():
        async with asyncio.timeout(PATIENCE), aclosing(open_source(url).watch()) as listings:

            async def until(*hosts):
                while await anext(listings) != {f"http://{host}:8000,ranks=1" for host in hosts}:
                    pass

            await steps(until)

    asyncio.run(run())


def test_the_role_allows_no_more_than_discovery_needs(cluster):
    def rights(name, namespace):
        user = f"--as=system:serviceaccount:{NAMESPACE}:{name}"
        table = cluster.kubectl("auth", "can-i", "--list", "-n", namespace, user)
        return {" ".join(line.split()) for line in table.splitlines()}

    anyone = rights("nobody", NAMESPACE)
    assert rights("stoker-router", NAMESPACE) - anyone == {"pods [] [] [list watch]"}
    assert rights("stoker-router", "default") == anyone


def test_the_manifests_run_a_fleet(cluster, account, tiny_llama):
    with (
        started(cluster.worker("worker", tiny_llama)) as (worker,),
        cluster.router(account) as router,
    ):
        assert cluster.probe("worker", worker) == [200, 200, 200]
        assert cluster.probe("router", router) == [200, 200, 503]
        scaler = cluster.get("autoscaling/v2", "horizontalpodautoscalers", "stoker-worker")
        metric = scaler["spec"]["metrics"][0]["pods"]["metric"]["name"]
        assert metric in {sample.name for sample in worker.samples()}

        (unused,) = free_ports(1)
        cluster.add_pod("router", "127.0.0.1", role="router", port=unused)
        cluster.add_pod("loading", "127.0.0.1", port=unused, ready=False)
        cluster.add_pod("worker", "127.0.0.1", port=worker.port)
        wait_until(lambda: cluster.probe("router", router) == [200, 200, 200])
        assert router.workers().keys() == {worker.url}
        assert router.place(prompt="Hi")[0] == worker.url

        cluster.set_status("worker", "127.0.0.1", ready=False)
        wait_until(lambda: not router.workers())
        cluster.set_status("worker", "127.0.0.1", ready=True)
        wait_until(lambda: router.get("/health").status == 200)

        cluster.stop()
        try:
            wait_until(lambda: router.total("router_discovery_up") == 0)
            assert router.place(prompt="Hi")[0] == worker.url
        finally:
            cluster.start()
        wait_until(lambda: router.total("router_discovery_up") == 1)
        ending = cluster.call("DELETE", f"{CORE}/pods/worker")
        assert ending["status"]["conditions"][0]["status"] == "True"
        wait_until(lambda: not router.workers())
        assert "Traceback" not in router.log


@pytest.fixture
def with_roles(cluster):
    cluster.apply(ROLES)
    yield
    cluster.apply(MANIFESTS)


def test_roles_and_a_rolling_update(cluster, with_roles, account, tiny_llama):
    specs = [
        cluster.get("apps/v1", "deployments", f"stoker-{each}") for each in ("prefill", "worker")
    ]
    one, other = (json.dumps(each["spec"] | {"replicas": 1}, sort_keys=True) for each in specs)
    other = other.replace('component": "worker', 'component": "prefill')
    other = other.replace("--role=decode", "--role=prefill")
    assert one == other
    assert specs[1]["spec"]["minReadySeconds"] > 0
    scaler = cluster.get("autoscaling/v2", "horizontalpodautoscalers", "stoker-worker")
    assert scaler["spec"]["scaleTargetRef"]["name"] == "stoker-worker"

    roles = "prefill", "worker", "worker"
    with (
        started(*(cluster.worker(role, tiny_llama) for role in roles)) as (prefill, old, new),
        cluster.router(account) as router,
    ):

        def add(name, worker, role="worker"):
            cluster.add_pod(name, "127.0.0.1", role=role, port=worker.port)
            wait_until(lambda: router.workers().get(worker.url, {}).get("kv_events") == "exact")

        add("prefill", prefill, "prefill")
        add("outgoing", old)
        prompt = fresh_tokens(10 * BLOCK_SIZE + 1)
        assert router.place(prompt=prompt) == (old.url, 0, 0)
        assert total(old, "remote_prefills") == 1

        add("incoming", new)
        time.sleep(1)  # of minReadySeconds
        cluster.call("DELETE", f"{CORE}/pods/outgoing")
        wait_until(lambda: old.url not in router.workers())
        old.process.send_signal(signal.SIGTERM)
        assert old.process.wait(PATIENCE) == 0
        assert f"Handed {10 * BLOCK_SIZE} cached tokens over to {new.url}" in old.log
        assert new.complete(prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"] == {
            "cached_tokens": 10 * BLOCK_SIZE
        }


def test_an_expired_watch_lists_again(cluster, account, caplog):
    caplog.set_level(logging.INFO, "stoker")
    labels = {"app": "expiring"}
    cluster.add_pod("old", "127.0.0.2", labels=labels)

    async def steps(until):
        await until("127.0.0.2")
        # The watch is yet to begin, and a new server knows of no change from before its start.
        cluster.remove_pod("old")
        cluster.add_pod("new", "127.0.0.3", labels=labels)
        cluster.stop()
        cluster.start()
        await until("127.0.0.3")
        assert "has expired" in caplog.text
        cluster.add_pod("newer", "127.0.0.4", labels=labels)
        await until("127.0.0.3", "127.0.0.4")

    watching(f"k8s://{NAMESPACE}?selector=app in (expiring,other)&{account}", steps)


def test_each_watch_resumes_with_the_newest_token(cluster, account, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "_WATCH_SECONDS", 1)
    labels = {"app": "rotating"}

    async def steps(until):
        await until()
        cluster.add_pod("first", "127.0.0.2", labels=labels)
        await until("127.0.0.2")
        await asyncio.sleep(1.5)  # that watch ends
        cluster.add_pod("second", "127.0.0.3", labels=labels)
        await until("127.0.0.2", "127.0.0.3")
        (tmp_path / "token").write_text("rotated")
        with pytest.raises(StokerError, match="answered 401"):
            await until()

    watching(f"k8s://?selector=app=rotating&{account}", steps)


@pytest.mark.parametrize("kind", ["certificate", "token", "plugin"])
def test_kubeconfig(cluster, tmp_path, monkeypatch, kind):
    api, token = "client.authentication.k8s.io/v1", cluster.token()
    answer = {"apiVersion": api, "kind": "ExecCredential", "status": {"token": token}}
    script = f"import json; print(json.dumps({answer}))"
    plugin = {"apiVersion": api, "command": sys.executable, "args": ["-c", script]}
    user = {"token": {"token": token}, "plugin": {"exec": plugin}}.get(kind)
    text = f"\ufeff# Saved on Windows\n\n{cluster.config_text(user, NAMESPACE)}"
    (tmp_path / "config").write_text(text, newline="\r\n")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    cluster.add_pod(kind, "127.0.0.2", labels={"app": kind})
    watching(f"k8s://?selector=app={kind}", lambda until: until("127.0.0.2"))


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("default?selector=app", '403: .*cannot list resource "pods"'),
        ("?selector=app in", "400: unable to parse"),
    ],
)
def test_refusals_are_quoted(account, place, cause):
    with pytest.raises(StokerError, match=cause):
        watching(f"k8s://{place}&{account}", lambda until: until())
