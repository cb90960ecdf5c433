"""gRPC over HTTP/2: framing, flow control, deadlines and cancellation."""

import asyncio
import socket
import struct
import threading
import tracemalloc
import zlib

import grpc
import ngh2
import numpy as np
import pytest
from support.server import PATIENCE
from support.tensors import floats, infer, refused, serving_functions

import stoker
from stoker.protocol.predictor import InferRequest
from stoker.server.grpc_connection import GrpcConnection
from stoker.server.grpc_server import KSERVE_SERVICE
from stoker.server.grpc_slicer import BLOCKS_PER_SLICE, Slicer
from stoker.tensor.kserve.grpc_messages import parse_response, write_request
from stoker.tensor.kserve.protos import service_pb

INFER, STREAM = f"/{KSERVE_SERVICE}/ModelInfer", f"/{KSERVE_SERVICE}/ModelStreamInfer"
LIVE = f"/{KSERVE_SERVICE}/ServerLive"
began, ended = threading.Event(), threading.Event()


async def endless(x):
    try:
        began.set()
        while True:
            yield x
            await asyncio.sleep(0.01)
    finally:
        ended.set()


async def complain(x):
    raise stoker.RequestError("100% naïve\n" + "é" * 9000)


@pytest.fixture(scope="module")
def server():
    specs = {"inputs": {"x": ("FP32", [-1])}, "outputs": {"y": ("FP32", [-1])}}
    for name, function in {"echo": lambda x: x, "endless": endless, "complain": complain}.items():
        stoker.register_model(name, function, **specs)
    with serving_functions(["echo", "endless", "complain"], grpc_port=0) as running:
        yield running


def request(x, model="echo"):
    return write_request(InferRequest(model, "", {"x": x}))


def framed(message, is_compressed=False):
    return struct.pack(">?I", is_compressed, len(message)) + message


def connect(server):
    return socket.create_connection(server.grpc_address.split(":"), PATIENCE)


def open_call(h2, path, headers=None):
    sent = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": path}
    sent |= {"content-type": "application/grpc"} | (headers or {})
    return h2.send_request([(name.encode(), text.encode()) for name, text in sent.items()])


def next_event(h2, connection, kind):
    """Sends what is due, and reads until an event of that kind. Also returns that read's."""
    while True:
        connection.sendall(h2.data_to_send())
        data = connection.recv(2**16)
        assert data
        h2.receive_data(data)
        events = h2.events()
        if found := [event for event in events if isinstance(event, kind)]:
            return found[0], events


def exchange(server, path, pieces, headers=None):
    """Sends each piece in a DATA frame of its own. Returns the body, and headers with trailers."""
    h2, body, received = ngh2.Connection(ngh2.Role.CLIENT), b"", {}
    h2.initiate_connection()
    stream = open_call(h2, path, headers)
    wire = b""
    for piece in pieces:
        h2.send_data(stream, piece)
        wire += h2.data_to_send()
    h2.end_stream(stream)
    with connect(server) as connection:
        connection.sendall(wire + h2.data_to_send())
        while b"grpc-status" not in received:
            data = connection.recv(2**16)
            assert data
            h2.receive_data(data)
            for event in h2.events():
                body += getattr(event, "data", b"")
                received |= dict(getattr(event, "headers", ()))
    return body, {name.decode(): text.decode() for name, text in received.items()}


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_messages_may_be_cut_anywhere(server, size):
    data = b"".join(framed(request(floats(n))) for n in range(3))
    body, received = exchange(
        server, STREAM, [data[n : n + size] for n in range(0, len(data), size)]
    )
    values = []
    while body:
        end = 5 + int.from_bytes(body[1:5])
        message, body = service_pb.ModelStreamInferResponse.FromString(body[5:end]), body[end:]
        values += np.frombuffer(message.infer_response.raw_output_contents[0], "f4").tolist()
    assert (sorted(values), received["grpc-status"]) == ([0, 1, 2], "0")


