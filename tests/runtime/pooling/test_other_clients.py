"""What TEI's, Cohere's and LangChain's clients send, to a worker and through a router."""

import json
import shutil
import sys

import numpy as np
import pytest
import tokenizers
from huggingface_hub import InferenceClient
from support.embedders import (
    QUERY,
    TEXTS,
    read_tokenizer,
    reference_logits,
    reference_states,
    save_pooled_model,
    unit,
    write_json,
)
from support.routing import Router
from support.server import EXACT, Server

from stoker import RequestError

LONG = json.__doc__[:900]
LANGCHAIN = "check_embedding_ctx_length=False"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """It does not normalise."""
    return save_pooled_model(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def worker(bare, reranker, tmp_path_factory):
    of_logits = shutil.copytree(reranker, tmp_path_factory.mktemp("reranker") / "model")
    settings = {"activation_fn": "torch.nn.Identity"}
    write_json(of_logits / "config_sentence_transformers.json", settings)
    with Server(bare, of_logits, "--auto-truncate", *EXACT) as server:
        yield server


@pytest.fixture(scope="module")
def router(worker):
    with Router([worker]) as server:
        yield server


@pytest.fixture(params=["worker", "router"])
def server(request):
    return request.getfixturevalue(request.param)


def means(folder, texts, **truncation):
    return np.stack([each.mean(0) for each in reference_states(folder, texts, **truncation)])


def close(values):
    return pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("path", ["", "/embed"])
def test_tei_embeds(server, bare, path):
    embed, expected = (
        InferenceClient(server.url + path, token="none").feature_extraction,
        means(bare, TEXTS),
    )
    assert embed(TEXTS) == close(unit(expected))
    assert embed(TEXTS[0], normalize=False) == close(expected[:1])
    assert embed(TEXTS, dimensions=8) == close(unit(expected[:, :8]))
    left = unit(means(bare, [LONG], max_length=130, direction="left"))
    assert embed(LONG, truncate=True, truncation_direction="Left") == close(left)


def test_tei_reranks(server, reranker):
    logits = reference_logits(reranker, QUERY, TEXTS)
    order, scores = np.argsort(-logits), 1 / (1 + np.exp(-logits))
    answer = server.post("/rerank", query=QUERY, texts=TEXTS).json
    assert answer == [{"index": at, "score": close(scores[at])} for at in order]
    answer = server.post(
        "/rerank", query=QUERY, texts=TEXTS, raw_scores=True, return_text=True
    ).json
    assert answer == [{"index": at, "score": close(logits[at]), "text": TEXTS[at]} for at in order]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/embed", {"inputs": LONG, "truncate": False}, "set truncate to true"),
        ("/embed", {"inputs": "a", "prompt_name": "x"}, "no prompt 'x'"),
        ("/embed", {"inputs": "a", "pooling": "cls"}, "pooling is not supported"),
        ("/embed", {"inputs": [1, "a"]}, "inputs must be"),
        ("/embed", [], "must be a JSON object"),
        ("/embed", b"{", "not valid JSON"),
        ("/rerank", {"query": "a", "texts": [LONG], "truncate": False}, "with the query"),
        ("/rerank", {"query": "a", "texts": [1]}, "texts[0]"),
        ("/rerank", {"query": "a", "texts": []}, "1 to 2048"),
    ],
)
def test_teis_errors(server, path, body, words):
    reply = server.request("POST", path, body)
    assert (reply.status, reply.json["error_type"]) == (400, "Validation")
    assert words in reply.json["error"]


def test_the_operator_lets_long_inputs_be_cut(server, bare, reranker):
    (answer,) = server.post("/v1/embeddings", input=LONG).json["data"]
    assert answer["embedding"] == close(means(bare, [LONG], max_length=130)[0])
    (result,) = server.post("/v1/rerank", query=QUERY, documents=[LONG]).json["results"]
    (logit,) = reference_logits(reranker, QUERY, [LONG], max_length=130)
    assert result["relevance_score"] == close(logit)


