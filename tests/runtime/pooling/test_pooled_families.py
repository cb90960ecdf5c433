"""Every family of embedder and reranker against transformers, on every back end."""

import numpy as np
import pytest
import torch
from support.embedders import (
    QUERY,
    TEXTS,
    reference_logits,
    reference_states,
    save_modules,
    save_pooled_model,
    save_reranker,
    unit,
)
from support.tiny import random_tokens

from stoker.backends.torch.devices.base import Device

QWEN = {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 32}
MODERNBERT = {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 12}
MODERNBERT |= {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")}
GEMMA = {
    "model_type": "gemma3_text",
    "use_bidirectional_attention": True,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "query_pre_attn_scalar": 500,
    "sliding_window": 14,
    "layer_types": ["sliding_attention", "full_attention"],
}
# With the pooling that each is to get.
EMBEDDERS = {
    "bert": ({}, "mean"),
    "bert-with-head": ({"kind": "AutoModelForMaskedLM", "hidden_act": "gelu_new"}, "cls"),
    "xlm-roberta": ({"model_type": "xlm-roberta", "hidden_act": "relu"}, "mean"),
    "roberta": ({"model_type": "roberta", "kind": "AutoModelForMaskedLM"}, "mean"),
    "distilbert": ({"model_type": "distilbert", "hidden_dim": 100}, "mean"),
    "mpnet": ({"model_type": "mpnet"}, "mean"),
    "modernbert": (MODERNBERT, "mean"),
    "embedding-gemma": (GEMMA, "mean"),
    "qwen3-bare": (QWEN, "lasttoken"),
    "qwen3-with-head": (QWEN | {"kind": "AutoModelForCausalLM"}, "mean"),
}
POOL = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "lasttoken": lambda x: x[-1]}
# With the distance from the reference that each may reach.
VARIANTS = {
    "openvino-float": ({"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"}, 1e-4),
    "openvino-int8": ({"backend": "openvino", "weights": "int8"}, 0.1),
    "native": ({"backend": "native"}, 0.1),
    "torch": ({"backend": "torch"}, 1e-4),
    "torch-padded": ({"backend": "torch", "static_shapes": True}, 1e-4),
    "torch-int8-bf16": ({"backend": "torch", "weights": "int8", "dtype": "bf16"}, 0.1),
}
# Less than the longest text, which is then read in chunks, or alone.
SMALL_STEPS = {"max_num_batched_tokens": 48, "max_num_seqs": 4}


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr("torch.compile", lambda function, **_: function)


@pytest.fixture(scope="module", params=EMBEDDERS)
def family(request, tmp_path_factory):
    config, mode = EMBEDDERS[request.param]
    folder = save_pooled_model(tmp_path_factory.mktemp("family"), **config)
    save_modules(folder, ("Pooling", {"pooling_mode": mode}), ("Normalize", None))
    texts = [*TEXTS, "RoBERTa skips <|im_start|>, its padding, as it counts positions"]
    return folder, texts, unit(np.stack(list(map(POOL[mode], reference_states(folder, texts)))))


@pytest.fixture(scope="module", params=["bert", "xlm-roberta"])
def cross_encoder(request, tmp_path_factory):
    folder = save_reranker(tmp_path_factory.mktemp("family"), request.param)
    return folder, reference_logits(folder, QUERY, TEXTS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_embeddings_match_transformers(family, variant, load, uncompiled):
    folder, texts, expected = family
    options, limit = VARIANTS[variant]
    actual = load(folder, **options, **SMALL_STEPS)(texts)
    assert np.linalg.norm(actual - expected, axis=1).max() < limit


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores_match_transformers(cross_encoder, variant, load, uncompiled):
    folder, expected = cross_encoder
    options, limit = VARIANTS[variant]
    score = load(folder, **options)
    logits = score(TEXTS, query=QUERY, use_activation=False)[:, 0]
    assert logits == pytest.approx(expected, abs=limit)
    assert score(TEXTS, query=QUERY)[:, 0] == pytest.approx(1 / (1 + np.exp(-expected)), abs=limit)


def test_an_encoder_keeps_8_bits_on_the_native_back_end(embedder, load):
    description = load(embedder, backend="native", weights="int4").engine.backend.description
    assert description.startswith("native") and description.endswith("int8 weights")


def test_a_native_embedding_has_the_same_bits_in_any_batch(family, load):
    folder, texts, _ = family
    embed = load(folder, backend="native")
    assert np.array_equal(embed(texts), np.concatenate([embed([text]) for text in texts]))


def test_static_shapes_compile_nothing_under_traffic(embedder, load, monkeypatch):
    # Dynamo still traces and guards each shape; only the slow code generation is left out.
    monkeypatch.setattr(Device, "compiler", "eager")
    torch._dynamo.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    embed = load(embedder, backend="torch", static_shapes=True, max_num_batched_tokens=64)
    warmed = embed.engine.backend.counters().compilations
    assert warmed > before
    for lengths in ([1], [130], [65, 64, 33, 32, 31], [3] * 50):
        embed([random_tokens(length) for length in lengths], add_special_tokens=False)
    after = embed.engine.backend.counters()
    assert after.compilations == warmed
    assert after.padding_tokens > 0
