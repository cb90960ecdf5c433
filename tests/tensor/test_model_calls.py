"""Python models that call other models: Triton's business logic scripting."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from google.protobuf import text_format
from support.model_calls import (
    ASYNC,
    BLOCKING,
    CALLER,
    CONSUMING,
    PLAIN,
    THREADED,
    call,
    plan_input,
    run_plan,
    write_callers,
)
from support.repositories import (
    COUNT,
    DECOUPLED,
    ensemble_config,
    tensor,
    write_model,
    write_python,
    x_to_y,
)
from support.server import PATIENCE, Server, wait_until
from support.tensors import TensorStream, infer, wait_for_queue

from stoker.protocol.errors import StokerError
from stoker.protocol.predictor import InferRequest
from stoker.tensor.call import Call
from stoker.tensor.kserve.protos import config_pb
from stoker.tensor.nesting import MAX_DEPTH
from stoker.tensor.repository.python_backend.runner import start_python_model
from stoker.tensor.worker import TensorWorker

SHOW, SHOWN = {"show": True}, [["", 0, 0, {}]]
DEADLOCK = "deadlock: it has waited for 0.1 s"
ORDERED = """
def execute(self, requests):
    if get(requests[0]).item() == b"inner":
        return [reply(y=get(requests[0]))]
    inner = pb.Tensor("x", np.array([[b"inner"]], object))
    return [pb.InferenceRequest("", 0, [inner], ["y"], "ordered").exec()]
"""
# It sends x[0] strings of x[1] bytes.
BURST = """
def execute(self, requests):
    (count, size, _), sender = get(requests[0]), requests[0].get_response_sender()
    for _ in range(count):
        sender.send(reply(y=np.array([bytes(size)], object)))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# It has room for 8 responses and x[2] bytes, and reads a burst late. It returns how that has ended.
SLOW_READER = """
def execute(self, requests):
    from stoker.tensor.repository.python_backend import link
    link.MAX_UNREAD, link.MAX_TENSOR_BYTES = 8, get(requests[0])[2]
    unread, later = (
        pb.InferenceRequest("", 0, [pb.Tensor("x", x)], ["y"], "burst").exec(decoupled=True)
        for x in (get(requests[0]), np.int32([0, 0, 0]))
    )
    list(later)
    *before, last = unread
    ending = f"{len(before)} {last.error().message() if last.has_error() else 'in all'}"
    return [reply(y=np.array([ending], object))]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("calls")
    write_callers(root)
    write_python(root, "count", x_to_y("INT32") + DECOUPLED, COUNT)
    write_python(root, "fresh", x_to_y("BYTES", [1]), CALLER + PLAIN)
    for name in "task", "execute":
        write_python(root, name, x_to_y("BYTES", [1]) + DECOUPLED, CALLER + CONSUMING)
    numbers_to_text = tensor("input", "x", "INT32") + tensor("output", "y", "BYTES")
    write_python(root, "burst", numbers_to_text + DECOUPLED, BURST)
    write_python(root, "slow_reader", numbers_to_text, SLOW_READER)
    write_model(root, "chain", ensemble_config(x_to_y("BYTES", [1]), ("plain", "x", "y")))
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server("--model-repository", repository, "--grpc-port", 0) as running:
        yield running
        assert "Traceback" not in running.log


def nested(model, depth, **options):
    return call(model, nested(model, depth - 1, **options), **options) if depth else SHOW


def recorded(path):
    wait_until(path.exists)
    return json.loads(path.read_text())


def wait_for(path):
    """A step that makes the file's sibling `waiting`, and ends once the file exists."""
    return {"meet": [str(path.with_name("waiting")), str(path)]}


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
        ("plain", call("async", call("plain"), decoupled=True)),
        ("pair", nested("pair", 2)),
    ],
)
def test_a_call_that_could_never_run_is_refused(server, model, step):
    assert "would deadlock" in json.dumps(run_plan(server, model, step))
    assert run_plan(server, "pair", nested("pair", 1)) == [[["", 0, 0, {}]]]


def test_the_thread_of_an_idle_model_can_call_it(server, tmp_path):
    steps = [wait_for(tmp_path / "go"), call("plain", SHOW)]
    run_plan(server, "plain", {"background": [steps, str(tmp_path / "result")]})
    (tmp_path / "go").touch()
    assert recorded(tmp_path / "result") == [None, SHOWN]


