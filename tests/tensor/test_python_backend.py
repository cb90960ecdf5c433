"""Python models in a repository, and Triton's settings for batching."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from support.repositories import (
    ECHO,
    ensemble_config,
    python_source,
    write_common_models,
    write_model,
    write_python,
    x_to_y,
)
from support.server import Server, wait_until
from support.tensors import (
    SAMPLES,
    TensorStream,
    assert_same,
    floats,
    index_of,
    infer,
    refused,
    streamed,
    wait_for_queue,
)

# x[0, 0] chooses what it does. It returns its count of requests, the batch's size and its pid.
ACTOR = """
def initialize(self, args):
    self.folder = pathlib.Path(args["model_repository"])
    self.count = 0
    (self.folder / "arguments").write_text(json.dumps(args))

def execute(self, requests):
    return [self.act(get(request)[0, 0], len(requests)) for request in requests]

def act(self, order, batch_size):
    self.count += 1
    if order == 1:
        (self.folder / "held").touch()
        while (self.folder / "held").exists():
            time.sleep(0.005)
    if order == 2:
        return pb.InferenceResponse(error=pb.TritonError("no twos", pb.TritonError.INVALID_ARG))
    if order == 3:
        raise KeyError("three")
    if order == 4:
        os._exit(7)
    return reply(y=np.array([[self.count, batch_size, os.getpid()]], np.int64))

def finalize(self):
    (self.folder / "finalized").touch()
