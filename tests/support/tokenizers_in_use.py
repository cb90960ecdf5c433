"""Tokenizers of the kinds that real checkpoints have."""

import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from stoker.checkpoint.loader import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


def download_tokenizer(name):
    return locate(name).folder


def save_sentencepiece_tokenizer(folder, metaspace):
    """With byte fallback, and spaces handled by Metaspace or, as in Llama 2, by plain rules."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=140, show_progress=False)
    learner.train_from_iterator([json.__doc__], trainer)
    learned = json.loads(learner.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {piece: token_id for token_id, piece in enumerate(pieces)},
            [tuple(merge) for merge in learned["merges"]],
            byte_fallback=True,
        )
    )
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()]
    else:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([tokenizers.AddedToken("▁<PRE>", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
