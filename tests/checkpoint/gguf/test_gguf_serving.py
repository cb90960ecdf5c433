"""A GGUF file wherever a checkpoint can be given."""

import numpy as np
import pytest
from support.adapters import save_peft_adapter
from support.drafts import always_draft, counters, outputs, without_lookup
from support.routing import Router
from support.server import Server
from support.steps import open_backend, relative_error, run_together
from support.tiny import random_tokens, reference_logits

from stoker import LLM, LoRARequest, SamplingParams
from stoker.protocol.errors import StokerError
from stoker.router.tokenization import _folder_on_disk
from stoker.text.tokenizer import Tokenizer

PARAMS = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
SMALL = {"threads": 1, "kv_cache_tokens": 256, "calibration": False}
MESSAGES = [{"role": "user", "content": "Encode 12 objects, s'il vous plaît."}]


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
def test_every_back_end_gives_the_checkpoints_logits(backend, tiny_gguf, tiny_llama, changed):
    def logits(model):
        loaded = open_backend(model, threads=1, backend=backend, calibration=False)
        return run_together(loaded, [random_tokens(40)], [40])[0]

    np.testing.assert_array_equal(logits(tiny_gguf), logits(tiny_llama))
    (expected,) = reference_logits(tiny_llama, [random_tokens(40)])
    # The limits of tests/models/test_families.py for 8 bits.
    limit = 0.09 if backend == "native" else 0.07
    assert relative_error(logits(changed(kind="Q8_0")), expected).mean() < limit


def test_a_file_drafts_for_its_own_checkpoint(tiny_gguf, tiny_llama, monkeypatch):
    always_draft(monkeypatch)
    without_lookup(monkeypatch)
    llm = LLM(tiny_llama, draft_model=str(tiny_gguf), **SMALL)
    plain = LLM(tiny_gguf, quantization="gguf", speculation=False, **SMALL)
    assert outputs(llm, ["JSON is"], PARAMS) == outputs(plain, ["JSON is"], PARAMS)
    assert counters(llm).accepted_tokens
    with pytest.raises(StokerError, match="--quantization is awq, but the checkpoint is a GGUF"):
        LLM(tiny_gguf, quantization="awq")


def test_an_adapter_changes_it_as_it_does_the_checkpoint(tiny_gguf, tiny_llama, tmp_path):
    save_peft_adapter(tiny_llama, tmp_path, target_modules=["q_proj", "k_proj"])  # the permuted
    asked = {"lora_request": [LoRARequest("a", 1, tmp_path), None], "use_tqdm": False}
    actual, expected = (
        LLM(model, enable_lora=True, **SMALL).generate(["JSON is"] * 2, PARAMS, **asked)
        for model in (tiny_gguf, tiny_llama)
    )
    assert actual == expected and actual[0].outputs != actual[1].outputs


def test_a_chat_through_the_router(tiny_gguf, tiny_llama):
    (expected,) = LLM(tiny_llama, **SMALL).chat(MESSAGES, PARAMS, use_tqdm=False)
    flags = "--load-format", "gguf", "--no-calibration", "--served-model-name", "tiny"
    with Server(tiny_gguf, *flags) as worker, Router([worker]) as router:
        body = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
        reply = router.post("/v1/chat/completions", model="tiny", messages=MESSAGES, **body).json
    assert reply["prompt_token_ids"] == expected.prompt_token_ids
    assert reply["choices"][0]["token_ids"] == list(expected.outputs[0].token_ids)


def test_a_router_finds_the_tokenizer_of_the_file_that_a_host_reports(tiny_gguf, tiny_llama):
    found, expected = Tokenizer.read(_folder_on_disk(str(tiny_gguf))), Tokenizer.read(tiny_llama)
    assert found.share_unlike(expected) == expected.share_unlike(found) == 0
