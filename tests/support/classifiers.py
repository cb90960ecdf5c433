"""Tiny random classifiers of texts and of tokens, with transformers as the oracle."""

import string

import numpy as np

from support.embedders import read_tokenizer, save_pooled_model, write_json

LABELS = ["sad", "calm", "glad"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SEQUENCE, TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"

_LETTERS = [*string.ascii_letters, *"éëüß北京"]
_VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "in", "##er", "##in", *".,'-"]
_VOCAB += [*_LETTERS, *(f"##{letter}" for letter in _LETTERS)]


def save_classifier(folder, model_type="bert", kind=SEQUENCE, **config):
    labels = dict(enumerate(TAGS if kind == TOKEN else LABELS))
    return save_pooled_model(folder, model_type, kind, **{"id2label": labels} | config)


def save_tagger(folder, **tokenizer_config):
    """A BERT token classifier that has a vocab.txt and no tokenizer.json."""
    save_classifier(folder, kind=TOKEN)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(_VOCAB) + "\n", encoding="utf-8")
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    return folder


def reference_class_logits(folder, texts, kind=SEQUENCE):
    """[texts, labels], or for a token classifier [tokens of all texts, labels]."""
    import torch
    import transformers

    model = getattr(transformers, kind).from_pretrained(folder)
    with torch.no_grad():
        ids = (torch.tensor([each.ids]) for each in read_tokenizer(folder).encode_batch(texts))
        logits = [model(input_ids=each).logits.numpy() for each in ids]
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in logits])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def places(entities):
    """What must equal transformers' exactly. Its `word` is decoded from tokens, and ours is not."""
    keys = ("entity", "entity_group", "index", "start", "end")
    return [{key: each[key] for key in keys if key in each} for each in entities]


def scores(entities):
    return [float(each["score"]) for each in entities]
