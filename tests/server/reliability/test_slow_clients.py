"""Clients that read slowly, never read, or stop sending."""

import asyncio
import json
import select
import socket
import threading
import time
from contextlib import suppress

import grpc
import pytest
from prometheus_client import CollectorRegistry
from support.server import PATIENCE, wait_until
from support.tensors import floats, infer
from support.workers import registry_of

from stoker.config.engine import EngineConfig
from stoker.protocol.outputs import join_deltas
from stoker.protocol.predictor import InferRequest
from stoker.protocol.request import GenerationRequest, TextPrompt
from stoker.protocol.sampling_params import SamplingParams
from stoker.server.grpc_server import KSERVE_SERVICE
from stoker.server.http_protocol import MAX_HEAD_BYTES, MIN_BODY_RATE
from stoker.tensor.kserve.grpc_messages import write_request

INFER = b"POST /v2/models/gate/infer HTTP/1.1\r\nHost: x\r\n"
LARGE_BYTES = 2**25  # far more than the kernel's buffers hold


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


def ask_for_much(connection):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [LARGE_BYTES // 4]}
    body = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    connection.sendall(
        INFER + b"Connection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    )


def read_all(connection, pause=0):
    received = bytearray()
    with suppress(ConnectionError):
        while chunk := connection.recv(2**20, socket.MSG_WAITALL):
            received += chunk
            time.sleep(pause)
    return bytes(received)


def test_a_request_pauses_for_its_reader_and_then_goes_on(tiny_llama):
    config = EngineConfig(model=str(tiny_llama), threads=1, max_num_seqs=1, speculation=False)
    registry = CollectorRegistry()
    params = SamplingParams(max_tokens=200, n=16, seed=1, ignore_eos=True)
    request = GenerationRequest([TextPrompt("a")], params)

    def metric(name, **labels):
        return registry.get_sample_value(name, {"model_name": "tiny", "engine": "0", **labels})

    async def tokens(generation):
        deltas = [delta async for delta in generation.deltas]
        return [choice.token_ids for choice in join_deltas(deltas)]

    async def until_idle():
        while (status := await worker.status()).num_sequences or status.cache_usage:
            await asyncio.sleep(0.02)

    async def scenario():
        async with asyncio.timeout(PATIENCE), worker.generate(request) as unread:
            await until_idle()  # it holds neither the only place nor any block
            assert metric("vllm:generation_tokens_total") < 200 * 16
            async with worker.generate(request) as other:
                expected = await tokens(other)
            assert await tokens(unread) == expected
        async with asyncio.timeout(PATIENCE):
            async with worker.generate(request):
                await until_idle()
            while not metric("vllm:request_success_total", finished_reason="abort"):
                await asyncio.sleep(0.02)
        worker.check_health()

    with registry_of(config, registry) as worker:
        asyncio.run(scenario())


def test_a_client_that_never_reads_is_dropped(gated, caplog):
    server = gated(client_timeout=0.4)
    with connect(server) as stalled:
        ask_for_much(stalled)
        wait_until(lambda: "has read nothing" in caplog.text)
        assert len(read_all(stalled)) < LARGE_BYTES


def test_slow_work_and_slow_progress_are_not_stalls(gated):
    server = gated(client_timeout=1)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}
    with connect(server) as slow:
        ask_for_much(slow)
        slow.recv(1)
        held = server.send("POST", "/v2/models/gate/infer", {"inputs": [tensor]})
        assert len(read_all(slow, pause=0.05)) > LARGE_BYTES
    server.gate.opened.set()
    assert held.getresponse().status == 200
    held.close()


def test_a_client_that_stops_sending_gets_408(gated, caplog):
    server = gated(client_timeout=0.4)
    unfinished = b"Content-Length: 9\r\n\r\n{"
    relayed = b"POST /stoker/v1/infer HTTP/1.1\r\n" + unfinished
    beginnings = {b"": b"", INFER: b"408", INFER + unfinished: b"408", relayed: b"408"}
    connections = {sent: connect(server) for sent in beginnings}
    for sent, connection in connections.items():
        connection.sendall(sent)
    for sent, connection in connections.items():
        with connection:
            assert read_all(connection)[9:12] == beginnings[sent]
    assert len(infer(server, "gate", {"x": floats(2)}, "grpc")["y"]) == 2
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(("step", "status"), [(1, b"408"), (MIN_BODY_RATE, b"200")])
def test_a_trickle_is_a_stall_but_a_slow_upload_is_not(gated, step, status):
    server = gated(client_timeout=1)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    body = json.dumps({"inputs": [tensor]}).encode().ljust(25 * MIN_BODY_RATE)
    with connect(server) as connection:
        connection.sendall(INFER + b"Content-Length: %d\r\n\r\n" % len(body))
        for start in range(0, len(body), step):
            if select.select([connection], [], [], 0.1)[0]:
                break
            connection.sendall(body[start : start + step])
        assert connection.recv(12)[9:] == status


def test_grpc_calls_that_stall_are_ended(gated, caplog):
    server, finished = gated(client_timeout=0.4), threading.Event()

    def then_silence(*messages):
        yield from messages
        finished.wait(PATIENCE)

    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        unsent = channel.stream_unary(f"/{KSERVE_SERVICE}/ModelInfer").future(then_silence())
        assert "did not arrive" in unsent.exception(PATIENCE).details()
        large = write_request(InferRequest("gate", "", {"x": floats(LARGE_BYTES // 4)}))
        unread = channel.stream_stream(f"/{KSERVE_SERVICE}/ModelStreamInfer")(then_silence(large))
        wait_until(lambda: "has read nothing" in caplog.text)
        with pytest.raises(grpc.RpcError, match="stopped reading"):
            list(unread)
        finished.set()
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("end", [b"\r\n\r\n", b""])
def test_headers_are_bounded(gated, end):
    server = gated()
    assert server.request("GET", "/health", None, {"X": "a" * (MAX_HEAD_BYTES - 999)}).status == 200
    with connect(server) as connection:
        with suppress(ConnectionError):
            connection.sendall(INFER + b"X: " + b"a" * (MAX_HEAD_BYTES if end else 2**20) + end)
        assert read_all(connection)[9:12] == b"431"