@pytest.mark.parametrize("through", [None, "pair", "threaded"])
def test_a_background_call_waits_for_a_batch_that_does_not_wait_for_it(server, tmp_path, through):
    plan = [
        {"background": [[call("plain", SHOW)], str(tmp_path / "result")]},
        wait_for(tmp_path / "go"),
    ]
    plan = [call(through, *plan, decoupled=True)] if through else plan
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_plan, server, "plain", *plan)
        try:
            wait_for_queue(server, "plain", 1)
        finally:
            (tmp_path / "go").touch()
    running.result()
    assert recorded(tmp_path / "result") == [SHOWN]


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    root, text = tmp_path_factory.mktemp("impatient"), x_to_y("BYTES", [1])
    write_python(root, "plain", text, CALLER + PLAIN)
    write_python(root, "other", text, CALLER + PLAIN)
    write_python(root, "threaded", text + DECOUPLED, CALLER + THREADED)
    write_python(root, "async", text + DECOUPLED, CALLER + ASYNC)
    write_python(root, "blocking", text + DECOUPLED, CALLER + BLOCKING)
    ordered = text + "max_batch_size: 1 dynamic_batching { preserve_ordering: true }"
    write_python(root, "ordered", ordered, ORDERED, instances=2)
    write_model(root, "chain", ensemble_config(text, ("plain", "x", "y")))
    with Server("--model-repository", root, "--grpc-port", 0, "--stuck-timeout", 0.1) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize(
    ("model", "step"),
    [
        ("plain", {"join": call("plain")}),
        ("plain", {"join": call("chain")}),
        ("plain", call("threaded", call("plain"), decoupled=True)),
        ("blocking", call("threaded", call("blocking", decoupled=True), decoupled=True)),
    ],
)
def test_a_deadlock_through_a_thread_ends_after_the_stuck_timeout(impatient, tmp_path, model, step):
    with TensorStream(impatient) as bystander:  # for which the thread might be working
        bystander.send("threaded", plan_input(wait_for(tmp_path / "go")))
        wait_until((tmp_path / "waiting").exists)
        assert DEADLOCK in json.dumps(run_plan(impatient, model, step))
        (tmp_path / "go").touch()
    assert run_plan(impatient, model, SHOW) == SHOWN


def test_a_batch_can_close_a_deadlock_with_an_earlier_call(impatient, tmp_path):
    begun, go, result = (str(tmp_path / name) for name in ("begun", "go", "result"))
    back = call("other", wait_for(tmp_path / "go"), call("plain", SHOW))
    run_plan(impatient, "plain", {"background": [[{"meet": [result + "0", begun]}, back], result]})
    (tmp_path / "begun").touch()  # so the thread calls while its model is idle
    wait_until((tmp_path / "waiting").exists)
    assert run_plan(impatient, "plain", {"meet": [go, go]}, {"join": SHOW}) == [None, *SHOWN]
    assert DEADLOCK in json.dumps(recorded(tmp_path / "result"))


def test_a_call_that_queues_behind_a_deadlock_is_served(impatient, tmp_path):
    with ThreadPoolExecutor() as pool:
        plan = wait_for(tmp_path / "go"), {"join": call("plain")}
        guilty = pool.submit(run_plan, impatient, "plain", *plan)
        try:
            wait_until((tmp_path / "waiting").exists)
            innocent = pool.submit(run_plan, impatient, "other", call("plain", SHOW))
            wait_for_queue(impatient, "plain", 1)
        finally:
            (tmp_path / "go").touch()
    assert DEADLOCK in guilty.result()[1] and innocent.result() == [SHOWN]


def test_a_call_that_queues_behind_a_slow_one_through_its_own_model_is_served(impatient, tmp_path):
    slow = call("async", call("other", wait_for(tmp_path / "go")), decoupled=True)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run_plan, impatient, "plain", slow)
        try:
            wait_until((tmp_path / "waiting").exists)
            second = pool.submit(run_plan, impatient, "async", call("plain", SHOW))
            wait_for_queue(impatient, "plain", 1)
            wait([second], 0.6)  # well past the stuck timeout
        finally:
            (tmp_path / "go").touch()
    assert second.result() == [SHOWN] and DEADLOCK not in json.dumps(first.result())


def test_a_model_that_preserves_ordering_can_call_itself(impatient):
    assert infer(impatient, "ordered", {"x": np.array([[b"outer"]], object)})["y"] == b"inner"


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


@pytest.mark.parametrize("model", ["pair", "async"])
def test_a_client_that_leaves_cancels_the_calls_made_for_it(server, repository, model):
    marker = repository / "plain/lingering"
    with TensorStream(server) as stream:
        stream.send(model, plan_input(call("chain", {"linger": True})))
        wait_until(marker.exists)
    wait_until(lambda: not marker.exists())


