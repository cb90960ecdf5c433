"""Real etcd and kube-apiserver, on loopback."""

import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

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
    def __init__(self, folder, tls=None):
        """With `tls`, which is an authority, a certificate and its key, clients need one too."""
        self.folder = folder
        self.data = folder / "etcd-data"
        self.port, peer_port = free_ports(2)
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        peer = f"http://127.0.0.1:{peer_port}"
        self.command = [
            *(program("etcd"), f"--data-dir={self.data}", "--name=one"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            *(f"--initial-cluster=one={peer}", "--heartbeat-interval=20", "--election-timeout=100"),
        ]
        self.client = [program("etcdctl"), f"--endpoints={self.url}", "--command-timeout=60s"]
        if tls:
            ca, cert, key = tls
            self.command += [f"--trusted-ca-file={ca}", f"--cert-file={cert}", f"--key-file={key}"]
            self.command += ["--client-cert-auth", "--bcrypt-cost=4"]
            self.client += [f"--cacert={ca}", f"--cert={cert}", f"--key={key}"]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0 and self.keys() is not None

    def ctl(self, *arguments):
        result = subprocess.run(
            [*self.client, *arguments], capture_output=True, text=True, timeout=PATIENCE
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def keys(self):
        return self.ctl("get", "--prefix", "--keys-only", "/fleet/").split()
