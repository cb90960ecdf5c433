"""Saves a checkpoint of random weights, for timing a shape that cannot be downloaded.

python benchmarks/random_checkpoint.py SHAPE FOLDER
"""

import argparse
import json
from pathlib import Path

import tokenizers
import torch
import transformers


def shape(model_type, layers, hidden, heads, kv_heads, vocab, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
        **more,
    }


SHAPES = {
    "toy": shape("llama", 2, 64, 2, 1, 30000, intermediate_size=128),
    "smollm2-360m": shape(
        "llama", 32, 960, 15, 5, 49152, intermediate_size=2560, tie_word_embeddings=True
    ),
    "llama-8b": shape("llama", 32, 4096, 32, 8, 128256, intermediate_size=14336),
    # 2.0 B parameters, of which a token reads an eighth, and a dense model that reads as many.
    "moe-2b": shape(
        *("qwen3_moe", 20, 1024, 8, 2, 32000),
        num_experts=80,
        num_experts_per_tok=7,
        moe_intermediate_size=384,
        tie_word_embeddings=True,
    ),
    "moe-2b-active": shape(
        "qwen3", 20, 1024, 8, 2, 32000, intermediate_size=7 * 384, tie_word_embeddings=True
    ),
}


def save_random_checkpoint(name, folder):
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    words = {f"w{number}": number for number in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "w2"}))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    save_random_checkpoint(arguments.shape, arguments.folder)
