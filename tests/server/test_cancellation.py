"""A client that leaves frees the engine, wherever its request is."""

import pytest
from support.server import RIGGED_STOKER, Server, read_reply, wait_until
from support.tiny import random_tokens

pytestmark = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def narrow(tiny_llama, switches):
    """Runs one sequence at a time, in small steps."""
    flags = ["--max-num-seqs", 1, "--max-num-batched-tokens", 8]
    with Server(tiny_llama, *flags, env={"SWITCHES": switches}, program=RIGGED_STOKER) as running:
        yield running


@pytest.fixture
def slow(narrow, switches):
    (switches / "slow").touch()
    yield narrow
    (switches / "slow").unlink(missing_ok=True)
    wait_until(lambda: narrow.metric("num_requests_running") == 0)
    assert narrow.metric("num_requests_waiting") == narrow.metric("kv_cache_usage_perc") == 0
    assert narrow.complete(prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert "Traceback" not in narrow.log


def start(server, stream, prompt="a", **options):
    body = {"prompt": prompt, "max_tokens": 500, "ignore_eos": True, "stream": stream, **options}
    return server.send("POST", "/v1/completions", body)


def leave(server, connection, num_choices=1):
    """Returns once the engine has dropped the request."""

    def aborted():
        return server.metric("request_success_total", finished_reason="abort")

    before = aborted()
    connection.close()
    wait_until(lambda: aborted() == before + num_choices)


def test_in_the_queue(slow, switches, stream):
    running = start(slow, False)
    wait_until(lambda: slow.metric("num_requests_running") == 1)
    queued = start(slow, stream)
    wait_until(lambda: slow.metric("num_requests_waiting") == 1)
    leave(slow, queued)
    assert (slow.metric("num_requests_running"), slow.metric("num_requests_waiting")) == (1, 0)
    (switches / "slow").unlink()
    assert read_reply(running).json["usage"]["completion_tokens"] == 500


def test_in_prefill(slow, stream):
    generated = slow.metric("generation_tokens_total")
    connection = start(slow, stream, random_tokens(500, seed=int(stream)), max_tokens=5)
    wait_until(lambda: slow.metric("num_requests_running") == 1)
    leave(slow, connection)
    assert slow.metric("generation_tokens_total") == generated


def test_in_decode_with_all_of_its_choices(slow, stream):
    generated = slow.metric("generation_tokens_total")
    connection = start(slow, stream, n=3)
    wait_until(lambda: slow.metric("generation_tokens_total") > generated + 1)
    leave(slow, connection, num_choices=3)
    assert slow.metric("generation_tokens_total") < generated + 500