@pytest.mark.parametrize("path", [INFER, STREAM])
@pytest.mark.parametrize(
    ("data", "headers", "code", "cause"),
    [
        (framed(b"abc")[:-1], {}, "3", "cut off"),
        (b"\0\0", {}, "3", "cut off"),
        (struct.pack(">?I", False, 2**29 + 1), {}, "8", "larger than the limit"),
        (framed(b"a", True), {"grpc-encoding": "zstd"}, "3", "gzip or deflate"),
        (framed(b"abc", True), {"grpc-encoding": "gzip"}, "3", "cannot be decompressed"),
        (framed(zlib.compress(b"a")[:-1], True), {"grpc-encoding": "deflate"}, "3", "one whole"),
        (framed(b""), {"content-type": "text/plain"}, "3", "application/grpc"),
        (framed(b""), {"grpc-timeout": "soon"}, "3", "grpc-timeout"),
    ],
    ids=range(8),
)
def test_a_bad_call_gets_its_cause(server, path, data, headers, code, cause):
    _, received = exchange(server, path, [data], headers)
    assert received["grpc-status"] == code and cause in received["grpc-message"]


@pytest.mark.parametrize(
    ("count", "size", "code"), [(1100, 1, b"0"), (3000, 1, b"8"), (3, 40_000, b"8")]
)
def test_large_headers_harm_no_other_call(server, count, size, code):
    h2 = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(max_send_header_block_length=2**21))
    h2.initiate_connection()
    other = open_call(h2, LIVE)
    large = open_call(h2, LIVE, {f"h{n}": "a" * size for n in range(count)})
    with connect(server) as connection:
        for stream, expected in (large, code), (other, b"0"):
            h2.send_data(stream, framed(b""), end_stream=True)
            kind = ngh2.TrailersReceived if expected == b"0" else ngh2.ResponseReceived
            event, _ = next_event(h2, connection, kind)
            assert (event.stream_id, dict(event.headers)[b"grpc-status"]) == (stream, expected)


def test_repeated_headers_take_little_memory(server):
    h2 = ngh2.Connection(
        ngh2.Role.CLIENT,
        ngh2.Configuration(max_send_header_block_length=2**18, peer_max_concurrent_streams=500),
    )
    h2.initiate_connection()
    headers = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"x")]
    headers += [(b":path", LIVE.encode()), *[(b"h", b"a" * 2500)] * 50]
    for _ in range(400):  # 50 MB in all
        h2.send_request(headers)
    wire = h2.data_to_send()
    assert len(wire) < 50_000
    h2.ping()
    tracemalloc.start()
    try:
        with connect(server) as connection:
            connection.sendall(wire)
            next_event(h2, connection, ngh2.PingAcknowledged)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_slices_follow_the_frames_wherever_a_read_ends(size):
    h2, slicer = ngh2.Connection(ngh2.Role.CLIENT), Slicer()
    h2.initiate_connection()

    def calls(count):
        for _ in range(count):
            h2.send_data(open_call(h2, LIVE), framed(b"\1" * 50), end_stream=True)
        return h2.data_to_send()

    wire = calls(3)
    slices = [each for n in range(0, len(wire), size) for each in slicer.cut(wire[n : n + size])]
    assert b"".join(slices) == wire
    few = calls(BLOCKS_PER_SLICE)
    assert slicer.cut(few)[0] is few
    full, rest = calls(BLOCKS_PER_SLICE), calls(1)
    assert slicer.cut(full + rest) == [full, rest]


def test_the_server_keeps_a_deadline_that_the_client_does_not(server):
    ended.clear()
    pieces = [framed(request(floats(1), "endless"))]
    assert exchange(server, STREAM, pieces, {"grpc-timeout": "100m"})[1]["grpc-status"] == "4"
    assert ended.wait(PATIENCE)


def test_a_lost_connection_ends_its_calls(server):
    began.clear(), ended.clear()
    with grpc.insecure_channel(server.grpc_address) as channel:
        responses = channel.stream_stream(STREAM)(iter([request(floats(1), "endless")]))
        assert next(responses) and began.is_set()
    assert ended.wait(PATIENCE)


def test_a_long_message_in_any_script_reaches_the_client(server):
    with refused(400, "100% naïve\néé"):
        infer(server, "complain", {"x": floats(1)}, "grpc")


def test_large_and_small_calls_share_a_connection(server):
    arrays = [np.arange(size, dtype="f4") for size in [2**21, 1, 2**18, 3, 2**17]]
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        futures = [channel.unary_unary(INFER).future(request(x), PATIENCE) for x in arrays]
        for x, future in zip(arrays, futures, strict=True):
            assert np.array_equal(parse_response(future.result()).outputs["y"], x)


