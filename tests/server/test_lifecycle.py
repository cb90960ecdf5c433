"""/health and signals, from loading to the end."""

import json
import os
import select
import shutil
import signal
import time
from pathlib import Path

import pytest
from support.server import PATIENCE, Server, read_reply, wait_until
from support.tiny import random_tokens

LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


def test_health_follows_loading_and_the_death_of_the_engine(rigged, tmp_path):
    (tmp_path / "hold-loading").touch()
    with rigged(wait=False) as server:
        for reply in (server.get("/health"), server.post("/v1/completions", prompt="a")):
            assert (reply.status, reply.headers["Retry-After"]) == (503, "5")
            assert "loading" in reply.error["message"]
        (tmp_path / "hold-loading").unlink()
        wait_until(lambda: server.get("/health").status == 200)

        (tmp_path / "hold").touch()
        whole = server.send("POST", "/v1/completions", LONG)
        streamed = server.send("POST", "/v1/completions", {**LONG, "stream": True})
        wait_until(lambda: server.metric("num_requests_waiting") == 2)
        (tmp_path / "crash").touch()
        (tmp_path / "hold").unlink()

        *_, event, done = read_reply(streamed).text.strip().split("\n\n")
        assert "the device fell off" in json.loads(event.removeprefix("data: "))["error"]["message"]
        assert done == "data: [DONE]"
        later = server.post("/v1/completions", prompt="a")
        for reply in (read_reply(whole), server.get("/health"), later):
            assert reply.status == 503
            assert "the engine died: the device fell off" in reply.error["message"]


def test_health_answers_during_one_long_step(tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "max_position_embeddings": 8192}))
    with Server(path.parent, "--max-num-batched-tokens", 8192, "--max-num-seqs", 1) as server:
        body = {"prompt": random_tokens(8000), "max_tokens": 1}
        connection = server.send("POST", "/v1/completions", body)
        # A step that held the event loop or the GIL would let hardly any of these through.
        num_answers = 0
        while not select.select([connection.sock], [], [], 0)[0]:
            is_healthy = server.get("/health").status == 200
            num_answers += is_healthy and server.metric("num_requests_running") == 1
        assert read_reply(connection).status == 200
        assert server.metric("iteration_tokens_total_count") == 1
        assert num_answers >= 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_loading_ends_it_cleanly(rigged, tmp_path, number):
    (tmp_path / "hold-loading").touch()
    with rigged(wait=False) as server:
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


def test_a_signal_that_lands_on_another_thread_ends_it_too(rigged):
    with rigged() as server:
        pid = server.process.pid
        wait_until(lambda: "Serving" in server.log)
        threads = {int(each.name) for each in Path(f"/proc/{pid}/task").iterdir()} - {pid}
        os.kill(min(threads), signal.SIGTERM)  # Linux prefers the thread that is named
        assert server.process.wait(PATIENCE) == 0


def test_sigterm_lets_a_short_request_finish_and_cuts_a_long_one(rigged, tmp_path):
    (tmp_path / "slow").touch()
    with rigged("--shutdown-timeout", 5) as server:
        short = server.send("POST", "/v1/completions", {**LONG, "max_tokens": 10})
        long = server.send("POST", "/v1/completions", LONG)
        streamed = server.send("POST", "/v1/completions", {**LONG, "stream": True})
        wait_until(lambda: server.metric("num_requests_running") == 3)
        started_at = time.monotonic()
        server.process.terminate()
        assert read_reply(short).json["usage"]["completion_tokens"] == 10
        reply = read_reply(long)
        assert (reply.status, reply.error["message"]) == (503, "the server is shutting down")
        assert "the server is shutting down" in read_reply(streamed).text
        assert server.process.wait(PATIENCE) == 0
        assert time.monotonic() - started_at < 30  # Kubernetes' grace period
        assert "Traceback" not in server.log
