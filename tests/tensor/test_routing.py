"""Tensor workers behind a router."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from support.repositories import write_common_models
from support.routing import Router
from support.server import PATIENCE, Server, run_stoker, wait_until
from support.tensors import (
    SAMPLES,
    TensorStream,
    assert_same,
    floats,
    index_of,
    infer,
    refused,
    serving_functions,
    streamed,
)

import stoker

VECTOR = "FP32", [-1]
X_TO_Y = {"inputs": {"x": VECTOR}, "outputs": {"y": VECTOR}}
X = {"x": floats(1)}
ADMIN_KEY = "admin-secret"

# A user's script, in which any use of the network beyond loopback is an error.
SCRIPT = """
import os, sys, time

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        os._exit(9)
    if event == "socket.connect" and arguments[1][0] != "127.0.0.1":
        os._exit(9)

sys.addaudithook(only_loopback)
import stoker

specs = {"inputs": {"x": ("FP32", [-1])}, "outputs": {"y": ("FP32", [-1])}}
stoker.register_model("acme/double", lambda x: 2 * x, **specs)

@stoker.register_model("fragile", **specs)
def fragile(x):
    print("It has begun", flush=True)
    time.sleep(1000)

@stoker.register_model("stall", **specs)
def stall(x):
    yield x
    time.sleep(1000)

