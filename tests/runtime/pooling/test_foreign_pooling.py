"""Embedding, reranking and classifying on mocks of vLLM and SGLang, behind a router."""

import base64
import json

import numpy as np
import pytest
from support.mock_openai import MockOpenAI
from support.routing import Router


class MockPooler(MockOpenAI):
    """An input's embedding, and its score, is its length."""

    def __init__(self, kind):
        super().__init__(kind, owned_by=kind)

        class Handler(self._server.RequestHandlerClass):
            def do_POST(handler):
                body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
                if handler.path not in ("/v1/embeddings", "/v1/rerank", "/classify", "/score"):
                    return handler.reply(404, {"detail": "Not Found"})
                self.requests.append((handler.path, handler.headers, body))
                return handler.reply(*(self.misbehave or (200, _answer(kind, handler.path, body))))

        self._server.RequestHandlerClass = Handler


def _answer(kind, path, body):
    if path == "/score":
        return {"data": [{"index": at, "score": len(t)} for at, t in enumerate(body["text_2"])]}
    lengths = list(enumerate(map(len, body.get("input") or body["documents"])))[::-1]
    if path == "/classify":
        return {"data": [{"index": at, "label": "long", "probs": [0, n]} for at, n in lengths]}
    if "input" in body:
        is_packed = body.get("encoding_format") == "base64"
        data = [
            {"index": at, "embedding": _packed(length) if is_packed else [length]}
            for at, length in lengths
        ]
        return {"data": data, "usage": {"prompt_tokens": 6}}
    if kind == "sglang":
        return [{"index": at, "score": n, "meta_info": {"prompt_tokens": 3}} for at, n in lengths]
    results = [{"index": at, "relevance_score": length} for at, length in lengths]
    return {"results": results, "usage": {"total_tokens": 6}}


def _packed(value):
    return base64.b64encode(np.float32(value).tobytes()).decode()


@pytest.fixture(scope="module")
def fleet():
    with (
        MockPooler("vllm") as vllm,
        MockPooler("sglang") as sglang,
        Router([vllm, sglang]) as front,
    ):
        yield front, vllm


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_answers_come_back_in_one_form(fleet, kind):
    router, _ = fleet
    answer = router.client.embeddings.create(model=kind, input=["a", "abc"])
    assert [each.embedding for each in answer.data] == [[1], [3]]
    assert answer.usage.total_tokens == 6
    ranked = router.post("/v1/rerank", model=kind, query="q", documents=["a", "abc"], top_n=1).json
    assert ranked["results"] == [{"index": 1, "relevance_score": 3, "document": {"text": "abc"}}]
    assert ranked["usage"]["total_tokens"] == 6


def test_vllm_alone_classifies_and_scores(fleet):
    router, vllm = fleet
    classes = router.post("/classify", model="vllm", input=["a", "abc"]).json["data"]
    assert classes[1] == {"index": 1, "label": "long", "probs": [0, 3], "num_classes": 2}
    pairs = router.post("/score", model="vllm", queries=["p", "q"], documents=["a", "abc"]).json
    assert [each["score"] for each in pairs["data"]] == [1, 3]
    assert vllm.last_body["text_1"] == ["p", "q"]
    for path, model in [("/classify", "sglang"), ("/pooling", "vllm")]:
        refused = router.post(path, model=model, input="a")
        assert (refused.status, f"do not support {path}" in refused.text) == (400, True)


def test_a_parameter_is_passed_on_or_refused(fleet):
    router, vllm = fleet
    body = {"input": "a", "truncate_prompt_tokens": -1}
    assert router.post("/v1/embeddings", model="vllm", **body).status == 200
    assert vllm.last_body["truncate_prompt_tokens"] == -1
    refused = router.post("/v1/embeddings", model="sglang", **body)
    assert (refused.status, refused.error["param"]) == (400, "truncate_prompt_tokens")
    ignored = router.post("/v1/embeddings", model="sglang", input="a", dimensions=4)
    assert (ignored.status, ignored.error["param"]) == (400, "dimensions")


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        ((400, {"error": {"message": "too long"}}), 400, "too long"),
        ((404, {"detail": "Not Found"}), 400, "does not embed"),
        ((500, "broken"), 503, "broken"),
        ((200, {"data": []}), 503, "cannot be read"),
        ((200, "no JSON"), 503, "cannot be read"),
    ],
)
def test_a_workers_failure_is_explained(fleet, monkeypatch, reply, status, message):
    router, vllm = fleet
    monkeypatch.setattr(vllm, "misbehave", reply)
    answer = router.post("/v1/embeddings", model="vllm", input="a")
    assert answer.status == status
    assert message in answer.error["message"]


@pytest.mark.parametrize("truncate", [None, False])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_ollamas_clients_can_embed_where_truncation_cannot_be_chosen(fleet, kind, truncate):
    answer = fleet[0].post("/api/embed", model=kind, input=["a", "abc"], truncate=truncate).json
    assert (answer["embeddings"], answer["prompt_eval_count"]) == ([[1], [1]], 6)
