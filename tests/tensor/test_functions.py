"""`stoker.register_model`."""

import asyncio
import functools
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.server import PATIENCE
from support.tensors import (
    TensorStream,
    assert_same,
    floats,
    infer,
    refused,
    serving_functions,
    streamed,
    wait_for_queue,
)

import stoker

VECTOR = "FP32", [-1]
X_TO_Y = {"inputs": {"x": VECTOR}, "outputs": {"y": VECTOR}}
X = {"x": floats(1, 2)}


def serving(function, grpc_port=None, **options):
    stoker.register_model("acme/model", function, **X_TO_Y | options)
    return serving_functions("acme/model", grpc_port=grpc_port)


def run(server, arrays=X, **options):
    return infer(server, "acme/model", arrays, **options)


def double(x):
    x *= 2  # only an array can do this, and only one that may be written to
    return x


async def double_later(x):
    await asyncio.sleep(0)
    return {"y": x * 2}


@functools.wraps(double)
async def double_wrapped(x):
    return double(x)


class Doubler:
    async def __call__(self, x):
        return x * 2


@pytest.mark.parametrize(
    "function",
    [double, double_later, double_wrapped, Doubler(), functools.partial(double_later)],
)
def test_functions_of_each_kind(function):
    with serving(function, grpc_port=0) as server:
        for protocol in ("http", "grpc"):
            assert_same(run(server, protocol=protocol)["y"], floats(2, 4))


def test_the_decorator_optional_inputs_parameters_and_several_outputs():
    @stoker.register_model(
        "greet",
        inputs={"x": (str, [1]), "times": (np.int32, [])},
        outputs={"text": ("BYTES", [1]), "length": ("UINT8", [])},
    )
    def greet(x, parameters, times=1):
        text = parameters.get("word", "hi ") * int(times) + x[0].decode()
        return [text], len(text)

    assert greet([b"Al"], {}) == (["hi Al"], 5)
    name = {"x": np.array([b"Al"], object)}
    with serving_functions("greet") as server:
        assert infer(server, "greet", name)["length"] == 5
        more = name | {"times": np.array(2, np.int32)}
        outputs = infer(server, "greet", more, outputs={"text": 0}, parameters={"word": "o"})
        assert {key: value.tolist() for key, value in outputs.items()} == {"text": [b"ooAl"]}
        with refused(500, "does not fit in UINT8"):
            infer(server, "greet", name | {"times": np.array(200, np.int32)})


def each(x):
    buffer = floats(0)
    for buffer[0] in x:
        if buffer[0] < 0:
            raise ValueError("negative")
        yield buffer


async def each_later(x):
    for value in each(x):
        yield value


@pytest.mark.parametrize("function", [each, each_later])
def test_a_generator_gives_several_responses(function):
    with serving(function, grpc_port=0) as server:
        assert streamed(server, "acme/model", X) == [[1], [2]]
        assert streamed(server, "acme/model", {"x": floats()}) == []
        first, error = streamed(server, "acme/model", {"x": floats(1, -1)})
        assert first == [1] and "ValueError: negative" in error
        for protocol in ("http", "grpc"):
            with refused(501, "decoupled"):
                run(server, protocol=protocol)


def test_a_generator_is_closed_when_its_client_leaves():
    closed = threading.Event()

    def endless(x):
        try:
            yield from itertools.repeat(x)
        finally:
            closed.set()

    with serving(endless, grpc_port=0) as server:
        with TensorStream(server) as stream:
            stream.send("acme/model", X)
            stream.receive()
        assert closed.wait(PATIENCE)


def refuse(x):
    raise stoker.RequestError("too spicy")


async def await_the_cancelled(x):
    (task := asyncio.create_task(asyncio.sleep(1))).cancel()
    await task