def test_a_small_answer_does_not_wait_for_a_large_one(server):
    h2 = ngh2.Connection(ngh2.Role.CLIENT)  # whose connection window is 64 KiB
    h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: 2**24})
    h2.send_data(open_call(h2, INFER), framed(request(np.zeros(2**19, "f4"))), end_stream=True)
    with connect(server) as connection:
        next_event(h2, connection, ngh2.DataReceived)
        h2.send_data(small := open_call(h2, LIVE), framed(b""), end_stream=True)
        assert next_event(h2, connection, ngh2.TrailersReceived)[0].stream_id == small


def test_a_status_waits_for_a_client_that_has_no_room(server):
    message = framed(request(floats(1)))
    size = len(exchange(server, STREAM, [message])[0])
    h2 = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(auto_window_update=False))
    h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: size})
    h2.send_data(stream := open_call(h2, STREAM), message)
    with connect(server) as connection:
        next_event(h2, connection, ngh2.DataReceived)
        h2.send_data(stream, struct.pack(">?I", False, 2**30))
        for _ in range(3):  # in which time the server ends the call
            h2.ping()
            _, events = next_event(h2, connection, ngh2.PingAcknowledged)
            assert not any(isinstance(each, ngh2.StreamClosed) for each in events)
        h2.acknowledge_received_data(size, stream)
        event, _ = next_event(h2, connection, ngh2.TrailersReceived)
    assert dict(event.headers)[b"grpc-status"] == b"8"


def test_an_idle_client_is_probed(server, monkeypatch):
    """Or the calls of a machine that has vanished would stay open for ever."""
    probed, made = [], GrpcConnection.connection_made

    def spy(self, transport):
        own = transport.get_extra_info("socket")
        probed.append(own.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        made(self, transport)

    monkeypatch.setattr(GrpcConnection, "connection_made", spy)
    exchange(server, LIVE, [framed(b"")])
    assert probed and all(probed)


def test_refused_uploads_give_their_room_back(server, monkeypatch):
    """Together they are larger than the connection's window."""
    monkeypatch.setattr("stoker.server.grpc_connection._CONNECTION_WINDOW", 2**17)
    with grpc.insecure_channel(server.grpc_address) as channel:
        for _ in range(20):
            error = channel.unary_unary("/no/such").future(bytes(2**17), PATIENCE).exception()
            assert error.code() == grpc.StatusCode.UNIMPLEMENTED
        assert channel.unary_unary(INFER)(request(floats(1)), PATIENCE)


def test_an_upload_that_is_refused_within_a_frame_gives_its_room_back(server, monkeypatch):
    monkeypatch.setattr("stoker.server.grpc_connection._CONNECTION_WINDOW", 2**16)
    h2 = ngh2.Connection(ngh2.Role.CLIENT)
    h2.initiate_connection()
    with connect(server) as connection:
        next_event(h2, connection, ngh2.SettingsReceived)
        for _ in range(3):  # past half of the window, where the server renews it
            h2.send_data(open_call(h2, "/no/such"), framed(bytes(16_000)))
            wire = h2.data_to_send()
            connection.sendall(wire[:-1])
            _, events = next_event(h2, connection, ngh2.ResponseReceived)
            connection.sendall(wire[-1:])
            if not any(isinstance(each, ngh2.StreamClosed) for each in events):
                next_event(h2, connection, ngh2.StreamClosed)
        h2.ping()
        next_event(h2, connection, ngh2.PingAcknowledged)
    assert h2.remote_window_size > 2**15


def test_requests_of_one_length_are_not_confused(server):
    def outputs(payload):
        return parse_response(channel.unary_unary(INFER)(payload, PATIENCE)).outputs["y"].tolist()

    with grpc.insecure_channel(server.grpc_address) as channel:
        assert [outputs(request(floats(n, 9))) for n in range(3)] == [[0, 9], [1, 9], [2, 9]]
        with pytest.raises(grpc.RpcError, match="must be FP32"):
            outputs(
                request(floats(0, 9)).replace(b"FP32", b"BOOL").replace(b"\x01\x02", b"\x01\x08")
            )


def test_http_1_is_turned_away(server, caplog):
    with connect(server) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a.long.enough.name\r\n\r\n")
        with pytest.raises(ConnectionError):
            while connection.recv(4096):
                pass
            raise ConnectionError
    assert infer(server, "echo", {"x": floats(1)}, "grpc")["y"] == 1
    assert "Traceback" not in caplog.text
