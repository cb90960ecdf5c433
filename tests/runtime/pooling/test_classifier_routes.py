"""/classify, /score and /pooling, on a worker and through a router."""

import numpy as np
import pytest
from support.classifiers import (
    LABELS,
    TAGS,
    reference_class_logits,
    save_classifier,
    save_tagger,
    softmax,
)
from support.embedders import QUERY, TEXTS, reference_logits, reference_states, unit
from support.mock_openai import MockOpenAI
from support.routing import Router
from support.server import EXACT, Server

from stoker.protocol.worker_protocol import STATUS_PATH

NAMES = ("embedder", "reranker", "moods", "tagger")


def close(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("moods"))


@pytest.fixture(scope="module")
def fleet(embedder, reranker, moods, tmp_path_factory):
    models = embedder, reranker, moods, save_tagger(tmp_path_factory.mktemp("tagger"))
    names = [f"--served-model-name={name}" for name in NAMES]
    with Server(*models, *names, *EXACT) as worker:
        # Two more list the reranker, and answer 404 to its routes. One is of the first release.
        status = worker.get(STATUS_PATH).json
        status |= {"pooling": status["pooling"][1:], "classifiers": []}
        with (
            MockOpenAI("m", pages={STATUS_PATH: status | {"version": "0.1.0"}}) as old,
            MockOpenAI("m", pages={STATUS_PATH: status}) as broken,
            Router([old, broken, worker]) as router,
        ):
            for each in (old, broken, worker):
                router.wait_for(each, healthy=True)
            yield {"worker": worker, "router": router, "old": old, "broken": broken}


@pytest.fixture(params=["worker", "router"])
def server(request, fleet):
    return fleet[request.param]


def scored(server, path="/score", **body):
    reply = server.post(path, **body)
    assert reply.status == 200, reply.text
    return [each["score"] for each in reply.json["data"]]


def test_models_are_listed_with_their_tasks(server):
    tasks = {each["id"]: each["task"] for each in server.get("/v1/models").json["data"]}
    assert tasks == dict(zip(NAMES, ["embed", "rerank", "classify", "token_classify"], strict=True))
    assert server.post("/tokenize", model="tagger", prompt="the").json["tokens"] == [2, 5, 3]


def test_the_first_releases_routers_see_only_tasks_that_they_know(fleet):
    status = fleet["worker"].get(STATUS_PATH).json
    assert [card["task"] for card in status["pooling"]] == ["embed", "rerank"]


def test_classify(server, moods):
    answer = server.post("/classify", input=TEXTS).json
    expected = softmax(reference_class_logits(moods, TEXTS))
    assert answer["data"] == [
        {"index": at, "label": LABELS[row.argmax()], "probs": close(row.tolist()), "num_classes": 3}
        for at, row in enumerate(expected)
    ]
    counts = [server.post("/tokenize", model="moods", prompt=t).json["count"] for t in TEXTS]
    assert (answer["model"], answer["usage"]["prompt_tokens"]) == ("moods", sum(counts))
    cut = server.post("/classify", model="reranker", input="a " * 999, truncate_prompt_tokens=9)
    assert (cut.json["data"][0]["num_classes"], cut.json["usage"]["total_tokens"]) == (1, 9)


def test_a_reranker_scores_one_query_or_one_for_each_document(server, reranker):
    logits = reference_logits(reranker, QUERY, TEXTS)
    for names in [("text_1", "text_2"), ("queries", "items"), ("data_1", "data_2")]:
        body = dict(zip(names, (QUERY, TEXTS), strict=True))
        assert scored(server, "/v1/score", **body) == close(1 / (1 + np.exp(-logits)))
    pairs = scored(server, queries=[QUERY, "b"], documents=TEXTS[:2], use_activation=False)
    assert pairs == close([logits[0], *reference_logits(reranker, "b", TEXTS[1:2])])


def test_an_embedder_scores_by_cosine(server, embedder):
    vectors = unit(np.stack([each.mean(0) for each in reference_states(embedder, TEXTS)]))
    one = scored(server, model="embedder", queries=TEXTS[0], documents=TEXTS)
    assert one == close(vectors @ vectors[0])
    each = scored(server, model="embedder", queries=TEXTS[::-1], documents=TEXTS)
    assert each == close((vectors[::-1] * vectors).sum(1))
    cut = {"queries": TEXTS[0], "documents": TEXTS[0], "max_tokens_per_doc": 3}
    (short,) = reference_states(embedder, TEXTS[:1], max_length=5)
    assert scored(server, model="embedder", **cut) == close([unit(short.mean(0)) @ vectors[0]])


def test_tokens_are_labelled_alike_through_the_router(fleet):
    body = {"input": ["Zoë in 北京", "", "the"], "aggregation_strategy": "first"}
    own, relayed = (
        fleet[role].post("/pooling", task="token_classify", ignore_labels=[], **body).json["data"]
        for role in ("worker", "router")
    )
    assert own == relayed
    assert [len(each["data"]) for each in own] == [8, 2, 3]
    assert [each["word"] for each in own[2]["entities"]] == ["the"]
    row = own[2]["data"][1]
    expected = {"label": TAGS[np.argmax(row)], "score": max(row), "start": 0, "end": 3}
    assert own[2]["tokens"][1] == expected
    (of_ids,) = fleet["router"].post("/pooling", input=[2, 5, 3]).json["data"]
    assert (of_ids["data"][1], of_ids["entities"]) == (close(row), None)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/classify", {"model": "tagger", "input": "a"}, "it serves /pooling"),
        ("/classify", {"messages": [{"role": "user", "content": "a"}]}, "the chat template"),
        ("/v1/rerank", {"model": "moods", "query": "a", "documents": "b"}, "it serves /classify"),
        ("/v1/completions", {"model": "moods", "prompt": "a"}, "it serves /classify"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "each of the 1 documents, not 2"),
        ("/score", {"text_1": [], "text_2": ["c"]}, "not 0"),
        ("/score", {"text_1": "a", "text_2": [1]}, "documents must be a string"),
        ("/score", {"model": "embedder", "text_1": "a " * 999, "text_2": "b"}, "queries[0] has"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "token_classify"),
        ("/pooling", {"input": [2, 3], "aggregation_strategy": "max"}, "not to token ids"),
    ],
)
def test_a_bad_request_is_explained(server, path, body, words):
    reply = server.post(path, **body)
    assert (reply.status, words in reply.error["message"]) == (400, True), reply.text


def test_a_worker_that_is_too_old_or_fails_is_passed_over(fleet):
    router = fleet["router"]

    def num_sent(role):
        return router.total("router_requests_total", worker=fleet[role].url)

    for path, body in [("/classify", {"input": "a"}), ("/score", {"text_1": "", "text_2": ""})] * 2:
        reply = router.post(path, model="reranker", **body)
        assert (reply.status, reply.headers["x-stoker-worker"]) == (200, fleet["worker"].url)
    assert (num_sent("old"), num_sent("broken") > 0) == (0, True)
