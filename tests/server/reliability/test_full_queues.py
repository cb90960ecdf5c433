"""A full queue answers 429, as a status, on every route that leads to it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.embedders import save_pooled_model
from support.server import PATIENCE, read_reply, wait_until
from support.tensors import floats, infer, wait_for_queue
from tritonclient.utils import InferenceServerException

from stoker.protocol import worker_protocol as protocol
from stoker.protocol.packets import encode_packet
from stoker.protocol.predictor import InferRequest
from stoker.protocol.request import GenerationRequest, TextPrompt
from stoker.protocol.sampling_params import SamplingParams

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "model": "tiny"}


def assert_full(reply):
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1"), reply.text
    assert "is full" in reply.text


def rejections(server):
    counted = (s for s in server.samples() if s.name.startswith("stoker_rejected"))
    return {
        s.labels.get("model_name") or s.labels["model"]: s.value
        for s in counted
        if s.name.endswith("_total")
    }


def test_language_and_pooling_models(rigged, tmp_path):
    embedder = save_pooled_model(tmp_path / "embedder")
    names = ["--served-model-name", "tiny", "--served-model-name", "embedder"]
    with rigged(embedder, *names, "--max-num-seqs", 1, "--max-queued-requests", 2) as server:
        (tmp_path / "hold").touch()  # the language model keeps its turn, so both models wait
        taken = []
        for count in (1, 2, 3):
            taken.append(server.send("POST", "/v1/chat/completions", CHAT))
            wait_until(
                lambda n=count: server.metric("num_requests_waiting", model_name="tiny") == n
            )
        taken += [server.send("POST", "/v1/embeddings", {"input": "a"}) for _ in range(2)]
        wait_until(lambda: server.metric("num_requests_waiting", model_name="embedder") == 2)

        for path in ("/v1/chat/completions", "/v1/messages"):
            for stream in (False, True):
                assert_full(server.post(path, **CHAT, stream=stream))
        assert_full(server.post("/v1/responses", input="a", stream=True))
        # Only tokenising would show that this is too long.
        assert_full(server.post("/v1/completions", prompt="word " * 2000))
        relayed = protocol.encode_request(GenerationRequest([TextPrompt("a")], SamplingParams()))
        assert_full(server.request("POST", protocol.GENERATE_PATH, relayed))
        assert_full(server.post("/v1/embeddings", input="a"))
        assert rejections(server) == {"tiny": 7, "embedder": 1}
        assert server.get("/health").status == 200

        (tmp_path / "hold").unlink()
        assert [read_reply(each).status for each in taken] == [200] * 5
        # Neither a refusal nor a bad request keeps a place, and one request may exceed the bound.
        for _ in range(4):
            assert server.post("/v1/completions", prompt="word " * 2000).status == 400
            assert server.post("/v1/embeddings", input="word " * 2000).status == 400
        assert len(server.complete(prompt="a", n=8, max_tokens=1)["choices"]) == 8
        assert server.post("/v1/embeddings", input=["a"] * 8).status == 200


def test_one_request_with_many_choices_shuts_out_only_its_like(rigged, tmp_path):
    with rigged(
        "--served-model-name", "tiny", "--max-num-seqs", 1, "--max-queued-requests", 2
    ) as server:
        (tmp_path / "hold").touch()
        taken = [server.send("POST", "/v1/chat/completions", CHAT | {"n": 8})]
        wait_until(lambda: server.metric("num_requests_waiting", model_name="tiny") >= 7)
        assert_full(server.post("/v1/chat/completions", **CHAT, n=2))
        taken.append(server.send("POST", "/v1/chat/completions", CHAT))
        wait_until(lambda: server.metric("num_requests_waiting", model_name="tiny") >= 9)
        (tmp_path / "hold").unlink()
        assert [read_reply(each).status for each in taken] == [200, 200]


def test_tensor_models(gated):
    server = gated()
    with ThreadPoolExecutor() as pool:
        taken = [pool.submit(infer, server, "gate", {"x": floats(0)})]
        assert server.gate.entered.wait(PATIENCE)
        taken.append(pool.submit(infer, server, "gate", {"x": floats(2)}))
        wait_for_queue(server, "gate", 1)

        tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
        assert_full(server.post("/v2/models/gate/infer", inputs=[tensor]))
        for is_stream in (False, True):
            query = protocol.TensorQuery(InferRequest("gate", "", {"x": floats(1)}), is_stream)
            assert_full(server.request("POST", protocol.INFER_PATH, b"".join(encode_packet(query))))
        with pytest.raises(InferenceServerException, match="is full") as caught:
            infer(server, "gate", {"x": floats(1)}, "grpc")
        assert caught.value.status() == str(grpc.StatusCode.RESOURCE_EXHAUSTED)
        assert rejections(server) == {"gate": 4}

        server.gate.opened.set()
        assert [len(each.result()["y"]) for each in taken] == [0, 2]
