"""Real etcd and kube-apiserver, on loopback."""

import base64
import json
import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection

import pytest
import yaml

from support.server import PATIENCE, wait_until


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def openssl(*arguments):
    subprocess.run([program("openssl"), *map(str, arguments)], check=True, capture_output=True)


def certificate(folder, name, subject, authority=None):
    """Returns its file and its key's. It is for 127.0.0.1, or without `authority`, is one."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    flags = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", subject]
    if authority:
        flags += ["-CA", authority[0], "-CAkey", authority[1]]
        flags += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    openssl("req", "-x509", "-days", 2, "-out", cert, "-keyout", key, *flags)
    return cert, key


class Daemon:
    """Runs `command` for the length of a `with` block. It can be stopped and started again."""

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        log = self.folder / f"{type(self).__name__}.log"
        with log.open("a") as file:
            self.process = subprocess.Popen(self.command, stdout=file, stderr=subprocess.STDOUT)

        def is_ready():
            assert self.process.poll() is None, log.read_text()[-3000:]
            return self.is_ready()

        wait_until(is_ready)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Etcd(Daemon):
    def __init__(self, folder, tls=None, ports=None, name="one", cluster=None):
        """With `tls`, which is an authority, a certificate and its key, clients need one too."""
        self.folder = folder
        self.data = folder / f"etcd-{name}"
        self.port, peer_port = ports or free_ports(2)
        # Members of a cluster must not take a busy machine for the leader's death.
        beat = 100 if cluster else 20  # ms
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        peer = f"http://127.0.0.1:{peer_port}"
        self.command = [
            *(program("etcd"), f"--data-dir={self.data}", f"--name={name}"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster={cluster or f'{name}={peer}'}",
            *(f"--heartbeat-interval={beat}", f"--election-timeout={5 * beat}"),
        ]
        self.client = [program("etcdctl"), f"--endpoints={self.url}", "--command-timeout=60s"]
        if tls:
            ca, cert, key = tls
            self.command += [f"--trusted-ca-file={ca}", f"--cert-file={cert}", f"--key-file={key}"]
            self.command += ["--client-cert-auth", "--bcrypt-cost=4"]
            self.client += [f"--cacert={ca}", f"--cert={cert}", f"--key={key}"]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0 and self.entries() is not None

    def ctl(self, *arguments):
        result = subprocess.run(
            [*self.client, *arguments], capture_output=True, text=True, timeout=PATIENCE
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def is_leader(self):
        status = json.loads(self.ctl("endpoint", "status", "--write-out=json"))[0]["Status"]
        return status.get("leader") == status["header"]["member_id"]

    def entries(self):
        return self.ctl("get", "--prefix", "--keys-only", "/fleet/").split()


@contextmanager
def etcd_cluster(folder):
    """Yields three members, the leader first."""
    ports = free_ports(6)
    pairs = dict(zip("abc", zip(ports[:3], ports[3:], strict=True), strict=True))
    cluster = ",".join(f"{name}=http://127.0.0.1:{pair[1]}" for name, pair in pairs.items())
    members = [Etcd(folder, None, pair, name, cluster) for name, pair in pairs.items()]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:  # none is ready without another
            list(pool.map(stack.enter_context, members))
        yield sorted(members, key=Etcd.is_leader, reverse=True)


class ApiServer(Daemon):
    """It has no kubelet and no controllers, so a test makes the Pods and sets their status."""

    def __init__(self, folder, etcd):
        self.folder = folder
        (self.port,) = free_ports(1)
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority = certificate(folder, "cluster", "/CN=cluster")
        cert, key = certificate(folder, "api", "/CN=api", self.authority)
        self.admin = certificate(folder, "admin", "/CN=admin/O=system:masters", self.authority)
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(self.config_text())
        self._tls = ssl.create_default_context(cafile=self.authority[0])
        self._tls.load_cert_chain(*self.admin)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.command = [
            *(program("kube-apiserver"), f"--etcd-servers={etcd.url}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--secure-port={self.port}", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"),
            *(f"--client-ca-file={self.authority[0]}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={cert}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=local", "--service-cluster-ip-range=10.0.0.0/24"),
            "--disable-admission-plugins=ServiceAccount",
        ]

    def config_text(self, user=None, namespace="default"):
        """A kubeconfig, by default the administrator's."""
        cluster = {"server": self.url, "certificate-authority": str(self.authority[0])}
        cert, key = (base64.b64encode(each.read_bytes()).decode() for each in self.admin)
        user = user or {"client-certificate-data": cert, "client-key-data": key}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        parts = {"cluster": cluster, "user": user, "context": context}
        lists = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        return yaml.safe_dump({"apiVersion": "v1", "current-context": "test", **lists})

    def is_ready(self):
        try:
            return self.request("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def request(self, method, path, body=None):
        """As the administrator. Returns the status and the text."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = HTTPSConnection("127.0.0.1", self.port, timeout=PATIENCE, context=self._tls)
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def call(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def kubectl(self, *arguments):
        own = f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'kubectl'}"
        command = [program("kubectl"), *own, "--warnings-as-errors", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode == 0, result.stderr
        return result.stdout