server = stoker.ModelServer(router=sys.argv[2])
getattr(server, sys.argv[1])()
assert "huggingface_hub" not in sys.modules
"""
PROGRAM = [sys.executable, "-c", SCRIPT]


class Script(Server):
    subcommand = "run"
    address_line = r"Serving .* at http://127\.0\.0\.1:(\d+)"

    def __init__(self, router):
        env = {"STOKER_ADMIN_KEY": ADMIN_KEY, "HF_ENDPOINT": router.url + "/no-hub"}
        super().__init__(router.url, program=PROGRAM, env=env)


@pytest.fixture(scope="module")
def router():
    with Router([], "--admin-key", ADMIN_KEY, "--grpc-port", 0, "--api-key", "client") as running:
        running.api_key = "client"
        yield running


@pytest.fixture(scope="module")
def open_router():
    with Router([], "--admin-key", ADMIN_KEY, "--grpc-port", 0) as running:
        yield running


def joining(router, name, function, admin_key=ADMIN_KEY, **options):
    stoker.register_model(name, function, **X_TO_Y)
    return serving_functions(name, router=router.url, admin_key=admin_key, **options)


def test_a_script_needs_no_hub_and_leaves_the_router_on_sigterm(router):
    with Script(router) as worker:
        for protocol in ("http", "grpc"):
            assert infer(router, "acme/double", X, protocol)["y"] == 2
        worker.process.terminate()
        assert worker.process.wait() == 0, worker.log
    assert worker.url not in router.workers()
    with refused(404):
        infer(router, "acme/double", X)


def test_a_script_leaves_the_router_when_it_ends(router):
    result = run_stoker("start", router.url, program=PROGRAM, env={"STOKER_ADMIN_KEY": ADMIN_KEY})
    assert (result.returncode, result.stderr) == (0, "")
    assert router.workers() == {}


def test_joining_needs_the_admin_key(router):
    for key in ("wrong", router.api_key):
        with pytest.raises(stoker.StokerError, match="admin key is missing or wrong"):
            ExitStack().enter_context(joining(router, "intruder", lambda x: x, key))
    with joining(router, "member", lambda x: x, api_key="its own") as worker:
        assert router.request("DELETE", "/admin/workers", {"url": worker.url}).status == 401
        assert infer(router, "member", X)["y"] == 1
        assert list(index_of(router)) == ["member"]


def test_joining_is_off_without_an_admin_key_but_listed_workers_serve():
    stoker.register_model("listed", lambda x: x, **X_TO_Y)
    with serving_functions("listed") as worker, Router([worker]) as router:
        assert infer(router, "listed", X)["y"] == 1
        with pytest.raises(stoker.StokerError, match="joining is off"):
            ExitStack().enter_context(joining(router, "other", lambda x: x))


def test_a_worker_joins_a_restarted_router_again():
    with ExitStack() as workers:
        with Router([], "--admin-key", ADMIN_KEY) as first:
            workers.enter_context(joining(first, "loyal", lambda x: x))
        with Router([], "--admin-key", ADMIN_KEY, "--port", first.port) as second:
            wait_until(lambda: second.get("/v2/models/loyal/ready").status == 200)
            assert infer(second, "loyal", X)["y"] == 1


def test_a_worker_that_the_router_cannot_reach_is_told(router):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(stoker.StokerError, match="cannot be reached"):
            ExitStack().enter_context(joining(router, "lost", lambda x: x, advertise_url=url))


def test_requests_go_to_the_worker_with_the_fewest(router):
    started, release = threading.Event(), threading.Event()

    def numbered(number):
        def model(x):
            if x[0] == 0:
                started.set()
                release.wait(PATIENCE)
            return [number]

        return joining(router, "which", model)

    def which(value=1):
        return infer(router, "which", {"x": floats(value)})["y"].item()

    with numbered(0), numbered(1), ThreadPoolExecutor() as pool:
        assert sorted(which() for _ in range(4)) == [0, 0, 1, 1]
        slow = pool.submit(which, 0)
        started.wait(PATIENCE)
        others = {which() for _ in range(4)}
        release.set()
        assert others == {1 - slow.result()}
        (report,) = router.get("/v2/models/which/stats").json["model_stats"]
        assert report["inference_count"] == 9


def test_a_worker_that_leaves_finishes_its_requests(router):
    started, release = threading.Event(), threading.Event()

    def model(x):
        started.set()
        release.wait(PATIENCE)
        return x

    with joining(router, "slow", model) as worker, ThreadPoolExecutor() as pool:
        running = pool.submit(infer, router, "slow", X)
        started.wait(PATIENCE)
        pool.submit(worker.stop)
        wait_until(lambda: worker.url not in router.workers())
        release.set()
        assert running.result()["y"] == 1


def test_a_dead_workers_request_is_retried_and_its_stream_ends(open_router):
    router = open_router
    with ThreadPoolExecutor() as pool, Script(router) as doomed, TensorStream(router) as stream:
        stream.send("stall", X)
        assert stream.receive().as_numpy("y") == 1
        running = pool.submit(infer, router, "fragile", X)
        doomed.wait_for_log("It has begun")
        with joining(router, "fragile", lambda x: x + 1):
            doomed.process.kill()
            assert running.result()["y"] == 2
        (error,) = stream.rest()
        assert f"worker {doomed.url} failed" in error
        router.wait_for(doomed, healthy=False)
        with refused(503, "is down"):
            infer(router, "acme/double", X)


def test_a_repository_behind_the_router(open_router, tmp_path):
    router = open_router
    write_common_models(tmp_path)
    flags = "--model-repository", tmp_path, "--router", router.url, "--admin-key", ADMIN_KEY
    with Server(*flags) as worker:
        for path in ("/v2/models/scores", "/v2/models/scores/config"):
            assert router.get(path).json == worker.get(path).json
        for protocol, repeats in [("http", 1), ("grpc", 1), ("http", 10_000), ("grpc", 10_000)]:
            arrays = {f"x_{name}": np.tile(array, repeats) for name, array in SAMPLES.items()}
            outputs = infer(router, "echo", arrays, protocol)
            for name in SAMPLES:
                assert_same(outputs[f"y_{name}"], arrays[f"x_{name}"])
            best = infer(router, "scores", {"x": floats([1, 3, 2])}, protocol, {"y": 1})
            assert best["y"] == b"3.000000:1:dog"
            with refused(400, "[-1, 3]"):
                infer(router, "scores", X, protocol)
        assert streamed(router, "count", {"x": np.int32([2, 0])}) == [[0], [1]]
        assert streamed(router, "count", {"x": np.int32([20, 0])})[12:] == [[12], "unlucky"]
        with refused(501):
            infer(router, "count", {"x": np.int32([2, 0])})
        worker.process.terminate()
        assert worker.process.wait() == 0
        assert worker.url not in router.workers()
