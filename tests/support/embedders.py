"""Tiny random embedders and rerankers, with transformers as the oracle for their outputs."""

import json

import numpy as np
import tokenizers

from support.tiny import VOCAB_SIZE, save_tiny_tokenizer

HIDDEN_SIZE = 64
TEXTS = [json.__doc__[start : start + length] for start, length in enumerate((90, 2, 41, 120, 9))]
QUERY = "What does the encoder do?"

_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
}


def save_pooled_model(folder, model_type="bert", kind="AutoModel", **config):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, **_SHARED | config)
    model = getattr(transformers, kind).from_config(settings)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if "norm.weight" in name.lower():
                values.uniform_(0.5, 1.5)
            else:
                values.normal_(0, 0.3 if values.ndim == 1 else 1.3 * values.shape[1] ** -0.5)
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    tokenizer = read_tokenizer(folder)
    second = ":1" if model_type == "bert" else ""
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A <|im_end|>",
        pair=f"<|endoftext|> $A <|im_end|> $B{second} <|im_end|>{second}",
        special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_reranker(folder, model_type="bert", **config):
    kind = "AutoModelForSequenceClassification"
    return save_pooled_model(folder, model_type, kind, **{"num_labels": 1} | config)


def save_modules(folder, *modules, package="sentence_transformers.models"):
    """Each module is a class's name and its config."""
    listed = [{"path": "", "type": f"{package}.Transformer"}]
    for number, (name, config) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{name}", "type": f"{package}.{name}"})
        if config is not None:
            write_json(folder / f"{number}_{name}" / "config.json", config)
    write_json(folder / "modules.json", listed)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def read_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def reference_states(folder, texts, **truncation):
    """For each text, hidden states [tokens, width]."""
    outputs = _run(folder, "AutoModel", texts, truncation)
    return [each.last_hidden_state[0].numpy() for each in outputs]


def reference_logits(folder, query, texts, **truncation):
    pairs = [(query, text) for text in texts]
    outputs = _run(folder, "AutoModelForSequenceClassification", pairs, truncation)
    return np.array([each.logits.item() for each in outputs])


def _run(folder, kind, items, truncation):
    import torch
    import transformers

    model, tokenizer = getattr(transformers, kind).from_pretrained(folder), read_tokenizer(folder)
    if truncation:
        tokenizer.enable_truncation(**truncation)
    for encoding in tokenizer.encode_batch(items):
        inputs = {"input_ids": torch.tensor([encoding.ids])}
        if any(encoding.type_ids):
            inputs["token_type_ids"] = torch.tensor([encoding.type_ids])
        with torch.no_grad():
            output = model(**inputs)
        yield output


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
