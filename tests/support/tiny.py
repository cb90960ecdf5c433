"""Tiny random checkpoints, saved by transformers, which is also the oracle for their logits."""

import json
import re
import shutil

import numpy as np
import tokenizers

VOCAB_SIZE = 403  # no multiple of any tile
MAX_LEN = 512
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ADD_ONE = ("gemma3", "qwen3_5", "qwen3_next", "qwen4")  # to their norms' weights

_BUFFERS = ("layer_scalar", "e_score_correction_bias", "expert_bias")
_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LEN,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def save_tiny_checkpoint(
    folder, model_type="llama", dtype="float32", shard_size="1GB", gain=1.3, **config
):
    """Weights are large enough that a wrong rope or a missing norm or bias shows in the logits.

    A lower `gain` keeps a deeper model from amplifying rounding more than the others do.
    """
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if "text_config" in config:
        config = config | {"text_config": _SHARED | config["text_config"]}
    else:
        config = _SHARED | config
    settings = transformers.AutoConfig.for_model(model_type, **config)
    model = _auto_class(settings).from_config(settings)
    with torch.no_grad():
        scalars = [each for each in model.named_buffers() if each[0].endswith(_BUFFERS)]
        for name, values in [*model.named_parameters(), *scalars]:
            adds_one = model_type.startswith(ADD_ONE) and not re.search("vision_tower|visual", name)
            if "norm" in name and name.endswith("weight") and adds_one:
                values.uniform_(-0.5, 0.5).add_("linear_attn" in name)
            elif "norm" in name or name.endswith(("scale", "scalar")):
                values.uniform_(0.5, 1.5)
            elif name.endswith(_BUFFERS):
                values.normal_(0, 0.15)
            elif name.endswith("A_log"):
                values.uniform_(-4, 0)  # some heads remember further back than a chunk
            elif "patch" in name and values.ndim > 3:
                values.normal_(0, gain * values[0].numel() ** -0.5)
            elif values.ndim == 1 or name.endswith("bias"):
                values.normal_(0, 0.5)
            else:
                values.normal_(0, gain * values.shape[-1] ** -0.5)
            # As in trained models, where rounding would otherwise be amplified far more.
            if "q_norm" in name and model_type.startswith("gemma4"):  # it has no other scale
                values *= len(values) ** -0.5
            elif (
                values.ndim == 3 and "conv" not in name and "pos" not in name
            ):  # experts have much in common
                values.copy_(0.7 * values[:1] + 0.4 * values.roll(1, 0).flip(1))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    save_tiny_tokenizer(folder)
    return folder


def endless_copy(source, folder):
    """It never samples an end token, so a test can count on an answer that is still running."""
    shutil.copytree(source, folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    defaults = {"suppress_tokens": [token["id"] for token in added]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def rewrite(folder, change):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def unbalanced_copy(source, folder):
    """The same function, but with inputs of very unequal sizes, as trained models have."""

    def unbalance(tensors):
        for name, values in tensors.items():
            if name.endswith(("layernorm.weight", "model.norm.weight", "up_proj.weight")):
                values[::32] *= 16
            if re.search(r"(q|k|v|gate|up|down)_proj|mlp\.gate\.|lm_head", name):
                values[:, ::32] /= 16

    rewrite(shutil.copytree(source, folder), unbalance)
    return folder


def _auto_class(settings):
    import transformers

    has_vision = getattr(settings, "vision_config", None) is not None
    return getattr(
        transformers, "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    )


def save_tiny_tokenizer(folder, special_tokens=()):
    """Byte-level BPE, with <|endoftext|>, <|im_start|> and <|im_end|> as ids 0 to 2."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 3,  # models often have more rows than tokens
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special_tokens],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([json.__doc__], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def reference_logits(folder, prompts):
    """For each prompt, float32 logits [tokens, vocabulary]."""
    import torch
    import transformers

    auto = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return [model(torch.tensor([ids]), use_cache=False).logits[0].numpy() for ids in prompts]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE - 3, count).tolist()
