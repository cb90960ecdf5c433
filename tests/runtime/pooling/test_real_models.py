"""Trained models, with the default flags, against sentence-transformers."""

import numpy as np
import pytest
from support.server import Server

pytestmark = pytest.mark.outside

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Berlin is well known for its museums.",
    "Germany has about 84 million people, and its capital is its largest city. " * 40,
    "New York City is home to more than eight million people.",
    "Crème brûlée, 北京 and 🙂",
]


@pytest.fixture(scope="module")
def server():
    with Server(EMBEDDER, MPNET, RERANKER) as running:
        yield running


@pytest.mark.parametrize("model", [EMBEDDER, MPNET])
def test_embeddings(server, model):
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, "", "a"]
    cut = {"truncate_prompt_tokens": -1}
    answer = server.client.embeddings.create(model=model, input=texts, extra_body=cut)
    ours = np.array([each.embedding for each in answer.data])
    assert (ours * SentenceTransformer(model).encode(texts)).sum(1).min() >= 0.999


def test_order(server):
    from sentence_transformers import CrossEncoder

    ours = server.post("/v1/rerank", query=QUERY, documents=TEXTS, truncate_prompt_tokens=-1)
    theirs = CrossEncoder(RERANKER).rank(QUERY, TEXTS)
    assert [each["index"] for each in ours.json["results"]] == [e["corpus_id"] for e in theirs]
