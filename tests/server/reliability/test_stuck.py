"""Liveness: an engine that is stuck or dead, against one that is loading, slow or waiting."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.server import PATIENCE, wait_until
from support.tensors import client, floats, infer

from stoker.runtime import watchdog

LIVE = "/v2/health/live"
CHECKS = (LIVE, "/health", "/stoker/v1/status")


def test_a_stuck_engine_fails_its_checks_and_requests_until_it_moves(rigged, tmp_path):
    (tmp_path / "hold-loading").touch()
    with rigged("--stuck-timeout", 1, "--api-key", "key", wait=False) as server:
        assert [server.get(path).status for path in (LIVE, "/health")] == [200, 503]
        server.api_key = "key"
        (tmp_path / "hold-loading").unlink()
        server.wait_for_log("Serving ")

        (tmp_path / "hold").touch()
        for reply in (server.post("/v1/completions", prompt="a"), *map(server.get, CHECKS)):
            assert reply.status == 503
            assert "the engine is stuck" in reply.text
        (tmp_path / "hold").unlink()
        wait_until(lambda: all(server.get(path).status == 200 for path in CHECKS))
        server.complete(prompt="a")

        (tmp_path / "crash").touch()
        assert server.post("/v1/completions", prompt="a").status == 503
        assert "the engine died" in server.get(LIVE).json["error"]


def test_a_stuck_tensor_model_fails_the_checks(gated):
    server = gated(stuck_timeout=0.1)
    with ThreadPoolExecutor() as pool, client(server, "grpc") as probe:
        running = pool.submit(infer, server, "gate", {"x": floats(0)})
        assert server.gate.entered.wait(PATIENCE)
        wait_until(lambda: server.get(LIVE).status == 503)
        assert all("'gate' is stuck" in server.get(path).text for path in CHECKS)
        assert not probe.is_server_live() and not probe.is_server_ready()
        server.gate.opened.set()
        running.result()
        wait_until(probe.is_server_live)


@pytest.fixture
def watch(monkeypatch):
    """Lets seconds pass for a watchdog with a timeout of 4, and gives its verdict."""
    cpu = [0.0]
    clocks = SimpleNamespace(process_time=lambda: cpu[0], thread_time=lambda: 0.0)
    monkeypatch.setattr(watchdog, "time", clocks)
    thread = SimpleNamespace(awaited_step=None)
    dog = watchdog.Watchdog(thread, 4)

    def watch(seconds, cpu_share=0.0):
        for _ in range(seconds):
            cpu[0] += cpu_share
            dog.look()
        return dog.problem

    watch.thread = thread
    return watch


def test_a_step_that_computes_gets_ten_times_as_long(watch):
    watch.thread.awaited_step = 0
    assert watch(4) is None
    assert watch(36, cpu_share=0.2) is None
    assert "stuck" in watch(1, cpu_share=0.2)
    watch.thread.awaited_step = None
    assert watch(0) is None


def test_only_the_time_since_any_model_ended_a_step_counts(watch):
    assert watch(100) is None
    for step in range(20):
        watch.thread.awaited_step = step
        assert watch(4) is None
    watch.thread.awaited_step = None
    assert watch(100) is None
    watch.thread.awaited_step = 20
    assert "a step has taken 4 s" in watch(5)