"""
PLAIN, HOLD, REFUSE, RAISE, DIE = range(5)
ACTOR_CONFIG = f"""max_batch_size: 3 {x_to_y("INT64")}
dynamic_batching {{
  priority_levels: 2 default_priority_level: 2
  default_queue_policy {{ max_queue_size: 4 allow_timeout_override: true }}
}}"""
SELF_DESCRIBED = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1]})
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [-1]})
    config.set_max_batch_size(2)
    return config

def execute(self, requests):
    from beside import FACTOR
    from .parts.offsets import OFFSET
    return [reply(y=get(request) * FACTOR + OFFSET) for request in requests]
"""
# Each request adds its x to three metrics, and gets the counter's value and the errors of misuse.
METERED = """
def initialize(self, args):
    def new(name, kind, **options):
        return pb.MetricFamily(name, f"A {name}.", getattr(pb.MetricFamily, kind)).Metric(**options)

    self.new, labels = new, {"model": 'a "b"'}
    self.counter = new("spent", "COUNTER", labels=labels)
    self.histogram = new("sizes", "HISTOGRAM", buckets=[1, 2.5])
    self.gauge = new("level", "GAUGE")
    new("fleeting", "GAUGE").set(1)

def execute(self, requests):
    (x,) = get(requests[0])
    self.counter.increment(x), self.gauge.set(x), self.histogram.observe(x)
    errors = []
    for misuse in (
        lambda: self.counter.increment(-1),
        lambda: self.counter.set(1),
        lambda: self.new("spent", "GAUGE"),
        lambda: self.new("no name", "GAUGE"),
        lambda: self.new("nv_inference_count", "GAUGE"),
        lambda: self.new("other", "HISTOGRAM", buckets=[2, 1]),
    ):
        try:
            misuse()
        except pb.TritonModelException as error:
            errors.append(error)
    return [reply(y=np.float32([self.counter.value(), len(errors)]))]
"""
UNAVAILABLE = {
    "OSError: no weights": "def initialize(self, args): raise OSError('no weights')\n" + ECHO,
    "uses load_model": "def execute(self, requests): pb.load_model('a')",
    "SyntaxError": "def execute(",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("python")
    write_common_models(root)
    write_python(root, "actor", ACTOR_CONFIG, ACTOR)
    files = {"1/model.py": python_source(SELF_DESCRIBED), "1/beside.py": "FACTOR = 3"}
    files |= {"1/parts/offsets.py": "from ..beside import FACTOR\nOFFSET = FACTOR - 3"}
    write_model(root, "bare", None, files)
    steps = ("bare", "x", "middle"), ("scores", "middle", "y")
    write_model(root, "chain", ensemble_config("max_batch_size: 2\n" + x_to_y(), *steps))
    for number, methods in enumerate(UNAVAILABLE.values()):
        write_python(root, f"broken{number}", x_to_y(), methods)
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server("--model-repository", repository, "--grpc-port", 0) as running:
        yield running


def act(server, order=PLAIN, **options):
    return infer(server, "actor", {"x": np.array([[order]])}, **options)["y"][0].tolist()


@contextmanager
def held(server, repository):
    """Keeps the model busy. Gives a function that queues a request, and returns its future."""
    marker, futures = repository / "actor/held", []

    def queue(order=PLAIN, **options):
        futures.append(pool.submit(act, server, order, **options))
        wait_for_queue(server, "actor", len(futures))
        return futures[-1]

    with ThreadPoolExecutor(8) as pool:
        holder = pool.submit(act, server, HOLD)
        wait_until(marker.exists)
        try:
            yield queue
        finally:
            marker.unlink()
        holder.result()


@pytest.mark.parametrize("repeats", [0, 1, 10_000])
def test_every_datatype(server, protocol, repeats):
    arrays = {f"x_{name}": np.tile(array, repeats) for name, array in SAMPLES.items()}
    outputs = infer(server, "echo", arrays, protocol)
    for name in SAMPLES:
        assert_same(outputs[f"y_{name}"], arrays[f"x_{name}"])


def test_a_model_can_complete_its_own_config_and_import_its_neighbours(server):
    assert server.get("/v2/models/bare/config").json["max_batch_size"] == 2
    assert infer(server, "bare", {"x": floats([2])})["y"] == 6


def test_initialize_is_given_tritons_arguments(server, repository):
    arguments = json.loads((repository / "actor/arguments").read_text())
    assert (arguments["model_name"], arguments["model_version"]) == ("actor", "1")
    assert json.loads(arguments["model_config"])["input"][0]["dims"] == [-1]


def test_an_ensemble_names_the_step_that_refuses(server):
    assert_same(infer(server, "chain", {"x": floats([1, 2, 3])})["y"], floats([3, 6, 9]))
    with refused(400, "in the step 'scores'"):
        infer(server, "chain", {"x": floats([1])})


@pytest.mark.parametrize(("number", "cause"), list(enumerate(UNAVAILABLE)))
def test_a_model_that_cannot_start_is_named(server, number, cause):
    assert cause in index_of(server)[f"broken{number}"]["reason"]


def test_decoupled_responses(server):
    assert streamed(server, "count", {"x": np.int32([3, 0])}) == [[0], [1], [2]]
    assert streamed(server, "count", {"x": np.int32([0, 0])}) == []
    assert streamed(server, "count", {"x": np.int32([20, 0])})[12:] == [[12], "unlucky"]


def test_requests_on_one_stream_overlap(server):
    with TensorStream(server) as stream:
        stream.send("count", {"x": np.int32([1, 5000])}, request_id="slow")
        stream.send("count", {"x": np.int32([1, 0])}, request_id="quick")
        assert stream.receive().get_response().id == "quick"


@pytest.mark.parametrize(
    ("order", "status", "cause"),
    [(REFUSE, 400, "no twos"), (RAISE, 500, "KeyError: 'three'"), (DIE, 500, "status 7")],
)
def test_a_bad_request_does_not_fail_its_neighbours(server, repository, order, status, cause):
    with held(server, repository) as queue:
        first, bad, last = queue(), queue(order), queue(protocol="grpc")
    assert first.result() and last.result()
    with refused(status, cause):
        bad.result()


def test_a_killed_process_is_started_again_unasked(server):
    *_, pid = act(server)
    parent = psutil.Process(server.process.pid)
    known = set(parent.children())
    assert pid in {child.pid for child in known}
    os.kill(pid, signal.SIGKILL)
    (successor,) = wait_until(lambda: set(parent.children()) - known)
    assert act(server) == [1, 1, successor.pid]


def test_priorities_and_the_bound_on_the_queue(server, repository, protocol):
    with held(server, repository) as queue:
        futures = [queue() for _ in range(4)]
        with refused(429, "queue of 'actor' is full"):
            act(server, protocol=protocol)
        futures.insert(0, queue(priority=1, protocol=protocol))
    counts, batch_sizes, _ = np.transpose([future.result() for future in futures])
    assert (counts - counts[0]).tolist() == [0, 1, 2, 3, 4]
    assert batch_sizes.tolist() == [3, 3, 3, 2, 2]


def test_a_request_times_out_in_the_queue(server, repository, protocol):
    with held(server, repository), refused(503, "timed out"):
        act(server, protocol=protocol, timeout=1000)


def test_instances_share_their_metrics_until_the_model_is_unloaded(tmp_path):
    write_python(tmp_path, "metered", x_to_y(), METERED, instances=2)
    flags = "--model-control-mode", "explicit", "--load-model", "metered"
    with Server("--model-repository", tmp_path, *flags) as server:
        results = [infer(server, "metered", {"x": floats(x)})["y"].tolist() for x in (1, 2, 4)]
        assert results == [[1, 6], [3, 6], [7, 6]]
        text = server.get("/metrics").text
        assert {
            *("# HELP spent A spent.", "# TYPE spent counter", r'spent{model="a \"b\""} 7.0'),
            *("# TYPE level gauge", "level 4.0", "# TYPE sizes histogram", "sizes_sum 7.0"),
            *('sizes_bucket{le="1.0"} 1.0', 'sizes_bucket{le="2.5"} 2.0', "sizes_count 3.0"),
        } <= set(text.splitlines())
        assert "fleeting" not in text
        assert server.post("/v2/repository/models/metered/unload").status == 200
        assert "TYPE spent" not in server.get("/metrics").text


def test_sigterm_lets_a_request_finish_and_then_finalizes(tmp_path):
    write_python(tmp_path, "actor", ACTOR_CONFIG, ACTOR)
    with Server("--model-repository", tmp_path) as server:
        with held(server, tmp_path):
            server.process.terminate()
            wait_until(lambda: server.get("/health").status == 503)
        assert server.process.wait() == 0
        assert (tmp_path / "actor/finalized").exists()
