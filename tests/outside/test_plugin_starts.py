"""What shows only in a host's start: its defaults, its refusals, `vllm.LLM`."""

import json
import time

import numpy as np
import psutil
import pytest
from support.hosts import KINDS, START_PATIENCE, last_words, run_script, started
from support.server import Server
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker import LLM, SamplingParams
from stoker.checkpoint.loader import locate

pytestmark = pytest.mark.hosts

QUANTIZATION = "--quantization other than the checkpoint's (set STOKER_WEIGHTS)"


@pytest.mark.parametrize(
    ("kind", "flags", "names"),
    [
        (
            "vllm",
            "--tensor-parallel-size 2 --enable-lora --lora-target-modules o_proj",
            "--tensor-parallel-size; --lora-target-modules",
        ),
        ("vllm", "--pipeline-parallel-size 2 --offload-group-size 2", "--pipeline-parallel-size"),
        ("vllm", "--block-size 16", "--block-size other than a multiple of 32"),
        ("vllm", "--quantization fp8", QUANTIZATION),
        ("sglang", "--quantization fp8", QUANTIZATION),
        (
            "sglang",
            "--tp-size 2 --enable-multimodal --enable-mfu-metrics --model-checksum",
            "--enable-multimodal; --tp-size; --model-checksum",
        ),
        ("sglang", "--page-size 1", "--page-size other than a multiple of 32"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tiny_llama, kind, flags, names):
    log = last_words(kind, tiny_llama, *flags.split())
    assert log.splitlines()[-1].endswith(f"error: Stoker's plugin does not support {names}")
    for harmless in {"--offload-group-size", "--enable-mfu-metrics"} & set(flags.split()):
        assert f"these have no effect: {harmless}" in log


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_only_the_host_has_is_refused(kind, tmp_path):
    last = last_words(kind, save_tiny_checkpoint(tmp_path, "gemma")).splitlines()[-1]
    assert "error: the architecture GemmaForCausalLM (model_type gemma) is not supported" in last


@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_to_load_ends_the_host(tiny_llama, kind):
    log = last_words(kind, tiny_llama, STOKER_BACKEND="openvino", STOKER_DEVICE="GPU.9")
    assert "the device GPU.9 is not available" in log


def test_vllm_may_not_choose_its_own_platform(tiny_llama):
    assert "unset VLLM_TARGET_DEVICE" in last_words("vllm", tiny_llama, VLLM_TARGET_DEVICE="cpu")


@pytest.mark.parametrize(
    ("kind", "variable"), [("vllm", "VLLM_PLUGINS"), ("sglang", "SGLANG_PLUGINS")]
)
def test_the_log_says_what_left_the_plugin_out(tiny_llama, kind, variable):
    with started(kind, tiny_llama, **{variable: "other"}) as host:
        deadline = time.monotonic() + START_PATIENCE
        while f"will not use Stoker: {variable} leaves out stoker" not in host.log:
            assert host.process.poll() is None and time.monotonic() < deadline, host.log
            time.sleep(0.1)


@pytest.mark.parametrize(("kind", "package"), [("vllm", "vllm"), ("sglang", "sglang.srt")])
def test_without_the_variable_the_host_is_its_own(kind, package, tmp_path):
    script = f"""
import sys, {package}.platforms as platforms, {package}.plugins as plugins
plugins.{"load_general_plugins" if kind == "vllm" else "load_plugins"}()
print(type(platforms.current_platform).__module__.partition(".")[0])
print(*(name for name in sys.modules if name.startswith("stoker.plugins.")))
"""
    printed = run_script(kind, tmp_path, script, STOKER_PLUGIN=None)
    assert printed.splitlines()[-2:] == [kind, "stoker.plugins.entry"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_hub_model_needs_no_flags_and_is_held_once(kind):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    locate(name).fetch_weights()
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Name three rivers."}]}
    body |= {"temperature": 0, "max_tokens": 30}
    module = "sglang.launch_server" if kind == "sglang" else None  # the older of its commands
    with started(kind, name, module=module, STOKER_KV_CACHE_TOKENS=65536) as host:
        host.wait_until_ready()
        with Server(name, "--served-model-name", "tiny", "--backend", "native") as stoker:
            found, expected = (
                server.post("/v1/chat/completions", **body).json["choices"][0]["message"]["content"]
                for server in (host, stoker)
            )
        processes = psutil.Process(host.process.pid).children(recursive=True)
        largest = max(process.memory_info().rss for process in processes)
    assert found == expected
    # The cache takes 1.45 GiB. The host's libraries and the weights take less than that again.
    assert 1.45 < largest / 2**30 < 2.9


def test_vllm_fits_its_context_to_the_cache_and_reads_vllm_openvinos_variables(tiny_llama):
    variables = {
        "STOKER_BACKEND": "openvino",
        "STOKER_KV_CACHE_TOKENS": 256,
        "VLLM_OPENVINO_KV_CACHE_PRECISION": "u8",
        "VLLM_OPENVINO_ENABLE_QUANTIZED_WEIGHTS": "OFF",
    }
    with started("vllm", tiny_llama, "--fail-on-environ-validation", **variables) as host:
        host.wait_until_ready()
        assert "OpenVINO on CPU, float weights, f32 activations, u8 KV cache" in host.log
        assert host.get("/v1/models").json["data"][0]["max_model_len"] == 256
        reply = host.complete(prompt=random_tokens(250), max_tokens=6, ignore_eos=True)
        assert reply["usage"]["total_tokens"] == 256


_OFFLINE = """
import json, sys
from vllm import LLM, SamplingParams

prompt = json.loads(sys.argv[2])
llm = LLM(sys.argv[1], enable_trace_replay=True, max_logprobs=-1)

def ask(**fields):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 5, "ignore_eos": True} | fields)
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]

scored = ask(prompt_logprobs=1, prompt_logprob_start=2).prompt_logprobs
listed = ask(prompt_logprob_token_ids=[[token] for token in prompt[1:-1]] + [[-1]])
print("found", json.dumps({
    "tokens": ask().outputs[0].token_ids,
    "scored": [row and row[token].logprob for row, token in zip(scored, prompt, strict=True)],
    "listed": listed.prompt_token_id_logprobs[:, 0].tolist(),
    "all": len(ask(logprobs=-1, max_tokens=1).outputs[0].logprobs[0]),
    "chosen": list(ask(logprob_token_ids=[8, 9]).outputs[0].logprobs[0]),
    "replayed": ask(trace_decode_token_ids=[5, 6, 7]).outputs[0].token_ids,
}))
"""


def test_vllm_as_a_library(tmp_path):
    """The vocabulary is wide, so that the prompt is scored in several slices."""
    vocab_size, prompt = 60_000, random_tokens(400)
    checkpoint = save_tiny_checkpoint(tmp_path / "wide", vocab_size=vocab_size)
    printed = run_script("vllm", tmp_path, _OFFLINE, checkpoint, prompt)
    (line,) = (line for line in printed.splitlines() if line.startswith("found "))
    found = json.loads(line.removeprefix("found "))

    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, prompt_logprobs=0)
    (own,) = LLM(str(checkpoint), backend="native").generate([prompt], params)
    tokens = list(own.outputs[0].token_ids)
    logprobs = [row[t].logprob for row, t in zip(own.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert found["tokens"] == tokens
    assert found["scored"] == [None] * 3 + [pytest.approx(each) for each in logprobs[2:]]
    assert found["listed"] == pytest.approx([*logprobs[:-1], -np.inf])
    assert (found["all"], found["chosen"]) == (vocab_size, [tokens[0], 8, 9])
    assert found["replayed"] == [5, 6, 7]
