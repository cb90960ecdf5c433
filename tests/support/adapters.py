"""LoRA adapters for tiny checkpoints: saved by peft, which is also the oracle, or made up."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _base_model(base):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def save_peft_adapter(base, folder, seed=0, dtype="float32", **settings):
    """Each matrix's change is large enough to show in the logits."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8} | settings)
    model = peft.get_peft_model(_base_model(base), config)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if "lora_" in name:
                values.normal_(0, (0.25 if "lora_B" in name else 1) * values.shape[-1] ** -0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def peft_logprobs(base, adapter, prompt):
    """Of each token but the first."""
    import peft
    import torch

    model = _base_model(base)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    with torch.no_grad():
        logits = model(torch.tensor([prompt]), use_cache=False).logits[0]
    return logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].numpy()


def random_factors(seed=0, rank=4):
    """For the tiny Llama, under PEFT's names."""
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(2):
        for module, outputs in (("self_attn.v_proj", 64), ("mlp.up_proj", 192)):
            name = f"base_model.model.model.layers.{layer}.{module}"
            tensors[f"{name}.lora_A.weight"] = rng.normal(0, 0.1, (rank, 128)).astype("f4")
            tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.3, (outputs, rank)).astype("f4")
    return tensors


def save_adapter(folder, seed=0, rank=4, tensors=None, **settings):
    """For the tiny Llama, and without the seconds that importing peft takes."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank} | settings
    (folder / CONFIG).write_text(json.dumps(config))
    save_file(random_factors(seed, rank) if tensors is None else tensors, folder / WEIGHTS)
    return folder
