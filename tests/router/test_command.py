"""`stoker route`: its flags, its imports, its keys and its end."""

import signal
import sys

import pytest
from support.routing import COMPLETIONS, Router, Stream, Worker
from support.server import PATIENCE, error_line, run_stoker

from stoker import StokerError
from stoker.router.fleet.address import Address

IMPORTS_LOGGED = [sys.executable, "-X", "importtime", "-m", "stoker"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "give --worker URL"),
        (["--chat-template", "x"], "needs --model"),
        (["--model", "name="], "NAME=SOURCE"),
        (["--tier-weight", "cpu"], "like cpu=0.5"),
        (["--tier-weight", "cpu=2"], "from 0 to 1"),
        (["--kv-events-listen", "5557"], "like tcp://"),
    ],
)
def test_bad_flags(workers, flags, complaint):
    listed = ["--worker", workers[0].url] if flags else []
    assert complaint in error_line(run_stoker("route", "--port", 0, *listed, *flags))


def test_a_grpc_port_that_is_taken(workers):
    flags = "--port", 0, "--worker", workers[0].url, "--grpc-port", workers[0].port
    assert "--grpc-port" in error_line(run_stoker("route", *flags))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not a worker's URL"),
        ("ftp://host", "not a worker's URL"),
        ("http://host:port", "not a worker's URL"),
        ("http://user:word@host", "--worker-api-key"),
        ("http://one,http://two", "Repeat --worker"),
        ("host,ranks=0", "ranks must be"),
        ("host,replay=tcp://host:1", "needs events="),
        ("host,events=5557", "not an endpoint"),
        ("host,events=tcp://5557", "not an endpoint"),
        ("host,events=tcp://host:99999", "not an endpoint"),
    ],
)
def test_bad_workers(text, complaint):
    with pytest.raises(StokerError, match=complaint):
        Address.parse(text)


def test_endpoints_as_seen_from_the_router():
    address = Address.parse("host:8000/v1/")
    assert address.url == "http://host:8000"
    assert address.reach("tcp://*:5557", 2) == "tcp://host:5559"
    assert address.reach("tcp://127.0.0.1:5557") == "tcp://host:5557"
    assert address.reach("tcp://127.0.0.1:5557", is_given=True) == "tcp://127.0.0.1:5557"
    assert Address.parse("[::1]:8000").reach("tcp://0.0.0.0:1") == "tcp://[::1]:1"


def test_neither_help_nor_the_router_imports_a_back_end(workers):
    with Router(workers, "--grpc-port", 0, program=IMPORTS_LOGGED) as router:
        router.place(prompt="Hi")
        logs = router.log, run_stoker("--help", program=IMPORTS_LOGGED).stderr
    for log in logs:
        imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert "typer" in imported
        assert not imported & {"openvino", "torch"}


def test_keys(tiny_llama):
    with Worker(tiny_llama, "--api-key", "inner") as worker:
        for path in ("status", "tokenizer", "kv_events"):
            assert worker.get(f"/stoker/v1/{path}").status == 401
        assert worker.get("/kv_event_sources").status == 401
        assert worker.post("/stoker/v1/generate").status == 401

        with Router([worker]) as keyless:
            assert "--worker-api-key" in keyless.get("/health").error["message"]
        with Router([worker], "--api-key", "outer", "--worker-api-key", "inner") as router:
            assert router.get("/workers").status == 401
            assert router.post(COMPLETIONS, prompt="Hi").status == 401
            router.api_key = "outer"
            router.wait_for(worker, kv_events="exact")
            assert router.place(prompt="Hi")[0] == worker.url
            assert "inner" not in router.log + router.get("/workers").text


def test_a_router_that_is_stopped_ends_its_streams_with_an_error(workers):
    with Router(workers[:1], "--shutdown-timeout", 0.2) as router, workers[0].switched("hold"):
        stream = Stream(router, {"prompt": "Hi"})
        router.process.send_signal(signal.SIGTERM)
        assert stream.read().error["type"] == "server_error"
        assert router.process.wait(PATIENCE) == 0
        assert "Traceback" not in router.log
