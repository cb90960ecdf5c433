"""Several models over HTTP, in one process and behind a router."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.embedders import QUERY, TEXTS, read_tokenizer, reference_logits, reference_states, unit
from support.routing import Router
from support.server import EXACT, Server, error_line, run_stoker, wait_until
from support.tiny import random_tokens, save_tiny_checkpoint

NAMES = ["embed", "chat", "rank", "other-chat"]
FLOOD = {"model": "embed", "input": [[0, *random_tokens(127)]] * 2048, "encoding_format": "base64"}


@pytest.fixture(scope="module")
def worker(embedder, tiny_llama, reranker, tmp_path_factory):
    other = save_tiny_checkpoint(tmp_path_factory.mktemp("other"), max_position_embeddings=256)
    names = [part for name in NAMES for part in ("--served-model-name", name)]
    with Server(embedder, tiny_llama, reranker, other, *names, *EXACT) as server:
        yield server


@pytest.fixture(scope="module")
def router(worker):
    with Router([worker]) as server:
        yield server


@pytest.fixture(params=["worker", "router"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def vectors(embedder):
    return unit(np.stack([x.mean(0) for x in reference_states(embedder, TEXTS)]))


def values(answer):
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return pytest.approx(np.array([each.embedding for each in answer.data]), abs=1e-4)


def test_embeddings_of_every_kind_of_input(server, embedder, vectors):
    def create(given, **fields):
        return server.client.embeddings.create(model="embed", input=given, **fields)

    ids = [each.ids for each in read_tokenizer(embedder).encode_batch(TEXTS)]
    answer = create(TEXTS)
    assert values(answer) == vectors
    assert (answer.model, answer.usage.prompt_tokens) == ("embed", sum(map(len, ids)))
    assert values(create(ids, encoding_format="float")) == vectors
    assert values(create(TEXTS[0])) == vectors[:1]
    assert values(create(ids[0])) == vectors[:1]
    assert values(create(TEXTS, dimensions=8)) == unit(vectors[:, :8])
    (packed,) = server.post("/v1/embeddings", input=TEXTS[0], encoding_format="base64").json["data"]
    unpacked = np.frombuffer(base64.b64decode(packed["embedding"]), "<f4")
    assert unpacked == pytest.approx(vectors[0], abs=1e-4)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_rerank(server, reranker, path):
    scores = 1 / (1 + np.exp(-reference_logits(reranker, QUERY, TEXTS)))
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    answer = server.post(path, query=QUERY, documents=documents, top_n=3).json
    assert answer["model"] == "rank"
    assert answer["usage"]["total_tokens"] > len(TEXTS)
    assert answer["results"] == [
        {
            "index": at,
            "document": {"text": TEXTS[at]},
            "relevance_score": pytest.approx(scores[at], abs=1e-4),
        }
        for at in np.argsort(-scores)[:3]
    ]


def test_truncation_is_only_on_request(server):
    error = server.post("/v1/embeddings", input=[[0], [0] * 131]).error
    assert error["code"] == "context_length_exceeded"
    assert "130 tokens, but input[1] has 131" in error["message"]
    answer = server.post("/v1/embeddings", input="word " * 500, truncate_prompt_tokens=-1)
    assert answer.json["usage"]["prompt_tokens"] == 130


MESSAGES = [{"role": "user", "content": "Hi"}]
BAD = [
    ("embeddings", {"input": []}, "1 to 2048 items, not 0"),
    ("embeddings", {"input": ["a"] * 2049}, "not 2049"),
    ("embeddings", {"input": ["a", 1]}, "input must be"),
    ("embeddings", {"input": 1}, "input must be"),
    ("embeddings", {"input": [[]]}, "has no tokens"),
    ("embeddings", {"input": [[1, 403]]}, "token id 403"),
    ("embeddings", {"input": [[1, "a"]]}, "token id 'a'"),
    ("embeddings", {"input": "a", "dimensions": 0}, "dimensions must be"),
    ("embeddings", {"input": "a", "truncate_prompt_tokens": 131}, "at most 130"),
    ("embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "must be positive"),
    ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "2 special tokens"),
    ("embeddings", {"input": "a", "temperature": 1}, "temperature is not supported"),
    ("embeddings", {"input": "a", "model": "chat"}, "does not make embeddings"),
    ("embeddings", {"input": "a", "model": "rank"}, "it serves /v1/rerank"),
    ("rerank", {"query": "a", "documents": ["b"], "model": "embed"}, "does not rerank"),
    ("rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0] must be"),
    ("rerank", {"query": "a" * 5000, "documents": ["b"] * 2000}, "the limit is 8388608"),
    ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
    ("rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "no place for an instr"),
    ("chat/completions", {"messages": MESSAGES, "model": "embed"}, "it serves /v1/embeddings"),
    ("chat/completions", {"messages": MESSAGES}, "model is required: one of chat, other-chat"),
]


def test_bad_requests(server):
    for path, body, message in BAD:
        reply = server.post(f"/v1/{path}", **body)
        assert reply.status == 400, message
        assert message in reply.error["message"]
    assert server.post("/v1/embeddings", model="absent", input="a").status == 404


def test_every_model_is_listed_and_tokenizes(server, embedder):
    lengths = {model.id: model.max_model_len for model in server.client.models.list()}
    assert lengths == {"embed": 130, "chat": 512, "rank": 130, "other-chat": 256}
    assert server.get("/health").status == 200
    ids = read_tokenizer(embedder).encode(QUERY).ids
    assert server.post("/tokenize", model="rank", prompt=QUERY).json["tokens"] == ids
    assert server.post("/tokenize", model="chat", prompt=QUERY).json["tokens"] == ids[1:-1]
    assert server.post("/detokenize", model="embed", tokens=ids[1:-1]).json["prompt"] == QUERY
    assert server.post("/tokenize", model="embed", messages=MESSAGES).status == 400


def test_each_language_model_has_its_own_cache_and_metrics(worker, router):
    for seed, name in enumerate(("chat", "other-chat")):
        body = {"model": name, "prompt": random_tokens(70, seed)}
        before = worker.metric("prompt_tokens_total", model_name=name)
        worker.complete(**body, max_tokens=1)
        wait_until(lambda body=body: router.post("/score_completions", **body).json.get(worker.url))
        assert router.place(**body)[1:] == (64, 64)
        assert worker.metric("prompt_tokens_total", model_name=name) == before + 140
    assert router.place(model="chat", prompt=random_tokens(70, 1))[1:] == (0, 0)


def test_a_flood_starves_nobody_and_ends_when_its_client_leaves(worker):
    def waiting():
        return worker.metric("num_requests_waiting", model_name="embed")

    floods = [worker.send("POST", "/v1/embeddings", FLOOD) for _ in range(4)]
    wait_until(lambda: waiting() > 6000)
    worker.complete(model="chat", prompt="Hi", max_tokens=8, ignore_eos=True)
    assert worker.post("/v1/embeddings", input="a").status == 200
    assert waiting() > 0
    for connection in floods:
        connection.close()
    wait_until(lambda: waiting() == 0)
    assert worker.metric("request_success_total", model_name="embed", finished_reason="abort") > 0


def test_requests_are_balanced_and_outlive_a_worker(worker, embedder):
    with (
        Server(embedder, "--served-model-name", "embed", *EXACT) as doomed,
        Router([doomed, worker]) as router,
        ThreadPoolExecutor() as pool,
    ):

        def placed():
            return router.post("/v1/embeddings", input="a").headers["x-stoker-worker"]

        assert [placed() for _ in range(2)] == [doomed.url, worker.url]
        flood = pool.submit(router.post, "/v1/embeddings", **FLOOD)
        wait_until(lambda: doomed.metric("num_requests_waiting") > 0)
        assert {placed() for _ in range(2)} == {worker.url}
        doomed.process.kill()
        assert flood.result().headers["x-stoker-worker"] == worker.url
        assert len(flood.result().json["data"]) == 2048


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a", "a"], "two models are named a"),
        (["a", "b", "--served-model-name", "c"], "once for each of the 2 models"),
        (["a", "b", "--revision", "main"], "--revision needs a single MODEL"),
    ],
)
def test_flags_that_do_not_fit_several_models(flags, message):
    assert message in error_line(run_stoker("serve", *flags))


def test_ollamas_embeddings_are_truncated_unless_told_not_to_be(server):
    def embed(**fields):
        return server.post("/api/embed", model="embed:latest", options={"num_ctx": 8}, **fields)

    long = "word " * 1000
    expected = server.post("/v1/embeddings", input=long, truncate_prompt_tokens=-1).json
    answer = embed(input=long).json
    assert answer["embeddings"][0] == pytest.approx(expected["data"][0]["embedding"], abs=1e-6)
    assert answer["prompt_eval_count"] == expected["usage"]["prompt_tokens"]
    refusal = embed(input=long, truncate=False)
    assert (refusal.status, "truncate to true" in refusal.json["error"]) == (400, True)
    assert server.post("/api/embeddings", prompt=long).status == 400
