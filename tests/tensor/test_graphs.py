"""ONNX and OpenVINO models, and the files of a repository."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.repositories import ensemble_config, onnx_model, tensor, write_model, x_to_y
from support.server import Server, error_line, run_stoker
from support.tensors import INTEGERS, SAMPLES, assert_same, client, floats, index_of, infer, refused

from stoker.backends.openvino.runtime import ov
from stoker.protocol.errors import StokerError
from stoker.tensor.kserve.protos import config_pb
from stoker.tensor.repository.graphs.loader import load_graph

FP32, INT64 = np.dtype("float32"), np.dtype("int64")
DATATYPES = [name for name in SAMPLES if name != "BYTES"]
ACCEPT_FP32 = 'parameters { key: "INFERENCE_PRECISION_HINT" value { string_value: "f32" } }'
RUNTIME = 'parameters { key: "stoker_runtime" value { string_value: "%s" } }'


def unary(nodes, dtype=FP32, shape=("n", 3), result=None, **constants):
    return onnx_model(nodes, {"x": (dtype, shape)}, {"y": (result or dtype, None)}, **constants)


def times(factor, shape=("n", 3)):
    return unary([("Mul", "x k", "y")], shape=shape, k=np.array(factor, FP32))


def doubled(datatype):
    return unary([("Concat", "x x", "y", {"axis": 1})], SAMPLES[datatype].dtype, ("n", 4))


def integers(*nodes, dtype=INT64, result=None, **constants):
    return unary(nodes, np.dtype(dtype), (2,), result, **constants)


# A graph, inputs that it computes exactly, and inputs on which OpenVINO alone would go wrong.
INEXACT = {
    "wide": (integers(("Concat", "x x", "y", {"axis": 0})), [2**31 - 1, -(2**31)], [2**40, 0]),
    "square": (integers(("Mul", "x x", "y")), [46_000, -3], [2**16, 0]),
    "add": (integers(("Add", "x x", "y")), [2**29 + 1, 0], [2**30, 0]),
    "sum": (integers(("ReduceSum", "x", "y")), [2**23, 1], [2**24, 1]),
    "cancelling": (integers(("ReduceSum", "x", "y")), [5, -9], [2**24 - 1, -(2**23)]),
    "largest": (integers(("ReduceMax", "x", "y")), [2**24 - 1, 1], [2**24 + 1, 1]),
    "divide": (integers(("Div", "x k", "y"), k=np.array(1)), [2**24 - 1, -7], [2**24 + 1, 1]),
    "equal": (
        integers(("Equal", "x k", "y"), result=np.dtype(bool), k=np.array([2**24, 0])),
        [5, 2**30],
        [2**24 + 1, 0],
    ),
    "narrow": (integers(("Add", "x x", "y"), dtype="int8"), [63, -64], [64, 0]),
    "cast": (
        integers(("Cast", "x", "y", {"to": 7}), dtype=FP32, result=INT64),
        [1e9, -2.5],
        [3e9, 0],
    ),
}
# Why OpenVINO cannot serve it, a graph, and an input.
BEYOND_OPENVINO = {
    "computes in FP32": (doubled("FP64"), np.array([[0.1, 1e300, 0, -1]])),
    "holds the integer 5000000000": (
        integers(("Add", "x k", "y"), k=np.array(5 * 10**9)),
        np.array([2**40, 1]),
    ),
    "Divide of 8-bit": (integers(("Div", "x x", "y"), dtype="int8"), np.int8([7, -3])),
    "cannot read model.onnx": (
        unary([("Det", "x", "y")], shape=(1, 2, 2)),
        floats([[1, 2], [3, 4]]),
    ),
}
UNAVAILABLE = {
    "batch_input": ("batch_input {}", times(1)),
    "KIND_GPU": ("instance_group { kind: KIND_GPU }", times(1)),
    "tensorrt_plan": ('platform: "tensorrt_plan"', times(1)),
    "line 2": ("max_batch_size: 1\nmax_batch_sise: 1", times(1)),
    "names it 'other'": ('name: "other"', times(1)),
    "the config says INT32": (x_to_y("INT32", [3]), times(1)),
    "has no 'z'": (tensor("output", "z"), times(1)),
    "batch axis": ("max_batch_size: 4", times(1, (1, 3))),
    "cannot read model.onnx": ("", b"version https://git-lfs.github.com/spec/v1"),
    "no version folder": ("version_policy { specific { versions: 2 } }", times(1)),
    "nowhere.txt": (tensor("output", "y", extra='label_filename: "nowhere.txt"'), times(1)),
    "ONNX Runtime cannot load": ("", unary([("Unheard", "x", "y")])),
    "stoker_runtime must be": (RUNTIME % "tensorrt", times(1)),
    "computes in FP32": (RUNTIME % "openvino", doubled("FP64")),
    "no model 'absent'": (ensemble_config(x_to_y(), ("absent", "x", "y")), b""),
    "gives the tensor 'z'": (ensemble_config(x_to_y(), ("bare", "z", "y")), b""),
}
ROW = {"x": floats([1, 3, 2])}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("graphs")

    def add(name, config, model, **files):
        write_model(root, name, config, {"1/model.onnx": model} | files)

    add("bare", None, times(2))
    add("partial", 'max_batch_size: 16 input { name: "x" }', times(2))
    add("fixed", None, times(2, (2, 3)))
    config = '# Café\nplatform: "onnxruntime_onnx"  # why\nmax_batch_size: 2\n'
    config += tensor("output", "y", dims=[3], extra='label_filename: "labels.txt"')
    config, labels = (
        text.replace("\n", "\r\n").encode("utf-8-sig") for text in (config, "cat\nhot dog\nowl")
    )
    add("windows", config, times(1), **{"labels.txt": labels})
    reshape = "reshape { shape: [] }"
    config = "".join(
        tensor(*each, dims=[1], extra=reshape) for each in [("input", "x"), ("output", "y")]
    )
    add("scalars", f"max_batch_size: 4 {config}", times(2, ("n",)))
    policies = {"latest": "latest { num_versions: 2 }", "all": "all {}"}
    policies["specific"] = "specific { versions: [1, 10] }"
    versions = {f"{number}/model.onnx": times(number) for number in (1, 2, 10)}
    write_model(root, "default", None, versions | {"notes/model.onnx": b""})
    for name, policy in policies.items():
        write_model(root, name, f"version_policy {{ {policy} }}", versions)
    for datatype in DATATYPES:
        config = ACCEPT_FP32 if datatype == "FP64" else None
        add(f"onnx_{datatype}", config, doubled(datatype))
        write_model(root, f"ir_{datatype}", config, {"1/model.xml": b""})
        graph = ov.Core().read_model(root / f"onnx_{datatype}/1/model.onnx")
        ov.save_model(graph, root / f"ir_{datatype}/1/model.xml")
    for name, (model, _, _) in INEXACT.items():
        add(name, None, model)
    for number, (model, _) in enumerate(BEYOND_OPENVINO.values()):
        add(f"beyond{number}", None, model)
    add("strings", None, doubled("BYTES"))
    add("chosen", RUNTIME % "onnxruntime", INEXACT["square"][0])
    for number, (config, model) in enumerate(UNAVAILABLE.values()):
        add(f"broken{number}", config, model)
    steps = ("default", "middle", "y"), ("bare", "x", "middle")
    write_model(root, "a_chain", ensemble_config("max_batch_size: 4\n" + x_to_y(dims=[3]), *steps))
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server("--model-repository", repository, "--grpc-port", 0) as running:
        yield running


@pytest.mark.parametrize(
    ("model", "max_batch_size", "dims"),
    [("bare", 4, [3]), ("partial", 16, [3]), ("fixed", 0, [2, 3])],
)
def test_a_config_is_completed_from_the_model(server, protocol, model, max_batch_size, dims):
    config = server.get(f"/v2/models/{model}/config").json
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", max_batch_size)
    for (entry,) in (config["input"], config["output"]):
        assert (entry["data_type"], entry["dims"]) == ("TYPE_FP32", dims)
    rows = floats([1, 2, 3], [4, 5, 6])
    assert_same(infer(server, model, {"x": rows}, protocol)["y"], rows * 2)


def test_files_saved_on_windows(server):
    assert infer(server, "windows", ROW, outputs={"y": 3})["y"].tolist() == [
        [b"3.000000:1:hot dog", b"2.000000:2:owl", b"1.000000:0:cat"]
    ]


def test_reshape_is_hidden_from_clients(server):
    assert server.get("/v2/models/scalars").json["inputs"][0]["shape"] == [-1, 1]
    assert_same(infer(server, "scalars", {"x": floats([1], [2])})["y"], floats([2], [4]))


@pytest.mark.parametrize(
    ("model", "versions"),
    [("default", [10]), ("latest", [2, 10]), ("all", [1, 2, 10]), ("specific", [1, 10])],
)
def test_version_policies(server, model, versions):
    assert server.get(f"/v2/models/{model}").json["versions"] == list(map(str, versions))
    assert_same(infer(server, model, ROW)["y"], ROW["x"] * 10)
    for version in {1, 2, 10}.intersection(versions):
        assert_same(infer(server, model, ROW, model_version=str(version))["y"], ROW["x"] * version)
    for version in {1, 2, 10}.difference(versions):
        with refused(404):
            infer(server, model, ROW, model_version=str(version))


@pytest.mark.parametrize("kind", ["onnx", "ir"])
@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype(server, kind, datatype):
    row = SAMPLES[datatype][None]
    if datatype in INTEGERS and row.itemsize >= 4:
        row = np.array([[0, 1, 2**24 + 1, 2**31 - 1]], row.dtype)
    elif datatype.startswith("FP"):
        row = np.array([[0.5, -2.25, 0, 60_000]], row.dtype)
    assert_same(infer(server, f"{kind}_{datatype}", {"x": row})["y"], np.tile(row, 2))


@pytest.mark.parametrize("name", INEXACT)
def test_integers_are_exact_or_refused(server, name):
    model, exact, inexact = INEXACT[name]
    dtype = SAMPLES[server.get(f"/v2/models/{name}").json["inputs"][0]["datatype"]].dtype
    arrays = {"x": np.array(exact, dtype)}
    (expected,) = onnxruntime.InferenceSession(model).run(None, arrays)
    assert_same(infer(server, name, arrays)["y"], expected)
    with refused(400, "OpenVINO computes"):
        infer(server, name, {"x": np.array(inexact, dtype)})


@pytest.mark.parametrize(("number", "cause"), list(enumerate(BEYOND_OPENVINO)))
def test_onnx_runtime_takes_what_openvino_cannot(server, number, cause):
    model, x = BEYOND_OPENVINO[cause]
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    assert_same(infer(server, f"beyond{number}", {"x": x})["y"], expected)
    server.wait_for_log(f"beyond{number} runs on ONNX Runtime.*{cause}")


def test_a_config_can_choose_onnx_runtime(server):
    assert infer(server, "chosen", {"x": np.array([2**31, 3])})["y"].tolist() == [2**62, 9]


def test_strings(server, protocol):
    row = SAMPLES["BYTES"][None]
    assert_same(infer(server, "strings", {"x": row}, protocol)["y"], np.tile(row, 2))
    with refused(400, "not UTF-8"):
        infer(server, "strings", {"x": np.array([[b"\xff"] * 4], object)}, protocol)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_request_that_fails_does_not_get_the_last_one_s_answer(tmp_path, threads):
    pairs = unary([("Reshape", "x k", "y")], shape=(3, "n"), k=np.array([2, -1]))
    write_model(tmp_path, "pairs", files={"1/model.onnx": pairs})
    with Server("--model-repository", tmp_path, "--threads", threads) as server:
        assert infer(server, "pairs", {"x": np.ones((3, 2), FP32)})["y"].shape == (2, 3)
        with refused(500, "cannot run the request"):
            infer(server, "pairs", {"x": np.ones((3, 1), FP32)})


def test_without_onnx_runtime_the_cause_names_it(repository, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    config = config_pb.ModelConfig(name="strings", backend="onnxruntime")
    with pytest.raises(StokerError, match=r"type string.*pip install onnxruntime"):
        load_graph(repository / "strings/1/model.onnx", config, 1)


@pytest.mark.parametrize(("number", "cause"), list(enumerate(UNAVAILABLE)))
def test_what_cannot_be_served_is_named_at_load(server, number, cause):
    name = f"broken{number}"
    entry = index_of(server)[name]
    assert entry["state"] == "UNAVAILABLE"
    assert cause in entry["reason"] and entry["reason"] in server.log
    with refused(404, cause):
        infer(server, name, ROW)


def test_an_ensemble_chains_models(server, protocol):
    assert_same(infer(server, "a_chain", ROW, protocol)["y"], ROW["x"] * 20)


def test_loading_is_off_unless_enabled(server, protocol):
    with client(server, protocol) as triton, refused(403, "--model-control-mode explicit"):
        triton.load_model("bare")


def test_load_reload_and_unload(tmp_path):
    for name in ("first", "second"):
        write_model(tmp_path, name, None, {"1/model.onnx": times(1)})
    flags = "--model-control-mode", "explicit", "--load-model", "first", "--grpc-port", 0
    with Server("--model-repository", tmp_path, *flags) as server:
        assert [each["state"] for each in index_of(server).values()] == ["READY", "UNAVAILABLE"]
        for factor, protocol in enumerate(["http", "grpc"], 2):
            with client(server, protocol) as triton:
                write_model(tmp_path, "second", None, {"1/model.onnx": times(factor)})
                triton.load_model("second")
                write_model(tmp_path, "second", None, {"1/model.onnx": b"broken"})
                with refused(500, "cannot read"):
                    triton.load_model("second")
                assert_same(infer(server, "second", ROW)["y"], ROW["x"] * factor)
                with refused(400, "only from the repository"):
                    triton.load_model("second", config="{}", files={"file:1/model.py": b"pass"})
                with refused(404):
                    triton.load_model("..")
                triton.unload_model("second")
                assert index_of(server)["second"]["reason"] == "unloaded"
                assert triton.is_server_ready() and not triton.is_model_ready("second")


@pytest.mark.parametrize(
    ("folder", "cause"), [("bare", "one model's folder"), ("no", "cannot read")]
)
def test_a_folder_that_is_no_repository(repository, folder, cause):
    result = run_stoker("serve", "--port", 0, "--model-repository", repository / folder)
    assert cause in error_line(result)


def test_a_language_model_and_a_repository_in_one_server(tiny_llama, tmp_path):
    write_model(tmp_path, "double", None, {"1/model.onnx": times(2)})
    flags = "--model-repository", tmp_path, "--grpc-port", 0, "--kv-cache-tokens", 512
    with Server(tiny_llama, *flags) as server:
        answer = server.complete(prompt="a", max_tokens=2, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 2
        for protocol in ("http", "grpc"):
            assert_same(infer(server, "double", ROW, protocol)["y"], ROW["x"] * 2)


def test_the_minilm_example_matches_onnx_runtime():
    script = Path(__file__).parents[2] / "examples/minilm.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-4