@pytest.mark.parametrize(("most", "side"), [(5, "right"), (5, "left"), (4096, "right")])
def test_coheres_limit_cuts_only_the_document(server, reranker, most, side):
    length = min(len(read_tokenizer(reranker).encode(QUERY).ids) + most + 1, 130)
    body = {"query": QUERY, "documents": [LONG], "truncation_side": side, "auto_truncate": False}
    answer = server.post("/v2/rerank", **body, max_tokens_per_doc=most).json
    cut = {"max_length": length, "strategy": "only_second", "direction": side}
    (logit,) = reference_logits(reranker, QUERY, [LONG], **cut)
    assert answer["usage"]["total_tokens"] == length
    assert answer["results"][0]["relevance_score"] == close(logit)


def test_another_tokenizers_ids_are_refused(server, bare):
    own = read_tokenizer(bare).encode(QUERY).ids
    for ids in ([own, own[1:-1]], [[0, 9906]]):
        assert LANGCHAIN in server.post("/v1/embeddings", input=ids).error["message"]
    advice = server.post("/v1/embeddings", input=own[1:-1]).error["message"]
    assert "with its special tokens, or send add_special_tokens: false" in advice
    for body in ({"input": own[:-1]}, {"input": own[1:-1], "add_special_tokens": False}):
        assert server.post("/v1/embeddings", **body).status == 200


def with_template(embedder, folder, template):
    shutil.copytree(embedder, folder)
    tokenizer = read_tokenizer(folder)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<|im_end|>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_model_with_only_a_closing_token_needs_that(embedder, load, tmp_path):
    embed = load(with_template(embedder, tmp_path / "model", "$A <|im_end|>"))
    assert len(embed([[5, 6, 2]])) == 1
    with pytest.raises(RequestError, match=f"does not end with the token id 2.*{LANGCHAIN}"):
        embed([[5, 6]])


def test_a_model_without_special_tokens_warns_once(embedder, load, tmp_path, caplog):
    embed = load(with_template(embedder, tmp_path / "model", "$A"))
    assert len(embed([[5, 6], [7]])) == 2
    assert caplog.text.count(LANGCHAIN) == 1
    with pytest.raises(RequestError, match=LANGCHAIN):
        embed([[9906]])


WITHOUT_NEWER_FIELDS = """
import stoker.version

stoker.version.VERSION = "0.1.0"
from stoker.cli.main import main
from stoker.server.pooling.schemas import RerankBody

del RerankBody.model_fields["auto_truncate"], RerankBody.model_fields["max_tokens_per_doc"]
main()
"""


def test_a_worker_that_lacks_the_newer_fields_serves_what_it_can(worker, reranker):
    (name,) = (each.id for each in worker.client.models.list() if each.id.endswith("model"))
    flags, program = ["--served-model-name", name], [sys.executable, "-c", WITHOUT_NEWER_FIELDS]
    body = {"query": QUERY, "documents": [LONG]}
    with Server(reranker, *flags, *EXACT, program=program) as old:
        assert old.post("/rerank", **body, auto_truncate=False).error["param"] == "auto_truncate"
        with Router([old]) as router:
            assert router.post("/rerank", query="a", texts=["b"], truncate=False).status == 200
            assert router.post("/rerank", **body, max_tokens_per_doc=4096).status == 200
            refused = router.post("/rerank", **body, max_tokens_per_doc=5)
            assert (refused.status, refused.error["param"]) == (400, "max_tokens_per_doc")
        with Router([old, worker]) as router:
            replies = [router.post("/rerank", **body, max_tokens_per_doc=5) for _ in range(2)]
            assert {each.headers["x-stoker-worker"] for each in replies} == {worker.url}


def test_only_ollamas_newer_route_normalises(server, bare):
    expected = means(bare, TEXTS)
    assert server.post("/api/embed", input=TEXTS).json["embeddings"] == close(unit(expected))
    shorter = server.post("/api/embed", input=TEXTS[0], dimensions=8).json["embeddings"]
    assert shorter == close(unit(expected[:1, :8]))
    assert server.post("/api/embeddings", prompt=TEXTS[0]).json["embedding"] == close(expected[0])
