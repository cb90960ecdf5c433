"""`sequence_batching`, on a worker and through a router."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.model_calls import CONTROLS, tally, write_tally
from support.repositories import onnx_model, write_model
from support.routing import Router
from support.server import Server, wait_until
from support.tensors import TensorStream, floats, index_of, infer, refused, wait_for_queue

DIE, HOLD = 4, 5
FP32 = np.dtype("float32")
ROW = FP32, ("n", 1)
# y and the next state are the state plus x, which counts ten times at a sequence's start.
ACCUMULATOR = onnx_model(
    [
        ("Mul", "x start", "scaled"),
        ("Add", "before scaled", "y"),
        ("Add", "before scaled", "after"),
    ],
    {"x": ROW, "start": ROW, "before": ROW},
    {"y": ROW, "after": ROW},
)
STATE = """sequence_batching {{
  max_sequence_idle_microseconds: 600000000
  control_input {{ name: "start" control {{ fp32_false_true: [1, 10] }} }}
  state {{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1 {} }}
}}"""
FROM_FILE = 'initial_state {{ name: "a" data_type: TYPE_FP32 dims: {} data_file: "{}" }}'
UNAVAILABLE = {
    "iterative_sequence": "sequence_batching { iterative_sequence: true }",
    "needs two values": 'sequence_batching { control_input { name: "start" control {} } }',
    "two control inputs": f"sequence_batching {{ {CONTROLS} {CONTROLS} }}",
    "has no 'end'": f"sequence_batching {{ {CONTROLS.replace('int32', 'fp32')} }}",
    "cannot read initial_state/absent": STATE.format(FROM_FILE.format(1, "absent")),
    "fixed dims": STATE.format(FROM_FILE.format(2, "absent")),
}
IDS = itertools.count(1)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    write_tally(root, "direct", "direct {}", instances=2)
    oldest = "oldest { max_candidate_sequences: 3 }"
    write_tally(root, "oldest", oldest)
    write_tally(root, "hasty", "oldest { max_candidate_sequences: 1 }", idle_seconds=0.05)
    files = {"1/model.onnx": ACCUMULATOR}
    write_model(root, "zeroed", STATE.format(""), files)
    seed = {"initial_state/seed": floats(100).tobytes()}
    write_model(root, "seeded", STATE.format(FROM_FILE.format(1, "seed")), files | seed)
    for number, config in enumerate(UNAVAILABLE.values()):
        write_model(root, f"broken{number}", config, files)
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server("--model-repository", repository, "--grpc-port", 0) as running:
        yield running
        assert "Traceback" not in running.log


def new_ids(count):
    return list(itertools.islice(IDS, count))


def send_all(stream, model, sequence_id, values, end=True):
    for number, x in enumerate(values, 1):
        flags = {"sequence_start": number == 1, "sequence_end": end and number == len(values)}
        stream.send(model, {"x": np.array([[x]])}, sequence_id=sequence_id, **flags)


def test_a_sequence_keeps_its_instance_and_its_row(server, protocol):
    ids = new_ids(4)
    firsts = [tally(server, "direct", n, 10 * n, start=True, protocol=protocol) for n in ids]
    assert [each[3:] for each in firsts] == [[9, 0, n] for n in ids]
    assert len({(row, pid) for _, row, pid, *_ in firsts}) == 4
    for n, first in reversed(list(zip(ids, firsts, strict=True))):
        last = tally(server, "direct", n, 1, end=True, protocol=protocol)
        assert last == [10 * n + 1, *first[1:3], -1, 1, n]


def test_a_sequence_waits_for_a_slot(server):
    *holders, late = new_ids(4)
    for n in holders:
        tally(server, "oldest", n, 1, start=True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(tally, server, "oldest", late, 7, start=True, end=True)
        wait_for_queue(server, "oldest", 1)
        assert [tally(server, "oldest", n, 1, end=True)[0] for n in holders] == [2, 2, 2]
        assert waiting.result()[0] == 7


def test_a_batch_takes_one_request_from_each_sequence_in_order(server, repository):
    first, second = new_ids(2)
    marker = repository / "oldest/held"
    with TensorStream(server) as stream:
        send_all(stream, "oldest", first, [HOLD, 10, 100])
        wait_until(marker.exists)
        send_all(stream, "oldest", second, [20, 200])
        wait_for_queue(server, "oldest", 4)
        marker.unlink()
        results = [stream.receive().as_numpy("y")[0, :2].tolist() for _ in range(5)]
    assert results == [[5, 0], [15, 0], [20, 1], [115, 0], [220, 1]]


def test_an_idle_sequence_gives_up_its_slot(server):
    idle, other = new_ids(2)
    tally(server, "hasty", idle, 1, start=True)
    assert tally(server, "hasty", other, 2, start=True, end=True)[0] == 2
    with refused(400, "idle for 0.05 s"):
        tally(server, "hasty", idle, 1)


def test_a_start_begins_an_open_sequence_again(server):
    (n,) = new_ids(1)
    tally(server, "direct", n, 1, start=True)
    assert tally(server, "direct", n, 2, start=True, end=True)[0] == 2
    with refused(400, "is not open"):
        tally(server, "direct", n, 1)


@pytest.mark.parametrize(
    ("rows", "parameters", "cause"),
    [
        (1, {}, "needs the parameter sequence_id"),
        (1, {"sequence_id": -1}, "positive integer"),
        (1, {"sequence_id": 999}, "needs sequence_start"),
        (1, {"sequence_id": 999, "sequence_start": 1}, "booleans"),
        (1, {"sequence_id": "a", "sequence_start": True}, "must be an integer"),
        (1, {"sequence_id": 2**32, "sequence_start": True}, "does not fit in UINT32"),
        (2, {"sequence_id": 999, "sequence_start": True}, "batch of 1"),
    ],
)
def test_bad_requests(server, rows, parameters, cause):
    x = {"name": "x", "datatype": "INT64", "shape": [rows, 1], "data": [1] * rows}
    reply = server.post("/v2/models/direct/infer", inputs=[x], parameters=parameters)
    assert reply.status == 400 and cause in reply.json["error"]


def test_a_cancelled_request_ends_its_sequence(server, repository):
    (n,), marker = new_ids(1), repository / "oldest/held"
    with TensorStream(server) as stream:
        send_all(stream, "oldest", n, [HOLD, 1], end=False)
        wait_until(marker.exists)
        wait_for_queue(server, "oldest", 1)
    wait_for_queue(server, "oldest", 0)
    marker.unlink()
    with refused(400, "is not open"):
        tally(server, "oldest", n, 1)


def test_sequences_do_not_go_on_in_a_new_process(server):
    bystander, fatal = new_ids(2)
    tally(server, "oldest", bystander, 1, start=True)
    with refused(500, "status 7"):
        tally(server, "oldest", fatal, DIE, start=True, end=True)
    with refused(503, "process has ended"):
        tally(server, "oldest", bystander, 1)
    assert tally(server, "oldest", bystander, 3, start=True, end=True)[0] == 3


@pytest.mark.parametrize(("model", "initial"), [("zeroed", 0), ("seeded", 100)])
def test_the_server_keeps_a_graphs_state(server, model, initial):
    def add(sequence_id, x, **flags):
        outputs = infer(server, model, {"x": floats([x])}, sequence_id=sequence_id, **flags)
        assert list(outputs) == ["y"]
        return outputs["y"].item() - initial

    assert [add("a", 1, sequence_start=True), add("b", 2, sequence_start=True)] == [10, 20]
    assert [add("b", 1), add("a", 2), add("b", 1, sequence_end=True)] == [21, 12, 22]
    assert add("a", 3, sequence_start=True, sequence_end=True) == 30


@pytest.mark.parametrize(("number", "cause"), list(enumerate(UNAVAILABLE)))
def test_a_bad_section_is_named_at_load(server, number, cause):
    assert cause in index_of(server)[f"broken{number}"]["reason"]


def test_a_router_keeps_a_sequence_on_one_worker_and_in_order(server, tmp_path):
    write_tally(tmp_path, "direct", "")
    with (
        Server("--model-repository", tmp_path) as other,
        Router([server, other], "--grpc-port", 0) as router,
    ):
        ids = new_ids(2)
        pids = [tally(router, "direct", n, 1, start=True)[2] for n in ids]
        for n, pid in [*zip(ids, pids, strict=True)] * 2:
            assert [tally(router, "direct", n, 0)[::2][:2] for _ in range(2)] == [[1, pid]] * 2
        with TensorStream(router) as stream:
            values = list(range(10, 40))
            send_all(stream, "direct", *new_ids(1), values)
            sums = [stream.receive().as_numpy("y")[0, 0] for _ in values]
        assert sorted(sums) == list(itertools.accumulate(values))

        other.process.kill()
        router.wait_for(other, healthy=False)
        survivors = {child.pid for child in psutil.Process(server.process.pid).children()}
        kept, lost = ids if pids[0] in survivors else reversed(ids)
        assert tally(router, "direct", kept, 1, end=True)[0] == 2
        with refused(503, f"its worker {other.url} is down"):
            tally(router, "direct", lost, 1)
        assert tally(router, "direct", lost, 3, start=True, end=True)[0] == 3
