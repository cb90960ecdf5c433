"""Python models that call other models: Triton's business logic scripting."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.model_calls import call, plan_input, run_plan, write_callers
from support.repositories import (
    COUNT,
    DECOUPLED,
    ensemble_config,
    write_model,
    write_python,
    x_to_y,
)
from support.server import Server, wait_until
from support.tensors import TensorStream

from stoker.tensor.nesting import MAX_DEPTH

SHOW = {"show": True}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("calls")
    write_callers(root)
    write_python(root, "count", x_to_y("INT32") + DECOUPLED, COUNT)
    write_model(root, "chain", ensemble_config(x_to_y("BYTES", [1]), ("plain", "x", "y")))
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server("--model-repository", repository, "--grpc-port", 0) as running:
        yield running
        assert "Traceback" not in running.log


def nested(model, depth, **options):
    return call(model, nested(model, depth - 1, **options), **options) if depth else SHOW


@pytest.mark.parametrize("model", ["pair", "threaded", "async"])
def test_a_call_carries_its_id_sequence_and_parameters(server, model):
    options = {"request_id": "r", "correlation_id": "s", "flags": 2, "parameters": {"k": 1.5}}
    results = run_plan(server, model, call("plain", SHOW, **options), call("chain", SHOW))
    assert results == [[["r", "s", 2, {"k": 1.5}]], [["", 0, 0, {}]]]


@pytest.mark.parametrize("model", ["plain", "threaded", "async"])
def test_a_decoupled_call_ends_as_the_callee_does(server, model):
    plan = [call("count", end, 0, decoupled=True) for end in (2, 0, 20)]
    whole, empty, failed, single = run_plan(server, model, *plan, call("pair", decoupled=True))
    assert (whole, empty, failed[12:], single) == ([0, 1, None], [None], [12, "unlucky"], [[]])


def test_a_failure_comes_back_as_a_response(server):
    plan = call("absent"), call("pair", model_version=7), call("count", 1, 0)
    results = run_plan(server, "plain", *plan, {"ready": "pair"}, {"ready": "absent"})
    for result, cause in zip(
        results, ["no model", "no version '7'", "decoupled=True"], strict=False
    ):
        assert cause in result
    assert results[3:] == [True, False]


def test_async_calls_overlap(server):
    plan = (call("pair", {"meet": names}) for names in (["a", "b"], ["b", "a"]))
    assert run_plan(server, "async", *plan) == [[None], [None]]


def test_more_async_calls_than_a_queue_holds(server):
    assert run_plan(server, "async", *[call("plain")] * 1100) == [[]] * 1100


@pytest.mark.parametrize(
    ("model", "step"),
    [
        ("plain", call("plain")),
        ("plain", call("chain")),
        ("plain", call("pair", call("plain"))),
        ("plain", call("threaded", call("plain"), decoupled=True)),
        ("plain", call("async", call("plain"), decoupled=True)),
        ("pair", nested("pair", 2)),
    ],
)
def test_a_call_that_could_never_run_is_refused(server, model, step):
    assert "would deadlock" in json.dumps(run_plan(server, model, step))
    assert run_plan(server, "pair", nested("pair", 1)) == [[["", 0, 0, {}]]]


def test_of_two_requests_that_would_wait_for_each_other_one_is_refused(server):
    with ThreadPoolExecutor() as pool:
        running = [
            pool.submit(run_plan, server, "pair", {"meet": names}, call("pair"))
            for names in (["c", "d"], ["d", "c"])
        ]
    served, refused = sorted((each.result()[1] for each in running), key=len)
    assert served == [] and "would deadlock" in refused


def test_the_depth_is_bounded(server):
    def innermost(depth):
        step = call("async", decoupled=True)
        for _ in range(depth - 1):
            step = call("async", step, decoupled=True)
        return json.dumps(run_plan(server, "async", step)).strip("[]")

    assert innermost(MAX_DEPTH) == ""
    assert f"more than {MAX_DEPTH} calls deep" in innermost(MAX_DEPTH + 1)


def test_a_model_can_cancel_its_call(server):
    (values,) = run_plan(server, "plain", call("count", 12, 50, decoupled=True, limit=1))
    assert (values[0], values[-1]) == (0, "the call was cancelled")


@pytest.mark.parametrize("model", ["pair", "threaded", "async"])
def test_a_client_that_leaves_cancels_the_calls_made_for_it(server, repository, model):
    marker = repository / "plain/lingering"
    with TensorStream(server) as stream:
        stream.send(model, plan_input(call("chain", {"linger": True})))
        wait_until(marker.exists)
    wait_until(lambda: not marker.exists())
