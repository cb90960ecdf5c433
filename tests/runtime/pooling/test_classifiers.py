"""The heads of sequence and token classifiers, and the spans of tokens, against transformers."""

import asyncio
import json

import msgspec
import numpy as np
import pytest
from support.classifiers import (
    SEQUENCE,
    TOKEN,
    places,
    reference_class_logits,
    save_classifier,
    save_tagger,
    scores,
    softmax,
)
from support.embedders import TEXTS, write_json
from support.workers import registry_of

from stoker.config.engine import EngineConfig
from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.pooling import PoolingRequest
from stoker.runtime.pooling import head
from stoker.text.tokenizer import Tokenizer

STORY = "Zoë Müller met the baker in 北京, 🙂 then\nleft O'Hare-by the café."
MODERNBERT = dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1
)
WITH_BIASES = {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}
QWEN = {"num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 2}  # which ends each text


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def labelled(folder, requests, **options):
    """For each request's fields, what is said of its one input."""
    config = EngineConfig(model=str(folder), threads=1, backend="torch", **options)
    with registry_of(config) as registry:
        for fields in requests:
            pooled = asyncio.run(registry.pool(PoolingRequest(task="token_classify", **fields)))
            yield msgspec.to_builtins(*pooled.token_labels)


@pytest.mark.parametrize(
    ("model_type", "kind", "config"),
    [
        ("bert", SEQUENCE, {}),
        ("roberta", SEQUENCE, {}),
        ("xlm-roberta", SEQUENCE, {}),
        ("mpnet", SEQUENCE, {}),
        ("distilbert", SEQUENCE, {"hidden_dim": 128}),
        ("modernbert", SEQUENCE, MODERNBERT),
        ("modernbert", SEQUENCE, MODERNBERT | WITH_BIASES),
        ("qwen3", SEQUENCE, QWEN),
        ("roberta", TOKEN, {}),
        ("mpnet", TOKEN, {}),
        ("distilbert", TOKEN, {"hidden_dim": 128}),
        ("modernbert", TOKEN, MODERNBERT),
        ("qwen3", TOKEN, QWEN),
    ],
)
def test_each_head_gives_the_logits_of_transformers(tmp_path, load, model_type, kind, config):
    folder = save_classifier(tmp_path / "model", model_type, kind, **config)
    expected, classify = reference_class_logits(folder, TEXTS, kind), load(folder)
    task = "token_classify" if kind == TOKEN else "classify"
    assert classify(TEXTS, task=task, use_activation=False) == close(expected)
    assert classify(TEXTS, task=task) == close(softmax(expected))


@pytest.mark.parametrize(
    ("config", "has_sigmoid"),
    [
        ({"problem_type": "multi_label_classification"}, True),
        ({"problem_type": "regression"}, False),
        ({"id2label": {0: "good"}}, True),
        ({"id2label": {0: "stars"}, "problem_type": "regression"}, False),
    ],
)
def test_the_kind_of_problem_chooses_the_activation(tmp_path, load, config, has_sigmoid):
    folder = save_classifier(tmp_path / "model", **config)
    logits = reference_class_logits(folder, TEXTS)
    expected = 1 / (1 + np.exp(-logits)) if has_sigmoid else logits
    assert load(folder)(TEXTS, task="classify") == close(expected)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("tokenizer", ["cased", "uncased", "bytes"])
def test_entities_are_those_of_the_pipeline(tmp_path, tokenizer):
    import transformers

    if tokenizer == "bytes":
        text, folder = STORY.replace("\n", " "), save_classifier(tmp_path, kind=TOKEN)
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    else:
        text, folder = STORY, save_tagger(tmp_path, do_lower_case=tokenizer == "uncased")
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
    oracle = transformers.pipeline("token-classification", str(folder), tokenizer=theirs)
    options = [
        {"aggregation_strategy": strategy, "ignore_labels": ignored}
        for strategy in ("none", "simple", "first", "average", "max")
        for ignored in ([], ["O", "PER"])
    ]
    answers = list(labelled(folder, [{"inputs": [text], **each} for each in options]))
    for each, answer in zip(options, answers, strict=True):
        ours, expected = answer["entities"], oracle(text, **each)
        assert places(ours) == places(expected), each
        assert scores(ours) == close(scores(expected))
        assert all(found["word"] == text[found["start"] : found["end"]] for found in ours)
    assert len({str(answer["entities"]) for answer in answers[::2]}) == 5  # they all differ here


def test_spans_are_in_the_clients_text(tmp_path):
    """However it was lowered, stripped of accents, given a prompt or cut."""
    folder = save_tagger(tmp_path)
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"tag": "İn the "}})
    text, long = "İİ 🙂 e\u0301 THE", "a " * 50_000 + "the 🙂 in"
    requests = [
        {"inputs": [text]},
        {"inputs": [text], "prompt_name": "tag"},
        {"inputs": [long], "truncate_to": 5, "truncation_side": "left", "prompt_name": "tag"},
        {"inputs": [long], "truncate_to": 5, "prompt_name": "tag"},
    ]
    plain, prompted, left, right = (
        [(each["start"], each["end"]) for each in answer["tokens"]]
        for answer in labelled(folder, requests)
    )
    special, spans = (None, None), [(0, 1), (1, 2), (3, 4), (5, 7), (8, 11)]
    assert plain == [special, *spans, special]
    assert prompted == [*[special] * 3, *spans, special]
    assert [long[start:end] for start, end in left[1:-1]] == ["the", "🙂", "in"]
    assert right == [*[special] * 3, (0, 1), special]


