"""What the files of sentence-transformers ask for is done, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.embedders import (
    HIDDEN_SIZE,
    QUERY,
    TEXTS,
    read_tokenizer,
    reference_logits,
    reference_states,
    save_modules,
    unit,
    write_json,
)

from stoker.protocol.errors import RequestError, StokerError

MODEL_FILE, TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture
def folder(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "model")


def close(expected):
    return pytest.approx(np.array(expected), abs=1e-4)


def means(folder, texts, skip=0, **truncation):
    return unit(np.stack([x[skip:].mean(0) for x in reference_states(folder, texts, **truncation)]))


def edit_config(folder, **values):
    path = folder / "config.json"
    write_json(path, json.loads(path.read_text()) | values)


MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
FLAGS = ["cls_token", "max_tokens", "mean_tokens", MODES[3], "weightedmean_tokens", "lasttoken"]


@pytest.mark.parametrize(
    ("package", "config"),
    [
        ("sentence_transformers.models", {f"pooling_mode_{flag}": True for flag in FLAGS}),
        ("sentence_transformers.sentence_transformer.modules.pooling", {"pooling_mode": MODES}),
    ],
)
def test_every_pooling_mode_in_both_spellings(folder, load, package, config):
    def pool(x):
        weighted = np.average(x, 0, np.arange(1, len(x) + 1))
        return np.concatenate(
            [x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]]
        )

    save_modules(folder, ("Pooling", config), package=package)
    assert load(folder)(TEXTS) == close([pool(x) for x in reference_states(folder, TEXTS)])


def test_dense_modules_and_dimensions(folder, load):
    rng = np.random.default_rng(0)
    first, bias, second = (
        rng.normal(0, 0.2, shape).astype("f") for shape in ((20, HIDDEN_SIZE), 20, (12, 20))
    )
    plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    dense = ("Dense", {"out_features": 20}), ("Dense", {"out_features": 12, **plain})
    save_modules(folder, ("Pooling", {"pooling_mode": "cls"}), *dense, ("Normalize", None))
    save_file({"linear.weight": first, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    save_file({"linear.weight": second}, folder / "3_Dense/model.safetensors")
    pooled = np.stack([x[0] for x in reference_states(folder, TEXTS)])
    expected = np.tanh(pooled @ first.T + bias) @ second.T

    embed = load(folder)
    assert embed(TEXTS) == close(unit(expected))
    assert embed(TEXTS, dimensions=5) == close(unit(expected[:, :5]))
    assert embed(TEXTS, use_activation=False) == close(expected)
    with pytest.raises(RequestError, match="this model's 12, not 13"):
        embed(TEXTS, dimensions=13)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts(folder, load, include_prompt):
    prompts = {"query": "query:", "document": "passage:"}
    write_json(folder / MODEL_FILE, {"prompts": prompts, "default_prompt_name": "document"})
    write_json(folder / "1_Pooling/config.json", {"include_prompt": include_prompt})
    embed = load(folder)
    for name, prompt in ((None, "passage:"), ("query", "query:")):
        skip = 0 if include_prompt else len(read_tokenizer(folder).encode(prompt).ids) - 1
        expected = means(folder, [prompt + text for text in TEXTS], skip)
        assert embed(TEXTS, prompt_name=name) == close(expected)
    with pytest.raises(RequestError, match="it has query, document"):
        embed(TEXTS, prompt_name="other")


@pytest.mark.parametrize(
    ("file", "key"),
    [(TRANSFORMER_FILE, "max_seq_length"), ("tokenizer_config.json", "model_max_length")],
)
def test_the_length_limit_in_both_spellings(folder, load, file, key):
    write_json(folder / file, {key: 16})
    embed = load(folder)
    with pytest.raises(RequestError, match=r"is 16 tokens, but input\[1\] has \d\d"):
        embed(["a", TEXTS[0]])
    assert embed(TEXTS, truncate_to=-1) == close(means(folder, TEXTS, max_length=16))
    expected = means(folder, TEXTS, max_length=9, direction="left")
    assert embed(TEXTS, truncate_to=9, truncation_side="left") == close(expected)


def test_lower_case(folder, load):
    write_json(folder / TRANSFORMER_FILE, {"do_lower_case": True})
    assert load(folder)(["JSON Data"]) == close(means(folder, ["json data"]))


@pytest.mark.parametrize("limit", [12, 13, 30])
def test_a_pair_is_cut_as_tokenizers_cuts_it(reranker, load, limit):
    scores = load(reranker)(TEXTS, query=QUERY, truncate_to=limit, use_activation=False)
    assert scores[:, 0] == close(reference_logits(reranker, QUERY, TEXTS, max_length=limit))


@pytest.mark.parametrize("spelling", ["oldest", "older", "current"])
def test_a_rerankers_activation(reranker, load, tmp_path, spelling):
    folder, name = shutil.copytree(reranker, tmp_path / "model"), "torch.nn.modules.linear.Identity"
    if spelling == "oldest":
        edit_config(folder, sbert_ce_default_activation_function=name)
    elif spelling == "older":
        edit_config(folder, sentence_transformers={"activation_fn": name})
    else:
        write_json(save_modules(folder) / MODEL_FILE, {"activation_fn": name})
    assert load(folder)(TEXTS, query=QUERY)[:, 0] == close(reference_logits(folder, QUERY, TEXTS))


def test_tensorflows_names_for_norms(folder, load):
    expected = means(folder, TEXTS)
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    save_file(renamed, folder / "model.safetensors")
    assert load(folder)(TEXTS) == close(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: save_modules(f, ("Pooling", {}), ("LSTM", {})), "Pooling, LSTM"),
        (lambda f: save_modules(f, ("Pooling", {}), package="mine"), "mine.Transformer"),
        (lambda f: save_modules(f, ("Pooling", {"pooling_mode": "median"})), "'median'"),
        (lambda f: save_modules(f, ("Pooling", {}), ("Dense", {"use_residual": True})), "residual"),
        (lambda f: write_json(f / "modules.json", {"a": 1}), "must be a list"),
        (lambda f: write_json(f / MODEL_FILE, {"model_type": "SparseEncoder"}), "SparseEncoder"),
        (lambda f: write_json(f / TRANSFORMER_FILE, {"max_seq_length": "x"}), "bert_config.json"),
        (lambda f: edit_config(f, position_embedding_type="relative_key"), "relative_key"),
        (lambda f: edit_config(f, model_type="albert", architectures=["AlbertModel"]), "Albert"),
        (lambda f: edit_config(f, architectures=["BertForQuestionAnswering"]), "Answering"),
        (lambda f: edit_config(f, architectures=["BertForSequenceClassification"]), "classifier.w"),
        (lambda f: edit_config(f, auto_map={"AutoModel": "mine.Model"}), "its own code"),
        (lambda f: edit_config(f, model_type="qwen3", is_causal=False), "bidirectional"),
    ],
)
def test_anything_else_is_refused_by_name(folder, load, change, message):
    change(folder)
    with pytest.raises(StokerError, match=message):
        load(folder)
