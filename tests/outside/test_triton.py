"""Real Triton: as an oracle, with its perf_analyzer, and behind `stoker triton-worker`."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
from support.repositories import (
    ECHO,
    ensemble_config,
    tensor,
    write_common_models,
    write_model,
    write_python,
    x_to_y,
)
from support.routing import Router
from support.server import PATIENCE, Endpoint, Server, error_line, run_stoker, wait_until
from support.tensors import (
    BINARY_ONLY,
    PROTOCOLS,
    SAMPLES,
    TensorStream,
    assert_same,
    client,
    floats,
    index_of,
    infer,
    refused,
    streamed,
)

pytestmark = pytest.mark.outside

DATATYPES = [name for name in SAMPLES if name != "BF16"]  # which Triton cannot give to NumPy
ROWS = {"x": floats([1, 3, 2], [5, -1, 0.25])}
RANK = """
def execute(self, requests):
    return [reply(y=np.full((len(get(r)), 2, 2), get(r).ndim, np.float32)) for r in requests]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if shutil.which("tritonserver") is None:
        pytest.skip("tritonserver is not on PATH")
    root = tmp_path_factory.mktemp("repository")
    write_common_models(root, DATATYPES)
    config = "max_batch_size: 4\n" + tensor(
        "input", "x", dims=[3], extra="reshape { shape: [3, 1] }"
    )
    config += tensor("output", "y", dims=[4], extra="reshape { shape: [2, 2] }")
    write_python(root, "reshaped", config, RANK)
    write_python(root, "ranks", x_to_y("INT32"), ECHO)
    steps = ("scores", "x", "middle"), ("scores", "middle", "y")
    config = ensemble_config("max_batch_size: 4\n" + x_to_y(dims=[3]), *steps)
    write_model(root, "chain", config, {"1/.keep": ""})
    return root


@pytest.fixture(scope="module")
def triton(repository):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        http, grpc = (probe.getsockname()[1] for probe in probes)
    command = ["tritonserver", f"--model-repository={repository}", "--allow-metrics=false"]
    command += ["--http-address=127.0.0.1", f"--http-port={http}"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc}", "--exit-timeout-secs=5"]
    server = Endpoint()
    server.port, server.grpc_address = http, f"127.0.0.1:{grpc}"

    def is_ready():
        assert process.poll() is None
        with suppress(OSError):
            return server.get("/v2/health/ready").status == 200

    with subprocess.Popen(command) as process:
        try:
            wait_until(is_ready)
            yield server
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def ours(repository):
    with Server("--model-repository", repository, "--grpc-port", 0) as running:
        yield running


class TritonWorker(Server):
    subcommand = "triton-worker"

    def __init__(self, router, *flags):
        super().__init__("--router", router.url, "--admin-key", "key", *flags)

    def __exit__(self, *_):
        self.process.terminate()  # so that it ends the Triton that it launched
        self.process.wait(PATIENCE)
        super().__exit__()


def new_router():
    return Router([], "--admin-key", "key", "--grpc-port", 0)


@pytest.fixture(scope="module")
def routed(triton):
    with new_router() as router, TritonWorker(router, "--triton", triton.grpc_address):
        yield router


@pytest.fixture(params=["ours", "routed"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("protocol", [*PROTOCOLS, "json"])
def test_the_same_requests_give_the_same_values(server, triton, protocol):
    datatypes = [name for name in DATATYPES if protocol != "json" or name not in BINARY_ONLY]
    requests = [
        *(("echo", {f"x_{name}": SAMPLES[name]}, {f"y_{name}": 0}) for name in datatypes),
        *(("scores", ROWS, {"y": classes}) for classes in (0, 2, 9)),
        ("ranks", {"x": np.int32([4, 9, -1])}, {"y": 2}),
        ("reshaped", ROWS, {"y": 0}),
        ("chain", ROWS, {"y": 0}),
    ]
    for model, arrays, outputs in requests:
        actual, expected = (
            infer(each, model, arrays, protocol, outputs) for each in (server, triton)
        )
        assert actual.keys() == expected.keys() == outputs.keys()
        for name in outputs:
            assert_same(actual[name], expected[name])


@pytest.mark.parametrize("end", [0, 3, 20])
def test_the_same_streams(server, triton, end):
    arrays = {"x": np.int32([end, 0])}
    assert streamed(server, "count", arrays) == streamed(triton, "count", arrays)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_same_refusals(server, triton, protocol):
    for each in (server, triton):
        for status, model, arrays in [
            (400, "scores", {"z": ROWS["x"]}),
            (400, "scores", {"x": floats([1, 2])}),
            (404, "absent", ROWS),
            (501, "count", {"x": np.int32([1, 0])}),
        ]:
            with refused(status):
                infer(each, model, arrays, protocol)


def test_the_same_descriptions(ours, triton):
    assert index_of(ours) == index_of(triton)
    for model in index_of(triton):
        path = f"/v2/models/{model}"
        assert ours.get(path).json == triton.get(path).json
        actual, expected = (each.get(f"{path}/config").json for each in (ours, triton))
        for key in ("max_batch_size", "input", "output", "version_policy", "dynamic_batching"):
            assert_holds(actual.get(key), expected.get(key))


def assert_holds(actual, expected):
    """A later tritonclient knows of more fields than this Triton does."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_holds(*pair)
    else:
        assert actual == expected


def test_the_worker_registers_tritons_own_configs(routed, triton):
    assert index_of(routed) == index_of(triton)
    with client(routed, "grpc") as first, client(triton, "grpc") as second:
        for model in index_of(triton):
            assert first.get_model_config(model) == second.get_model_config(model)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_perf_analyzer(server, protocol):
    address = server.grpc_address if protocol == "grpc" else f"127.0.0.1:{server.port}"
    command = ["perf_analyzer", "-m", "scores", "-i", protocol, "-u", address, "-s", "999"]
    command += ["--concurrency-range", "4", "--measurement-mode", "count_windows"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"Successful request count: (\d+)", result.stdout)[1]) > 0


def test_a_launched_triton_drains_on_sigterm(repository, tmp_path):
    shutil.copytree(repository / "count", tmp_path / "count")
    write_model(tmp_path, "broken", 'backend: "absent"', {"1/model": ""})
    with (
        new_router() as router,
        TritonWorker(router, "--model-repository", tmp_path, "--", "--log-info=false") as worker,
        TensorStream(router) as stream,
    ):
        assert [each["state"] for each in index_of(router).values()] == ["UNAVAILABLE", "READY"]
        launched = psutil.Process(worker.process.pid).children(recursive=True)
        stream.send("count", {"x": np.int32([3, 500])})
        assert stream.receive().as_numpy("y") == 0
        worker.process.terminate()
        wait_until(lambda: not router.workers())
        assert stream.rest() == [[1], [2]]
        assert worker.process.wait(PATIENCE) == 0
        assert launched and not psutil.wait_procs(launched, PATIENCE)[1]


def test_a_triton_that_fails_to_start_ends_the_worker(repository):
    flags = "--port", 0, "--model-repository", repository, "--", "--no-such-flag"
    assert "Triton ended" in error_line(run_stoker("triton-worker", *flags))
