"""Workers that register in a real etcd, and routers that find them there."""

import json
import shutil
import signal
from contextlib import ExitStack

import pytest
from support.control_plane import Etcd, certificate, free_ports, program
from support.registered import assert_served, tensor_worker, wait_for_workers
from support.repositories import ECHO, write_python, x_to_y
from support.routing import Router, Worker
from support.server import PATIENCE, Server, wait_until
from support.tensors import floats, infer

import stoker

pytestmark = pytest.mark.outside


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


def problem(router):
    (source,) = router.get("/workers").json["discovery"]
    return source["problem"]


def test_workers_come_and_go(etcd, tiny_llama):
    url = f"etcd://{etcd.address}/fleet"
    with (
        tensor_worker(f"{url}?ttl=3600") as tensors,
        tensor_worker(f"{url}/other"),
        Router([], "--discover", url) as router,
    ):
        assert router.workers().keys() == {tensors.url}
        assert_served(router)
        with Worker(tiny_llama, "--discover", f"{url}?ttl=2") as language:
            wait_for_workers(router, tensors, language)
            assert router.place(prompt="Hi")[0] == language.url
        wait_for_workers(router, tensors)  # it was killed, so its lease ran out
        tensors.stop()  # its lease had an hour left
        wait_for_workers(router)
        assert not any("/fleet/workers/" in key for key in etcd.entries())


def test_a_signalled_worker_revokes_its_lease(etcd, tiny_llama):
    with Worker(tiny_llama, "--discover", f"etcd://{etcd.address}/fleet?ttl=3600") as worker:
        key = f"/fleet/workers/127.0.0.1:{worker.port}"
        assert json.loads(etcd.ctl("get", "--print-value-only", key)) == {
            "version": 1,
            "url": worker.url,
        }
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait(PATIENCE) == 0
        assert etcd.entries() == []
        assert "found 0 leases" in etcd.ctl("lease", "list")


def test_a_triton_worker_registers(etcd, tmp_path):
    class TritonWorker(Server):
        subcommand = "triton-worker"

    url, repository = f"etcd://{etcd.address}/fleet?ttl=3600", tmp_path / "repository"
    repository.mkdir()
    write_python(repository, "echo", x_to_y(), ECHO)
    flags = "--tritonserver", program("tritonserver"), "--model-repository", repository
    with Router([], "--discover", url) as router, TritonWorker(*flags, "--discover", url) as worker:
        try:
            wait_for_workers(router, worker)
            assert infer(router, "echo", {"x": floats(2)})["y"].tolist() == [2]
        finally:
            worker.process.terminate()  # a kill would leave Triton behind
            assert worker.process.wait(PATIENCE) == 0
        wait_for_workers(router)


def test_routing_outlives_etcd_and_its_data(etcd):
    (dead_port,) = free_ports(1)
    url = f"etcd://127.0.0.1:{dead_port},{etcd.address}/fleet?ttl=2"
    with ExitStack() as stack:
        first = stack.enter_context(tensor_worker(url))
        router = stack.enter_context(Router([], "--discover", url))
        etcd.stop()
        wait_until(lambda: problem(router))
        assert router.total("router_discovery_up") == 0
        second = stack.enter_context(tensor_worker(url))
        assert_served(router)
        etcd.start()
        wait_for_workers(router, first, second)
        assert router.total("router_discovery_up") == 1

        etcd.stop()
        wait_until(lambda: problem(router))
        shutil.rmtree(etcd.data)
        etcd.start()
        wait_until(
            lambda: assert_served(router) or (len(etcd.entries()) == 2 and not problem(router))
        )

        for lease in etcd.ctl("lease", "list").splitlines()[1:]:
            etcd.ctl("lease", "revoke", lease)
        wait_until(lambda: assert_served(router) or len(etcd.entries()) == 2)
        etcd.ctl("del", "--prefix", "/fleet/")
        wait_until(lambda: assert_served(router) or len(etcd.entries()) == 2)
        assert router.log.count(" is in: ") == 2
        assert "Traceback" not in router.log


def test_entries_written_by_hand(etcd):
    with (
        tensor_worker(None, port=0) as worker,
        Router([], "--discover", f"etcd://{etcd.address}/fleet") as router,
    ):
        bad = {
            "text": "not JSON",
            "newer": json.dumps({"version": 2, "url": worker.url}),
            "secret": json.dumps({"version": 1, "url": "http://me:hunter2@127.0.0.1:1"}),
        }
        for name, value in bad.items():
            etcd.ctl("put", f"/fleet/workers/{name}", value)
        etcd.ctl("put", "/fleet/workers/good", json.dumps({"version": 1, "url": worker.url}))
        wait_for_workers(router, worker)
        assert router.log.count(" skips ") == len(bad)
        assert "its version is 2" in router.log
        assert "hunter2" not in router.log


def test_tls_and_credentials(tmp_path):
    authority = certificate(tmp_path, "ca", "/CN=authority")
    own = certificate(tmp_path, "etcd", "/O=etcd", authority)
    cert, key = certificate(tmp_path, "client", "/O=stoker", authority)
    password = tmp_path / "password"
    password.write_bytes("\ufeffs3/cr@t é\r\n".encode())
    with Etcd(tmp_path, (authority[0], *own)) as etcd:
        etcd.ctl("user", "add", "root:root")
        etcd.ctl("user", "grant-role", "root", "root")
        for user, access in (("router", "read"), ("worker", "readwrite")):
            etcd.ctl("user", "add", f"{user}:s3/cr@t é")
            etcd.ctl("role", "add", user)
            etcd.ctl("role", "grant-permission", user, "--prefix", access, "/fleet/")
            etcd.ctl("user", "grant-role", user, user)
        etcd.ctl("auth", "enable")
        etcd.client.append("--user=root:root")

        bare = f"{etcd.address}/fleet?ttl=2&cert={cert}&key={key}"
        place = f"{bare}&cacert={authority[0]}"
        for url, cause in {
            place: "needs a user",
            f"worker:wrong@{place}": "authentication failed",
            f"router@{place}&password_file={password}": "permission denied",
            f"worker@{bare}&password_file={password}": "is not trusted",
        }.items():
            with pytest.raises(stoker.StokerError, match=cause):
                tensor_worker(f"etcd://{url}").start()

        as_worker = f"etcd://worker@{place}&password_file={password}"
        with (
            tensor_worker(as_worker) as first,
            Router([], "--discover", f"etcd://router:s3%2Fcr%40t%20é@{place}") as router,
        ):
            assert_served(router)
            etcd.stop()  # its tokens go with it
            etcd.start()
            with tensor_worker(as_worker) as second:
                wait_for_workers(router, first, second)
            assert "s3" not in router.log + router.get("/workers").text
            assert "s3" not in router.get("/metrics").text
