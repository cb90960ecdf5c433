"""KServe v2 over HTTP and gRPC."""

import gzip
import json
import subprocess
import sys
import zlib

import grpc
import numpy as np
import pytest
from support.server import read_reply
from support.tensors import (
    BINARY_ONLY,
    SAMPLES,
    TensorStream,
    assert_same,
    client,
    floats,
    infer,
    refused,
    serving_functions,
)
from tritonclient.grpc import service_pb2

import stoker

JSON_LENGTH = "Inference-Header-Content-Length"
ROW = floats([1, 3, 2])


def register_echo(name, datatype, shape, **options):
    spec = datatype, shape
    stoker.register_model(name, lambda x: x, inputs={"x": spec}, outputs={"y": spec}, **options)
    return name


@pytest.fixture(scope="module")
def server():
    names = [register_echo(name, name, [-1]) for name in SAMPLES]
    labels = {"y": ["cat", "dog"]}
    names.append(register_echo("scores", "FP32", [3], max_batch_size=4, labels=labels))
    with serving_functions(names, grpc_port=0) as running:
        yield running


def body(datatype="FP32", data=(1, 2), shape=(2,), **fields):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data} | fields]}


def post(server, model, content, headers=None):
    return server.request("POST", f"/v2/models/{model}/infer", content, headers)


def call(server, message):
    payload = message if isinstance(message, bytes) else message.SerializeToString()
    with grpc.insecure_channel(server.grpc_address) as channel:
        answer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(payload)
    return service_pb2.ModelInferResponse.FromString(answer)


def message(datatype, shape=(2,), raw=(), **contents):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents or None}
    return service_pb2.ModelInferRequest(
        model_name=datatype, inputs=[entry], raw_input_contents=raw
    )


@pytest.mark.parametrize("datatype", SAMPLES)
@pytest.mark.parametrize("repeats", [0, 1, 20_000])
def test_every_datatype_passes_unchanged(server, protocol, datatype, repeats):
    array = np.tile(
        SAMPLES[datatype], repeats // 10 if datatype == "BYTES" and repeats > 1 else repeats
    )
    assert_same(infer(server, datatype, {"x": array}, protocol)["y"], array)


@pytest.mark.parametrize("datatype", [name for name in SAMPLES if name not in BINARY_ONLY])
def test_json_as_curl_sends_it(server, datatype):
    data = [item.decode() if datatype == "BYTES" else item for item in SAMPLES[datatype].tolist()]
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = post(server, datatype, body(datatype, data, [4]) | {"id": "a"}, form).json
    output = {"name": "y", "datatype": datatype, "shape": [4], "data": data}
    expected = {"model_name": datatype, "model_version": "1", "id": "a", "outputs": [output]}
    assert json.dumps(reply) == json.dumps(expected)  # NaN is not equal to itself


def test_nested_data_and_a_byte_order_mark(server):
    content = json.dumps(body(data=[[1, 2, 3], [4, 5, 6]], shape=[2, 3])).encode("utf-8-sig")
    assert post(server, "scores", content).json["outputs"][0]["data"] == [1, 2, 3, 4, 5, 6]


def test_a_body_that_is_one_raw_tensor(server):
    connection = server.send("POST", "/v2/models/UINT8/infer", b"abc", {JSON_LENGTH: "0"})
    response = connection.getresponse()
    assert response.read()[int(response.headers[JSON_LENGTH]) :] == b"abc"
    connection.close()


def test_typed_contents(server):
    answer = call(server, message("INT8", int_contents=[-128, 5]))
    assert answer.raw_output_contents == [b"\x80\x05"]


def test_requests_of_one_layout_keep_their_own_values_and_checks(server):
    for data in (b"ab", b"cd"):
        assert call(server, message("UINT8", raw=[data])).raw_output_contents == [data]
    for raw in ([b"abc"], [b"ab", b"cd"]):
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            call(server, message("UINT8", raw=raw))


@pytest.mark.parametrize(
    ("arrays", "outputs", "cause"),
    [
        ({"z": ROW}, None, "no input 'z'"),
        ({"x": ROW, "z": ROW}, None, "no input 'z'"),
        ({}, None, "needs the input 'x'"),
        ({"x": ROW.astype(np.float64)}, None, "must be FP32, not FP64"),
        ({"x": ROW[0]}, None, "the first axis being the batch"),
        ({"x": ROW[:, :2]}, None, "[-1, 3]"),
        ({"x": ROW.repeat(5, 0)}, None, "from 1 to 4, not 5"),
        ({"x": ROW[:0]}, None, "from 1 to 4, not 0"),
        ({"x": ROW}, {"z": 0}, "no output 'z'"),
    ],
)
def test_a_request_is_checked_against_the_config(server, protocol, arrays, outputs, cause):
    infer(server, "scores", {"x": ROW}, protocol)
    with refused(400, cause):
        infer(server, "scores", arrays, protocol, outputs)


