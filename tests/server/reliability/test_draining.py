"""A shutdown turns readiness off, refuses new work, and finishes what is running."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.routing import Router, Stream
from support.server import PATIENCE, read_reply, wait_until
from support.tensors import PROTOCOLS, TensorStream, client, floats, infer, refused

BODY = {"prompt": "a", "max_tokens": 20, "ignore_eos": True}


def test_a_worker_and_its_router_finish_a_request_after_sigterm(rigged, tmp_path):
    with rigged() as worker, Router([worker]) as router:
        (tmp_path / "hold").touch()
        running = router.send("POST", "/v1/completions", BODY)
        wait_until(lambda: worker.metric("num_requests_waiting") == 1)
        for server in (router, worker):
            server.process.terminate()
            wait_until(lambda server=server: server.get("/health").status == 503)
            refusal = server.post("/v1/completions", **BODY)
            assert (refusal.status, refusal.headers["Connection"]) == (503, "close")
            assert refusal.error["message"] == "the server is shutting down"
            assert refusal.headers["Retry-After"] and refusal.headers["X-Request-Id"]
            assert server.get("/v2/health/ready").status == 503
            assert server.get("/v2/health/live").status == 200
            assert server.get("/metrics").status == 200
        assert worker.get("/stoker/v1/status").status == 503
        (tmp_path / "hold").unlink()
        assert read_reply(running).json["usage"]["completion_tokens"] == 20
        for server in (router, worker):
            assert server.process.wait(PATIENCE) == 0
            assert "Traceback" not in server.log


def test_a_second_signal_ends_it_even_in_a_step_that_never_returns(rigged, tmp_path):
    (tmp_path / "hold").touch()
    with rigged("--shutdown-timeout", 10 * PATIENCE) as server:
        stream = Stream(server, BODY)
        server.process.terminate()
        server.wait_for_log("Shutting down")
        server.process.send_signal(signal.SIGINT)
        assert stream.read().error["message"] == "the server is shutting down"
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tensor_request_is_finished_and_new_ones_are_refused(gated, protocol):
    server = gated()
    with ThreadPoolExecutor() as pool, client(server, protocol) as probe:
        running = pool.submit(infer, server, "gate", {"x": floats(0)}, protocol)
        assert server.gate.entered.wait(PATIENCE)
        stopping = pool.submit(server.stop)
        wait_until(lambda: not probe.is_server_ready())
        assert probe.is_server_live()
        with refused(503, "shutting down"):
            infer(server, "gate", {"x": floats(1)}, protocol)
        server.gate.opened.set()
        assert running.result()["y"].shape == (0,)
        stopping.result()


def test_a_grpc_stream_is_waited_for_only_while_it_has_requests(gated):
    server = gated(shutdown_timeout=10 * PATIENCE)
    with ThreadPoolExecutor() as pool, TensorStream(server) as stream:
        stream.send("gate", {"x": floats(0)})
        assert server.gate.entered.wait(PATIENCE)
        stopping = pool.submit(server.stop)
        wait_until(lambda: server.get("/health").status == 503)
        stream.send("gate", {"x": floats(1)})
        refusal = stream.rest()
        server.gate.opened.set()
        assert refusal == ["the server is shutting down"]
        assert stream.rest() == [[]]
        stopping.result(PATIENCE)
