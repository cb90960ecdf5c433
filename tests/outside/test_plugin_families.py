"""Experts, windows, recurrent layers, multimodal and pre-quantised checkpoints, in each host."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import quantized
from support.families import FAMILIES
from support.gguf_files import save_llama_gguf
from support.hosts import (
    CACHE_TOKENS,
    KINDS,
    PREEMPTIONS,
    ask,
    cramped_flags,
    last_words,
    own_tokens,
    run_script,
    started,
)
from support.tiny import CHAT_TEMPLATE, random_tokens, save_tiny_checkpoint

from stoker import LLM, SamplingParams

pytestmark = pytest.mark.hosts

MULTIMODAL = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4-edge": "Gemma4ForConditionalGeneration",
    "qwen3.5-moe": "Qwen3_5MoeForConditionalGeneration",
}
# The hosts pass images on only to a template that loops over a message's parts.
PARTS_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message['content'] %}{{ part.text or '<image>' }}{% endfor %}{% endif %}",
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def save_family(folder, family):
    save_tiny_checkpoint(folder, **FAMILIES[family])
    if family in MULTIMODAL:
        make_multimodal(folder, MULTIMODAL[family])
    return folder


def make_multimodal(folder, architecture):
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    config = {"architectures": [architecture], "text_config": text, "vision_config": {}}
    config["model_type"] = text["model_type"].removesuffix("_text")
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    weights = {
        name.replace("model.", "model.language_model.", 1): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    weights["model.visual.norm.weight"] = np.ones(8, np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "chat_template.jinja").write_text(PARTS_TEMPLATE)
    # transformers would otherwise take the family's own, which does not fit the tiny vocabulary.
    tokenizer = {"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))


def check_text_only(host):
    def chat(*parts):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, *parts]}]
        return host.post("/v1/chat/completions", model="tiny", messages=messages, max_tokens=2)

    assert chat().status == 200
    refused = chat(IMAGE)
    assert refused.status == 400, refused.text
    assert "image" in refused.text or "multimodal" in refused.text


def check_with_prefix_cache(kind, checkpoint, *flags, is_multimodal=False):
    """The last prompt forks where the first one's window had long passed."""
    first = random_tokens(230)
    prompts = [first, first, first[:70] + random_tokens(60, 1)]
    expected = own_tokens(checkpoint, prompts, 30)
    size = ("--block-size" if kind == "vllm" else "--page-size"), 64
    with started(kind, checkpoint, *cramped_flags(kind), *size, *flags) as host:
        host.wait_until_ready()
        found = [ask(host, prompt, 30) for prompt in prompts]
        assert found == list(zip(expected, (0, 192, 64), strict=True))
        if is_multimodal:
            check_text_only(host)


@pytest.mark.parametrize("family", ["gemma3", "gemma4-edge"])
@pytest.mark.parametrize("kind", KINDS)
def test_windows_in_a_multimodal_checkpoint(kind, family, tmp_path):
    check_with_prefix_cache(kind, save_family(tmp_path, family), is_multimodal=True)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_quantised_with_awq(kind, tmp_path):
    source = save_family(tmp_path / "source", "mixtral")
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32}
    checkpoint, _ = quantized.save_twins(source, tmp_path, quantized.awq, settings)
    check_with_prefix_cache(kind, checkpoint, "--quantization", "awq_marlin")


