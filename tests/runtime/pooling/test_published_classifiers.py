"""Two trained classifiers against the pipelines of transformers."""

import pytest
from support.classifiers import places, scores
from support.server import Server

pytestmark = pytest.mark.slow

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
TEXTS = [
    "My name is Wolfgang and I love living in Berlin.",
    "Zoë Müller left Siemens for São Paulo 🙂 and has regretted it since the World Cup.",
    "The film was fine, I suppose, though Christopher Nolan has done better.",
    "Angela Merkel met United Nations officials in New York on Tuesday.",
]
EACH_TOKEN = {"aggregation_strategy": "none", "ignore_labels": []}


@pytest.fixture(scope="module")
def server():
    with Server(SENTIMENT, NER) as running:
        yield running


@pytest.fixture(scope="module")
def entities(server):
    """Gives ours and the pipeline's, over all texts."""
    from transformers import pipeline

    oracle = pipeline("token-classification", NER)

    def entities(server=server, **options):
        answers = server.post("/pooling", input=TEXTS, **options).json["data"]
        ours = [found for each in answers for found in each["entities"]]
        return ours, [found for each in oracle(TEXTS, **options) for found in each]

    return entities


def test_sentiment(server):
    from transformers import pipeline

    ours = server.post("/classify", input=TEXTS).json["data"]
    theirs = pipeline("text-classification", SENTIMENT)(TEXTS)
    assert [each["label"] for each in ours] == [each["label"] for each in theirs]
    assert [max(each["probs"]) for each in ours] == pytest.approx(scores(theirs), abs=0.01)


def test_entities(entities):
    ours, theirs = entities(aggregation_strategy="first")
    assert places(ours) == places(theirs) != []
    assert scores(ours) == pytest.approx(scores(theirs), abs=0.01)


def test_each_tokens_label_span_and_probability(entities):
    ours, theirs = entities(**EACH_TOKEN)
    assert places(ours) == places(theirs) != []
    assert scores(ours) == pytest.approx(scores(theirs), abs=0.01)


def test_the_native_kernels_give_the_same_labels_and_entities(entities):
    with Server(NER, "--backend", "native") as native:
        tokens = entities(native, **EACH_TOKEN)
        ours, theirs = entities(native, aggregation_strategy="first")
    assert places(tokens[0]) == places(tokens[1])
    assert scores(ours) == pytest.approx(scores(theirs), abs=0.01)