def leave_during(server, marker, model, *plan):
    """Leaves at the plan's step `linger`, and returns once the model has seen that."""
    with TensorStream(server) as stream:
        stream.send(model, plan_input(*plan))
        wait_until(marker.exists)
    wait_until(lambda: not marker.exists())


def test_a_call_for_a_client_that_has_left_is_cancelled(server, repository, tmp_path):
    late = {"record": [[call("pair")], str(tmp_path / "result")]}
    leave_during(server, repository / "plain/lingering", "plain", {"linger": True}, late)
    assert recorded(tmp_path / "result") == ["the call was cancelled"]


@pytest.mark.parametrize("consumer", ["task", "execute"])
def test_a_client_that_leaves_cancels_no_call_for_another(server, repository, tmp_path, consumer):
    marker = repository / "plain/lingering"
    with TensorStream(server) as staying:
        with TensorStream(server) as leaving:
            leaving.send(consumer, plan_input(), request_id=consumer)
            wait_until((repository / consumer / "taken").exists)
            staying.send(consumer, plan_input(call("pair", wait_for(tmp_path / "go"))))
            wait_until((tmp_path / "waiting").exists)
            leaving.send("plain", plan_input({"linger": True}))  # which shows when it has left
            wait_until(marker.exists)
        wait_until(lambda: not marker.exists())
        (tmp_path / "go").touch()
        assert staying.rest() == [[b"[[null]]"]]
    assert run_plan(server, consumer, call("pair", SHOW)) == [SHOWN]


def test_an_unwanted_call_is_cancelled_once_the_other_requests_end(server, repository, tmp_path):
    marker, witness = repository / "pair/lingering", repository / "plain/lingering"
    with TensorStream(server) as staying:
        staying.send("async", plan_input(call("pair", wait_for(tmp_path / "go"))))
        wait_until((tmp_path / "waiting").exists)
        with TensorStream(server) as leaving:
            leaving.send("async", plan_input(call("pair", {"linger": True})))
            leaving.send("plain", plan_input({"linger": True}))
            wait_until(lambda: marker.exists() and witness.exists())
        wait_until(lambda: not witness.exists())
        (tmp_path / "go").touch()
        wait_until(lambda: not marker.exists())


def test_a_model_learns_of_a_client_that_left_just_before_its_batch(repository, tmp_path):
    async def run():
        folder = repository / "plain/1"
        config = text_format.Parse(f'name: "plain" {x_to_y("BYTES", [1])}', config_pb.ModelConfig())
        (runner,) = await start_python_model(folder / "model.py", folder, config, TensorWorker())
        inputs = plan_input(
            {"linger": True}, {"record": [[call("pair")], str(tmp_path / "result")]}
        )
        left = Call(InferRequest("plain", "", inputs), inputs, 1)
        left.abandon()
        try:
            await asyncio.wait_for(runner.run([left]), PATIENCE)
        finally:
            await runner.close()

    asyncio.run(run())
    assert recorded(tmp_path / "result") == ["the call was cancelled"]


@pytest.mark.parametrize("model", ["fresh", "threaded"])
def test_a_client_that_leaves_cancels_no_background_call(server, repository, tmp_path, model):
    """The pool of `fresh` starts its thread for this client."""
    steps = [call("pair", wait_for(tmp_path / "go")), call("pair", SHOW)]
    begin = {"background": [steps, str(tmp_path / "result")]}
    begun = {"meet": [str(tmp_path / "unused"), str(tmp_path / "waiting")]}
    leave_during(server, repository / model / "lingering", model, begin, begun, {"linger": True})
    (tmp_path / "go").touch()
    assert recorded(tmp_path / "result") == [[None], SHOWN]


@pytest.mark.parametrize(
    ("count", "size", "room", "ending"),
    [
        (8, 1, 1000, "8 in all"),
        (4, 2**21, 2**24, "4 in all"),  # more than the socket holds
        (9, 1, 1000, "8 the model's responses come faster than the caller reads"),
        (5, 600, 1000, "2 the model's responses come faster than the caller reads"),
    ],
)
def test_a_caller_may_fall_only_so_far_behind(server, count, size, room, ending):
    (text,) = infer(server, "slow_reader", {"x": np.int32([count, size, room])})["y"]
    assert text.decode().startswith(ending)


def test_unread_strings_count_with_their_length(monkeypatch):
    monkeypatch.setattr("stoker.tensor.call.MAX_TENSOR_BYTES", 1000)
    unread = Call(InferRequest("any", "", {}), {}, 1)
    for _ in range(3):
        unread.send({"y": np.array([bytes(600)], object)})
    assert unread.take() and unread.take()
    with pytest.raises(StokerError, match="faster than the client reads"):
        unread.take()
