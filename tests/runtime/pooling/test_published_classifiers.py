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


def test_each_tokens_label_and_span(entities):
    ours, theirs = entities(**EACH_TOKEN)
    assert places(ours) == places(theirs) != []


def test_each_tokens_probability_with_float_weights(entities):
    """With int8, a token that is torn between two labels can be further off than this."""
    with Server(NER, "--weights", "float") as exact:
        ours, theirs = entities(exact, **EACH_TOKEN)
    assert scores(ours) == pytest.approx(scores(theirs), abs=0.01)