@pytest.mark.parametrize(
    ("function", "status", "cause"),
    [
        (lambda x: 1 / 0, 500, "ZeroDivisionError"),
        (lambda x: next(iter(())), 500, "StopIteration"),
        (lambda x: None, 500, "is no FP32"),
        (lambda x: x[None], 500, "shape [1, 2]"),
        (lambda x: {"z": x}, 500, "returned ['z']"),
        (await_the_cancelled, 500, "failed"),
        (refuse, 400, "too spicy"),
    ],
)
def test_a_function_that_fails(function, status, cause):
    with serving(function) as server, refused(status, cause):
        run(server)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda z: z, {}, "by name"),
        (double, {"inputs": {"x": ("FLOAT32", [1])}}, "FLOAT32"),
        (double, {"inputs": {"x": "FP32"}}, "is not like"),
        (double, {"outputs": {}}, "at least one output"),
        (double, {"max_batch_size": -1}, "max_batch_size"),
        (double, {"labels": {"z": ["a"]}}, "no output"),
        (each, {"max_batch_size": 2}, "generator"),
    ],
)
def test_a_mistake_is_named_at_registration(function, options, cause):
    with pytest.raises(stoker.StokerError, match=cause):
        stoker.register_model("wrong", function, **X_TO_Y | options)


def test_a_batch_gives_each_caller_its_rows_despite_a_bad_neighbour():
    started, release, batches = threading.Event(), threading.Event(), []

    def model(x):
        started.set()
        release.wait(PATIENCE)
        batches.append(x.shape)
        if (x < 0).any():
            raise ValueError("negative")
        return x + 1

    def behind_a_running_batch(*arrays):
        started.clear(), release.clear(), batches.clear()
        pool.submit(run, server, {"x": floats([0])})
        started.wait(PATIENCE)
        futures = []
        for array in arrays:
            futures.append(pool.submit(run, server, {"x": array}))
            wait_for_queue(server, "acme/model", len(futures))
        release.set()
        return futures

    with serving(model, max_batch_size=4) as server, ThreadPoolExecutor(8) as pool:
        arrays = [floats([1]), floats([2, 3]), floats([4], [5]), floats([6], [7])]
        for array, future in zip(arrays, behind_a_running_batch(*arrays), strict=True):
            assert_same(future.result()["y"], array + 1)
        assert batches[1:] == [(3, 1), (1, 2), (2, 1)]

        first, bad, last = behind_a_running_batch(floats([1]), floats([-1]), floats([2]))
        assert (first.result()["y"], last.result()["y"]) == (2, 3)
        with refused(500, "negative"):
            bad.result()


def test_a_request_waits_for_others_until_its_batch_is_full():
    def count_rows(x):
        return np.full_like(x, len(x))

    row = {"x": floats([0])}
    with (
        serving(count_rows, max_batch_size=2, max_queue_delay=3600) as server,
        ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(run, server, row)
        wait_for_queue(server, "acme/model", 1)
        assert (run(server, row)["y"], first.result()["y"]) == (2, 2)
    with serving(count_rows, max_batch_size=2, max_queue_delay=0.05) as server:
        assert run(server, row)["y"] == 1
        (report,) = server.get("/v2/models/stats").json["model_stats"]
        assert report["inference_stats"]["queue"]["ns"] >= 0.05e9


def test_instances_run_at_once():
    barrier = threading.Barrier(2, timeout=PATIENCE)
    with serving(lambda x: [barrier.wait()], instances=2) as server, ThreadPoolExecutor() as pool:
        assert {each["y"].item() for each in pool.map(run, [server] * 2)} == {0, 1}


@pytest.mark.parametrize("argument", ["port", "grpc_port"])
def test_a_busy_port_is_blamed_on_its_argument(argument):
    stoker.register_model("unheard", lambda x: x, **X_TO_Y)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"port": 0, argument: taken.getsockname()[1]}
        with pytest.raises(stoker.StokerError, match=f"choose another with {argument}=$"):
            stoker.ModelServer("unheard", **ports).start()