@pytest.mark.parametrize(
    ("model", "content", "cause"),
    [
        ("FP32", b"{", "not valid JSON"),
        ("FP32", b"", "not valid JSON"),
        ("FP32", b"\xff\xfe\xfd", "not valid JSON"),
        ("FP32", b"[" * 100_000, "not valid"),
        ("FP32", {}, "inputs"),
        ("FP32", body() | {"id": 1}, "id"),
        ("FP32", {"inputs": body()["inputs"] * 2}, "twice"),
        ("FP32", body(data=[1]), "has 1 elements"),
        ("FP32", body(data=[1, [2]]), "nested"),
        ("FP32", body(data=["1", "2"]), "str"),
        ("FP32", body(data=[1, 1e39]), "does not fit"),
        ("FP32", body(data=None), "needs data"),
        ("FP32", body(shape=[-2]), "impossible shape"),
        ("FP32", body(shape=[2**40, 2**40]), "impossible shape"),
        ("FP32", body("FLOAT"), "'FLOAT'"),
        ("FP32", body(parameters={"shared_memory_region": "a"}), "shared memory"),
        ("FP32", body(data=None, parameters={"binary_data_size": 8}), "0 bytes are left"),
        ("FP16", body("FP16"), "binary"),
        ("BOOL", body("BOOL", [1, 0]), "int"),
        ("INT8", body("INT8", [1, 300]), "300, which does not fit in INT8"),
        ("INT8", body("INT8", [1, 1.5]), "float"),
        ("UINT64", body("UINT64", [1, -1]), "does not fit"),
        ("UINT64", body("UINT64", [1, 2**64]), "does not fit"),
        ("BYTES", json.dumps(body("BYTES", ["a", "\ud800"])).encode(), "not valid"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_json(server, model, content, cause):
    reply = post(server, model, content)
    assert reply.status == 400
    assert cause in reply.json["error"]


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "extra", "cause"),
    [
        ("FP32", [2], bytes(7), b"", "has 7 bytes"),
        ("FP32", [2], bytes(12), b"", "has 12 bytes"),
        ("FP32", [-1], bytes(8), b"", "impossible shape"),
        ("FP32", [2**70], bytes(8), b"", "impossible shape"),
        ("FP32", [2], bytes(8), b"!", "belong to no input"),
        ("BYTES", [1], b"\x09\0\0\0a", b"", "cut off"),
        ("BYTES", [1], bytes(8), b"", "more than the 1"),
    ],
)
def test_bad_binary(server, datatype, shape, data, extra, cause):
    header = json.dumps(body(datatype, None, shape, parameters={"binary_data_size": len(data)}))
    reply = post(server, datatype, header.encode() + data + extra, {JSON_LENGTH: len(header)})
    assert reply.status == 400
    assert cause in reply.json["error"]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"\xff\xff", "malformed"),
        (b"\xff" * 100_000, "malformed"),
        (message("INT8", int_contents=[1, 300]), "does not fit in INT8"),
        (message("INT8", int_contents=[1]), "has 1 elements"),
        (message("INT8", fp32_contents=[1, 2]), "fp32_contents"),
        (message("INT8", raw=[b"ab"], int_contents=[1, 2]), "cannot be mixed"),
        (message("FP16"), "raw contents"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_grpc(server, sent, cause):
    with pytest.raises(grpc.RpcError) as caught:
        call(server, sent)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in caught.value.details()


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(server, algorithm):
    arrays = {"x": np.arange(50_000, dtype=np.float32)}
    both = {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
    assert_same(infer(server, "FP32", arrays, **both)["y"], arrays["x"])
    outputs = infer(server, "FP32", arrays, "grpc", compression_algorithm=algorithm)
    assert_same(outputs["y"], arrays["x"])


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b"", {"Content-Length": 2**26 + 1}, 413),
        (b"", {"Content-Length": 2**29 + 1, JSON_LENGTH: 10}, 413),
        (b"{}", {JSON_LENGTH: 3}, 400),
        (b"{}", {JSON_LENGTH: "-1"}, 400),
        (b"{}", {"Content-Encoding": "br"}, 400),
        (b"{}", {"Content-Encoding": "gzip"}, 400),
        (gzip.compress(json.dumps(body()).encode())[:-9], {"Content-Encoding": "gzip"}, 400),
    ],
    ids=range(7),
)
def test_bad_framing(server, content, headers, status):
    reply = post(server, "FP32", content, headers)
    assert (reply.status, type(reply.json["error"])) == (status, str)


def test_the_limit_holds_after_decompression(server):
    content = zlib.compress(b" " * (2**26 + 1), 1)
    assert post(server, "FP32", content, {"Content-Encoding": "deflate"}).status == 413


