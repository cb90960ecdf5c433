"""Repeated requests on one connection get what they would have got on a new one."""

import gc
import gzip
import http.client
import json
import logging
import socket
import struct
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.server import PATIENCE, wait_until
from support.tensors import floats, serving_functions

import stoker
from stoker import model_server
from stoker.config.server import ServerConfig
from stoker.server.http_shortcut import ShortcutProtocol
from stoker.server.middleware import request_log
from stoker.tensor import KServeRoutes

KEY = {"Authorization": "Bearer secret"}
entered, opened = threading.Event(), threading.Event()


def repeat(x):
    """x, as many times as its first element says. At 0 it waits."""
    if not x[0]:
        entered.set()
        opened.wait(PATIENCE)
    return np.tile(x, int(x[0]))


def serving(**options):
    stoker.register_model(
        "repeat", repeat, inputs={"x": ("FP32", [-1])}, outputs={"y": ("FP32", [-1])}
    )
    return serving_functions("repeat", **options)


@pytest.fixture(scope="module")
def server():
    with serving(api_key="secret") as running:
        yield running


@pytest.fixture
def shortcuts(monkeypatch):
    """The bodies of the requests that take the shortcut."""
    taken, answer = [], KServeRoutes._infer_again
    spy = lambda *arguments: taken.append(arguments[-1]) or answer(*arguments)  # noqa: E731
    monkeypatch.setattr(KServeRoutes, "_infer_again", spy)
    return taken


def message(*x, headers=KEY, name="x"):
    tensor = {"name": name, "datatype": "FP32", "shape": [len(x)]}
    tensor["parameters"] = {"binary_data_size": 4 * len(x)}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    body = text + floats(*x).tobytes()
    lengths = {"Inference-Header-Content-Length": len(text), "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in (lengths | headers).items())
    return f"POST /v2/models/repeat/infer HTTP/1.1\r\nHost: x\r\n{lines}\r\n".encode() + body


class Client:
    def __init__(self, connection):
        self.connection = connection
        self.send, self._file = connection.sendall, connection.makefile("rb")

    def read(self):
        status = int(self._file.readline().split()[1])
        headers = {k.lower(): v for k, v in http.client.parse_headers(self._file).items()}
        body = self._file.read(int(headers["content-length"]))
        return status, headers, gzip.decompress(body) if "content-encoding" in headers else body

    def ask(self, data):
        self.send(data)
        return self.read()


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = Client(connection)
        with client._file:
            yield client


def y_of(reply):
    status, headers, body = reply
    assert status == 200
    return np.frombuffer(body[int(headers["inference-header-content-length"]) :], "f4").tolist()


@pytest.mark.parametrize("extra", [{}, {"Accept-Encoding": "gzip"}])
def test_the_same_replies_as_on_a_new_connection(server, shortcuts, extra):
    def numbered(number, *x, **options):
        return message(*x, headers=KEY | extra | {"X-Request-Id": f"id-{number}"}, **options)

    later = [numbered(1, 1, 6), numbered(2, 1, 7), numbered(3, 2, *range(20))]
    later += numbered(4, 200_000), numbered(5, 1, name="z"), numbered(6, -1)
    with connected(server) as client:
        client.ask(numbered(0, 1, 5))
        replies = list(map(client.ask, later))
    assert len(shortcuts) == len(later)
    assert [status for status, *_ in replies] == [200, 200, 200, 200, 400, 500]
    assert (y_of(replies[1]), replies[1][1]["x-request-id"]) == ([1, 7], "id-2")
    for data, reply in zip(later, replies, strict=True):
        with connected(server) as client:
            assert client.ask(data) == reply


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrongs"}])
def test_an_earlier_request_lends_no_key(server, headers):
    with connected(server) as client:
        statuses = [
            client.ask(message(1, headers=each))[0] for each in (KEY, KEY, headers, headers)
        ]
    assert statuses == [200, 200, 401, 401]


def test_a_request_behind_another_does_not_lend_it_its_key(server):
    with connected(server) as client:
        client.send(message(1, headers={}) + message(1))
        statuses = [client.read()[0], client.read()[0], client.ask(message(1, headers={}))[0]]
    assert statuses == [401, 200, 401]


def test_a_request_id_of_any_form_comes_back(server):
    with connected(server) as client:
        replies = [client.ask(message(1, headers=KEY | {"X-Request-Id": "a/b"})) for _ in range(2)]
        assert [headers["x-request-id"] for _, headers, _ in replies] == ["a/b"] * 2
        assert len({client.ask(message(1))[1]["x-request-id"] for _ in range(3)}) == 3


def test_requests_in_pieces_and_behind_each_other(server, shortcuts):
    entered.clear(), opened.clear()
    with connected(server) as client:
        client.ask(message(1))
        for cuts in ([-4], [-8, -4], [10]):
            data = message(1, 8)
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                client.send(data[start:end])
                time.sleep(0.01)  # so that they arrive apart
            assert y_of(client.read()) == [1, 8]
        shortcuts.clear()
        client.send(message(0))
        assert entered.wait(PATIENCE) and shortcuts
        client.send(message(1, 2) + message(1, 3))
        opened.set()
        assert [y_of(client.read()) for _ in range(3)] == [[], [1, 2], [1, 3]]


def test_a_connection_that_is_reset_within_a_request_is_forgotten(server, monkeypatch):
    seen, received = [], ShortcutProtocol.data_received
    spy = lambda self, data: received(self, data) or seen.append(weakref.ref(self))  # noqa: E731
    monkeypatch.setattr(ShortcutProtocol, "data_received", spy)
    with connected(server) as client:
        client.ask(message(1))
        client.send(message(1)[:-1])
        wait_until(lambda: len(seen) == 2)
        client.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_until(lambda: gc.collect() >= 0 and seen[0]() is None)


def test_a_refusal_is_logged(server, shortcuts, caplog, monkeypatch):
    monkeypatch.setattr(request_log, "_rate_limit", request_log._RateLimit())
    caplog.set_level(logging.INFO, request_log.logger.name)
    with connected(server) as client:
        assert [client.ask(message(1, name=name))[0] for name in "xz"] == [200, 400]
    assert shortcuts and "Refused POST /v2/models/*/infer with 400: RequestError" in caplog.text


def test_a_body_that_never_comes_gets_408(monkeypatch):
    monkeypatch.setattr(
        model_server, "ServerConfig", lambda **own: ServerConfig(**own | {"client_timeout": 0.4})
    )
    with serving() as server, connected(server) as client:
        assert client.ask(message(1))[0] == 200
        assert client.ask(message(1)[:-1])[0] == 408


def test_a_shutdown_waits_for_a_running_request_and_refuses_the_next(shortcuts):
    entered.clear(), opened.clear()
    with serving() as server, connected(server) as busy, connected(server) as idle:
        busy.ask(message(1)), idle.ask(message(1))
        busy.send(message(0))
        assert entered.wait(PATIENCE) and shortcuts
        with ThreadPoolExecutor() as pool:
            pool.submit(server.stop)
            wait_until(lambda: server.get("/health").status == 503)
            assert idle.ask(message(1))[0] == 503
            opened.set()
            assert y_of(busy.read()) == []
