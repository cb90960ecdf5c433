"""Qwen3.5's MTP head. transformers does not run it, so the oracle is made of its layers."""

import copy
import logging
from dataclasses import replace

import numpy as np
import pytest
from support.adapters import save_peft_adapter
from support.drafts import always_draft, counters, outputs, without_lookup
from support.families import FAMILIES
from support.steps import relative_error
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker import LLM, LoRARequest, SamplingParams
from stoker.engine.speculation.draft_runner import MtpRunner

MTP = {"method": "mtp", "num_speculative_tokens": 2}
PARAMS = SamplingParams(max_tokens=30, temperature=0, logprobs=1, ignore_eos=True)
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")


class Oracle:
    """Saves a random head into a checkpoint, under the names that Qwen's have."""

    def __init__(self, folder, family):
        import torch
        import transformers
        from safetensors.torch import load_file, save_file

        def load(path):
            return transformers.AutoModelForCausalLM.from_pretrained(path)

        self.folder = save_tiny_checkpoint(folder / "model", **FAMILIES[family])
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        donor = save_tiny_checkpoint(folder / "donor", **FAMILIES[family] | one_layer)
        self.model, self.body = load(self.folder), load(donor).model
        self.fc = torch.randn(128, 256) / 16
        self.norms = [copy.deepcopy(self.body.norm) for _ in NORMS]
        tensors = load_file(self.folder / "model.safetensors") | {"mtp.fc.weight": self.fc}
        for name, norm in zip(NORMS, self.norms, strict=True):
            tensors[f"mtp.{name}.weight"] = norm.weight.data.uniform_(-0.5, 0.5)
        for name, values in load_file(donor / "model.safetensors").items():
            own = name.removeprefix("model.").removeprefix("language_model.")
            if own.startswith(("layers.", "norm.")):
                tensors[f"mtp.{own}"] = values
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    def logits(self, tokens, drafted):
        """For the token after those, and after the drafted ones."""
        import torch

        def head(tokens, hidden):
            parts = self.model.model.embed_tokens(torch.tensor(tokens)), hidden
            joined = torch.cat([norm(x) for norm, x in zip(self.norms, parts, strict=True)], -1)
            inputs = (joined @ self.fc.T)[None]
            return self.body(inputs_embeds=inputs, use_cache=False).last_hidden_state[0, -1:]

        with torch.no_grad():
            states = self.model.model(torch.tensor([tokens[:-1]]), use_cache=False)
            hidden = torch.cat([torch.zeros(1, 128), states.last_hidden_state[0]])
            for count in range(len(drafted) + 1):
                hidden = torch.cat([hidden, head(tokens + drafted[:count], hidden)])
            return self.model.lm_head(hidden[-1]).numpy()


@pytest.fixture(scope="module", params=["qwen3.5", "qwen3.5-moe"])
def oracle(request, tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("mtp"), request.param)


def test_the_head_s_logits_are_right_in_a_batch_and_after_a_cached_prefix(oracle, monkeypatch):
    always_draft(monkeypatch)
    without_lookup(monkeypatch)
    seen, forward = [], MtpRunner._forward

    def recorded(runner, chunks, is_drafted):
        logits = forward(runner, chunks, is_drafted)
        wanted = [(sequence, chunk) for sequence, chunk in chunks.items() if chunk.num_wanted]
        for row, (sequence, chunk) in enumerate(wanted):
            drafted = list(chunk.token_ids) * is_drafted
            seen.append(([*sequence.token_ids], drafted, logits.to_array()[row].copy()))
        return logits

    monkeypatch.setattr(MtpRunner, "_forward", recorded)
    llm = LLM(oracle.folder, speculative_config=MTP, max_num_batched_tokens=50, max_num_seqs=4)
    params = replace(PARAMS, max_tokens=16)
    outputs(llm, [random_tokens(150), random_tokens(9, 1)], params)
    outputs(llm, [random_tokens(150) + random_tokens(20, 2)], params)
    assert counters(llm).hit_tokens == 128
    for length in (9, 150, 170):
        for is_drafted in (False, True):
            own = [x for x in seen if 0 < len(x[0]) - length < 17 and bool(x[1]) == is_drafted]
            expected = np.stack([oracle.logits(tokens, drafted) for tokens, drafted, _ in own])
            assert np.median(relative_error(np.stack([x[2] for x in own]), expected)) < 0.15


@pytest.mark.parametrize("temperature", [0, 3])
def test_the_head_changes_no_bit(oracle, monkeypatch, temperature):
    always_draft(monkeypatch)
    prompts = [random_tokens(40 * number + 3, number) for number in range(4)]
    params = replace(PARAMS, temperature=temperature, seed=1, max_tokens=90)
    llm = LLM(oracle.folder, speculative_config=MTP, kv_cache_tokens=384, max_num_batched_tokens=70)
    plain = LLM(oracle.folder, speculation=False, weight_cache_size=0)
    assert outputs(llm, prompts, params) == outputs(plain, prompts, params)
    assert counters(llm).drafted_tokens > 100 and counters(llm).preemptions
    assert counters(llm).accepted_tokens > 30 or not temperature  # the random numbers are shared


def test_nor_with_an_adapter(oracle, monkeypatch, tmp_path):
    always_draft(monkeypatch)
    save_peft_adapter(oracle.folder, tmp_path, target_modules=r".*_attn\.\w*proj\w*")
    options = {"enable_lora": True, "threads": 1, "kv_cache_tokens": 384, "calibration": False}
    llm = LLM(oracle.folder, speculative_config=MTP, **options)
    plain = LLM(oracle.folder, speculation=False, **options)
    asked = {"lora_request": [LoRARequest("a", 1, tmp_path), None], "use_tqdm": False}
    params = replace(PARAMS, temperature=3, seed=1)
    actual, expected = (each.generate([[5, 6]] * 2, params, **asked) for each in (llm, plain))
    assert actual == expected and actual[0] != actual[1] and counters(llm).accepted_tokens


def test_the_embedding_and_the_lm_head_are_held_once(oracle):
    engine = LLM(oracle.folder, speculative_config=MTP)._engine.engine
    own = {stack.first_weight.name for stack in engine._proposer._runner._head._matrices}
    assert own and not own & {"lm_head.weight", "model.embed_tokens.weight"}


def test_a_checkpoint_without_its_head_is_served_with_a_warning(tmp_path, caplog):
    folder = save_tiny_checkpoint(tmp_path, **FAMILIES["qwen3.5"])
    with caplog.at_level(logging.WARNING):
        assert outputs(LLM(folder, speculative_config=MTP), [[5, 6]], PARAMS)
    assert "lacks the tensor mtp.fc.weight" in caplog.text