def test_the_limit_holds_after_decompression_over_grpc(server, monkeypatch):
    monkeypatch.setattr("stoker.server.grpc_call.MAX_TENSOR_BYTES", 2**20)
    with (
        serving_functions("FP32", grpc_port=0) as small,
        grpc.insecure_channel(small.grpc_address, compression=grpc.Compression.Gzip) as channel,
    ):
        method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            method(bytes(2**20 + 1))


def test_a_chunked_body(server):
    content = json.dumps(body()).encode()
    connection = server.send("POST", "/v2/models/FP32/infer", iter([content[:9], content[9:]]))
    assert read_reply(connection).json["outputs"][0]["data"] == [1, 2]


def test_classification(server, protocol):
    rows = floats([1, 3, 2], [5, -1, 0])
    assert infer(server, "scores", {"x": rows}, protocol, {"y": 2})["y"].tolist() == [
        [b"3.000000:1:dog", b"2.000000:2"],
        [b"5.000000:0:cat", b"0.000000:2"],
    ]
    counts = {"x": np.array([4, 9], np.int32)}
    assert infer(server, "INT32", counts, protocol, {"y": 5})["y"].tolist() == [b"9:1", b"4:0"]


def test_health_metadata_and_config(server, protocol):
    as_json = {"as_json": True} if protocol == "grpc" else {}
    with client(server, protocol) as triton:
        assert triton.is_server_live() and triton.is_server_ready()
        assert triton.is_model_ready("scores") and triton.is_model_ready("scores", "1")
        assert not triton.is_model_ready("scores", "2") and not triton.is_model_ready("other")
        assert "binary_tensor_data" in triton.get_server_metadata(**as_json)["extensions"]
        (spec,) = triton.get_model_metadata("scores", **as_json)["inputs"]
        assert (spec["name"], spec["datatype"], *map(int, spec["shape"])) == ("x", "FP32", -1, 3)
        config = triton.get_model_config("scores", **as_json)
        assert config.get("config", config)["max_batch_size"] == 4
        assert "READY" in str(triton.get_model_repository_index())
        with refused(404, "no model 'other'"):
            triton.get_model_metadata("other")
        with refused(403, "--model-control-mode"):
            triton.unload_model("scores")
    with refused(404, "no version '2'"):
        infer(server, "scores", {"x": ROW}, protocol, model_version="2")


def test_routes_that_do_not_exist(server):
    paths = ["/v2/", "/v2/models", "/v2/models/scores/infer", "/v2/repository/index"]
    assert [server.get(path).status for path in paths] == [404, 404, 405, 405]


def test_statistics(server):
    def counts():
        (report,) = server.get("/v2/models/scores/stats").json["model_stats"]
        ends = (report["inference_stats"][end]["count"] for end in ("success", "fail"))
        return np.array([report["inference_count"], report["execution_count"], *ends])

    before = counts()
    infer(server, "scores", {"x": ROW.repeat(3, 0)})
    with refused(400):
        infer(server, "scores", {"x": ROW[0]})
    assert (counts() - before).tolist() == [3, 1, 1, 1]
    with client(server, "grpc") as triton:
        (report,) = triton.get_inference_statistics("scores").model_stats
    assert report.inference_count == counts()[0]
    assert len(server.get("/v2/models/stats").json["model_stats"]) == len(SAMPLES) + 1


def test_a_stream_outlives_a_failure(server):
    with TensorStream(server) as stream:
        stream.send("scores", {"z": ROW})
        assert "no input 'z'" in stream.receive().message()
        stream.send("scores", {"x": ROW}, request_id="second")
        result = stream.receive()
    assert result.get_response().id == "second"
    assert result.get_response().parameters["triton_final_response"].bool_param
    assert_same(result.as_numpy("y"), ROW)


def test_the_api_key_covers_both_protocols(server, protocol):
    with serving_functions(["scores"], grpc_port=0, api_key="secret") as locked:
        assert_same(infer(locked, "scores", {"x": ROW}, protocol)["y"], ROW)
        with refused(401, "API key"):
            infer(locked, "scores", {"x": ROW}, protocol, headers={"authorization": "Bearer no"})
        with client(locked, protocol) as triton:
            assert triton.is_server_live() and triton.is_server_ready()
            with refused(401):
                triton.get_model_repository_index()
        with TensorStream(locked) as stream:
            assert "API key" in stream.receive().message()
        locked.api_key = None
        assert locked.post("/stoker/v1/infer").status == 401


@pytest.mark.parametrize("order", [1, -1])
def test_stoker_and_tritonclient_import_in_either_order(order):
    modules = ["stoker.tensor.kserve.grpc_service", "tritonclient.grpc"][::order]
    assert subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"]).returncode == 0