def test_tokens_are_never_left_unlabelled_unasked(tmp_path, load, monkeypatch):
    tag = load(save_tagger(tmp_path / "model"), backend="torch", auto_truncate=True)
    with pytest.raises(RequestError, match=r"input\[1\] has 202; split it"):
        tag(["a", "a " * 200], task="token_classify")
    monkeypatch.setattr(head, "_MAX_TOKEN_VALUES", 128)
    with pytest.raises(RequestError, match=r"at most 8 tokens in a request, which input\[2\]"):
        tag(["a"] * 3, task="token_classify")


def assert_tokenises_as_in_transformers(folder, text, **changes):
    import transformers

    def ours():
        return Tokenizer.read(folder).encode(text, add_special_tokens=True)

    before, path = ours(), folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | changes)
    assert before != ours() == transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


@pytest.mark.parametrize("key", ["additional_special_tokens", "added_tokens_decoder"])
def test_a_marker_in_the_vocabulary_file_stays_whole(tmp_path, key):
    vocab = save_tagger(tmp_path) / "vocab.txt"
    lines = [*vocab.read_text(encoding="utf-8").split(), "[unused1]"]
    vocab.write_text("\n".join(lines), encoding="utf-8")
    entry = {str(len(lines) - 1): {"content": lines[-1], "special": True}}
    value = entry if key == "added_tokens_decoder" else lines[-1:]
    assert_tokenises_as_in_transformers(tmp_path, "the [unused1]", **{key: value})


def test_the_tokenizers_config_overrules_its_lower_casing(tmp_path):
    import transformers

    folder = save_tagger(tmp_path, do_lower_case=True)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert_tokenises_as_in_transformers(folder, "The", do_lower_case=False)


def test_the_tokenizers_config_overrules_its_prefix_space(tmp_path):
    import transformers

    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "Ġ"]
    vocab = {word: at for at, word in enumerate(words)}
    transformers.RobertaTokenizer(vocab=vocab, merges=[]).save_pretrained(tmp_path)
    assert_tokenises_as_in_transformers(tmp_path, "a", add_prefix_space=True)


def test_a_vocabulary_file_tokenises_as_in_transformers(tmp_path):
    import transformers

    folder = save_tagger(tmp_path, do_lower_case=True, strip_accents=False)
    size = len((folder / "vocab.txt").read_text(encoding="utf-8").split())
    write_json(folder / "added_tokens.json", {"baker": size})
    pair = STORY, "a [MASK]"
    expected = transformers.AutoTokenizer.from_pretrained(folder)(*pair)
    (ours,) = Tokenizer.read(folder).encode_many([pair], add_special_tokens=True)
    assert (ours.ids, ours.type_ids) == (expected["input_ids"], expected["token_type_ids"])
    assert size in ours.ids
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(StokerError, match="is for BertJapaneseTokenizer"):
        Tokenizer.read(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id2label": {"0": "a", "1": "b"}}, r"classifier.weight has shape \[3, 64\]"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "id2label must be 0 to 2"),
        ({"problem_type": "ranking"}, "problem_type must be one of"),
    ],
)
def test_a_config_that_does_not_fit_the_head_is_refused(tmp_path, load, change, message):
    folder = save_classifier(tmp_path / "model")
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | change)
    with pytest.raises(StokerError, match=message):
        load(folder)