@pytest.mark.parametrize("kind", KINDS)
def test_gpt_oss_in_mxfp4_completes_without_harmonys_vocabulary(kind, tmp_path):
    stored = quantized.load(save_family(tmp_path, "gpt-oss"))
    for name in [name for name in stored if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        groups = count, outputs, inputs // 32
        stored[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    quantized.save(tmp_path, stored, quantization_config={"quant_method": "mxfp4"})
    check_with_prefix_cache(kind, tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_recurrent_layers_when_chunked_preempted_and_short_of_states(kind, tmp_path):
    checkpoint, count = save_family(tmp_path, "qwen3.5-moe"), 300
    prompts = [random_tokens(70 + 9 * seed, seed) for seed in range(2 * CACHE_TOKENS // count)]
    expected = own_tokens(checkpoint, prompts, count)
    with started(kind, checkpoint, *cramped_flags(kind), STOKER_STATE_CACHE_SLOTS=18) as host:
        host.wait_until_ready()
        assert "At most 9 requests run at once" in host.log
        with ThreadPoolExecutor(len(prompts)) as pool:
            found = list(pool.map(lambda prompt: ask(host, prompt, count), prompts))
        assert found == [(tokens, 0) for tokens in expected]
        assert host.total(PREEMPTIONS[kind]) > 0
        ask(host, prompts[0], 1)
        assert ask(host, prompts[0], 5) in [(expected[0][:5], cached) for cached in (32, 64)]
        check_text_only(host)


_STREAMED = """
import asyncio, json, sys
from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

params = SamplingParams(temperature=0, max_tokens=1, min_tokens=1)
params.output_kind = RequestOutputKind.DELTA

async def answer(llm, index, prompt):
    async def halves():
        yield StreamingInput({"prompt_token_ids": prompt[:50]})
        await asyncio.sleep(0.2)
        yield StreamingInput({"prompt_token_ids": prompt[50:]})

    outputs = [each.outputs[0] async for each in llm.generate(halves(), params, str(index))]
    return [token for output in outputs for token in output.token_ids][-1:]

async def main():
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(sys.argv[1]))
    answers = (answer(llm, *each) for each in enumerate(json.loads(sys.argv[2])))
    print("found", await asyncio.gather(*answers))
    llm.shutdown()

asyncio.run(main())
"""


def test_a_request_keeps_its_state_while_vllm_waits_for_more_of_its_input(tmp_path):
    checkpoint = save_family(tmp_path / "model", "qwen3.5")
    prompts = [random_tokens(53, seed) for seed in range(8)]
    printed = run_script(
        "vllm", tmp_path, _STREAMED, checkpoint, prompts, STOKER_STATE_CACHE_SLOTS=3
    )
    assert f"found {own_tokens(checkpoint, prompts, 1)}" in printed.splitlines()


@pytest.mark.parametrize(
    ("kind", "flag"),
    [("vllm", "--distributed-executor-backend=mp"), ("sglang", "--enable-streaming-session")],
)
def test_what_would_bypass_the_states_is_refused_with_recurrent_layers(kind, flag, tmp_path):
    last = last_words(kind, save_family(tmp_path, "qwen3.5"), flag).splitlines()[-1]
    assert last.endswith(
        f"does not support {flag.partition('=')[0]} for a model with recurrent layers"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_gguf_file_gives_its_tokens_through_its_own_template(kind, tiny_llama, tmp_path):
    path = save_llama_gguf(tmp_path / "tiny-Q8_0.gguf", tiny_llama, "Q8_0")
    messages = [{"role": "user", "content": "Encode 12 objects, s'il vous plaît."}]
    params = SamplingParams(temperature=0, max_tokens=20, min_tokens=20)
    (expected,) = LLM(path, backend="native", threads=1).chat(messages, params)
    flags = *cramped_flags(kind), "--quantization", "gguf", "--load-format", "gguf"
    with started(kind, path, *flags) as host:
        host.wait_until_ready()
        tokens, _ = ask(host, expected.prompt_token_ids, 20)
        body = {"messages": messages, "temperature": 0, "max_tokens": 20, "min_tokens": 20}
        reply = host.post("/v1/chat/completions", model="tiny", **body).json
    assert tokens == list(expected.outputs[0].token_ids)
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    # vLLM holds back a last character that is cut short.
    texts = reply["choices"][0]["message"]["content"], expected.outputs[0].text
    assert texts[0].rstrip("\ufffd") == texts[1].rstrip("\ufffd")
