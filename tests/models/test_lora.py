"""Adapters that peft has saved give peft's logprobs, alone and mixed in a batch."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.adapters import CONFIG, WEIGHTS, peft_logprobs, save_adapter, save_peft_adapter
from support.drafts import always_draft
from support.families import FAMILIES
from support.quantized import gptq, save_twins
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker import LLM, LoRARequest, RequestError, SamplingParams

PROMPT = random_tokens(70)
SCORING = SamplingParams(max_tokens=1, prompt_logprobs=0)
SIZES = {"threads": 1, "kv_cache_tokens": 1024, "max_model_len": 128}
BACKENDS = {
    "native": {"backend": "native", "calibration": False},
    "openvino": {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32"},
    "torch": {"backend": "torch"},
}
TARGETS = {
    "llama3": "all-linear",
    "phi3-window": "all-linear",  # qkv_proj and gate_up_proj
    "qwen3.5": "all-linear",
    "granite4-moe": r".*(self_attn\.._proj|shared_mlp\.(in|out)put_linear)",
    # These reorder the rows of what they store.
    "glm4": "all-linear",
    "granite4-mamba": r".*(self_attn\.._proj|mamba\.in_proj)",
    "qwen3-next": r".*_attn\.(q_proj|o_proj|in_proj_qkvz|in_proj_ba)",
    "deepseek-v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
}
VARIED = {
    "r": 6,
    "lora_alpha": 4,
    "use_rslora": True,
    "rank_pattern": {"o_proj": 3, r"^model\.layers\.1\..*": 9},
    "alpha_pattern": {r"layers.\d.self_attn.o_proj": 7, "(down|out)_proj|output_linear": 2},
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module", params=TARGETS)
def case(request, tmp_path_factory):
    root, targets = tmp_path_factory.mktemp("lora"), TARGETS[request.param]
    base = save_tiny_checkpoint(root / "base", **FAMILIES[request.param])
    plain = save_peft_adapter(base, root / "plain", 1, target_modules=targets)
    varied = save_peft_adapter(base, root / "varied", 2, target_modules=targets, **VARIED)
    adapters = [plain, None, varied]
    expected = [peft_logprobs(base, adapter, PROMPT) for adapter in adapters]
    return SimpleNamespace(base=base, adapters=adapters, expected=expected)


def requests_for(adapters):
    return [path and LoRARequest(path.name, 1, path) for path in adapters]


def logprobs(llm, adapters):
    results = llm.generate(
        [PROMPT] * len(adapters), SCORING, use_tqdm=False, lora_request=requests_for(adapters)
    )
    rows = (zip(PROMPT[1:], each.prompt_logprobs[1:], strict=True) for each in results)
    return np.array([[top[token].logprob for token, top in row] for row in rows])


def mistaken_copies(adapter, root):
    """One with a quarter too much of its scale, and one that lacks a matrix."""
    scaled, partial = (shutil.copytree(adapter, root / name) for name in ("scaled", "partial"))
    config = json.loads((adapter / CONFIG).read_text())
    (scaled / CONFIG).write_text(json.dumps(config | {"lora_alpha": 1.25 * config["lora_alpha"]}))
    tensors = load_file(adapter / WEIGHTS)
    left_out = min(name for name in tensors if "o_proj" in name or "out_proj" in name)
    module = left_out.partition("lora_")[0]
    save_file({k: v for k, v in tensors.items() if not k.startswith(module)}, partial / WEIGHTS)
    return [scaled, partial]


@pytest.mark.parametrize("backend", BACKENDS)
def test_adapters_match_peft_alone_and_mixed(case, backend, tmp_path, monkeypatch):
    llm = LLM(case.base, enable_lora=True, max_loras=2, **SIZES, **BACKENDS[backend])
    engine, slots = llm._engine.engine, []
    forward = engine.backend.forward
    monkeypatch.setattr(
        engine.backend,
        "forward",
        lambda batch: slots.append({*batch.token_slots()}) or forward(batch),
    )
    mixed = logprobs(llm, case.adapters)
    assert {0, 1, 2} in slots
    alone = np.concatenate([logprobs(llm, [adapter]) for adapter in case.adapters])
    # Of the mean error in a logprob. Native weights have 8 bits, which the base's error shows.
    limit = 1.5 * np.abs(alone[1] - case.expected[1]).mean() if backend == "native" else 1e-4
    for actual in (mixed, alone):
        assert np.abs(actual - case.expected).mean(1).max() < limit
    if backend == "native":
        assert np.array_equal(mixed, alone)
    mistaken = logprobs(llm, mistaken_copies(case.adapters[0], tmp_path))
    assert np.abs(mistaken - case.expected[0]).mean(1).min() > limit


def test_slots_caching_preemption_speculation_and_n_do_not_matter(case, monkeypatch):
    always_draft(monkeypatch)
    bias = dict.fromkeys(PROMPT[:3], 8)  # so that the text repeats, and some drafts are right
    params = SamplingParams(
        n=2, max_tokens=50, temperature=0.25, seed=1, logprobs=2, logit_bias=bias, ignore_eos=True
    )
    options = SIZES | BACKENDS["native"] | {"enable_lora": True}
    plain = LLM(
        case.base, **options, speculation=False, enable_prefix_caching=False, max_num_seqs=1
    )
    options |= {"kv_cache_tokens": 320, "max_num_batched_tokens": 25}
    crowded = LLM(case.base, **options, max_loras=1)
    expected, actual = (
        llm.generate([PROMPT] * 3, params, use_tqdm=False, lora_request=requests_for(case.adapters))
        for llm in (plain, crowded)
    )
    assert [each.outputs for each in actual] == [each.outputs for each in expected]
    assert len({each.outputs[0].cumulative_logprob for each in actual}) == 3
    counters = crowded._engine.engine.scheduler.counters
    assert min(counters.preemptions, counters.hit_tokens, counters.accepted_tokens) > 0


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_initialisations_that_are_taken_leave_the_base_alone(tiny_llama, tmp_path, start):
    """PEFT repeats an initialisation as it loads, so one that changed the base would show."""
    save_peft_adapter(tiny_llama, tmp_path, target_modules=["v_proj"], init_lora_weights=start)
    llm = LLM(tiny_llama, enable_lora=True, **SIZES, **BACKENDS["torch"])
    assert (
        np.abs(logprobs(llm, [tmp_path]) - peft_logprobs(tiny_llama, tmp_path, PROMPT)).max() < 1e-4
    )


def test_a_quantised_base_takes_adapters(tiny_llama, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    quantized, floats = save_twins(tiny_llama, tmp_path, gptq, settings)
    adapter = save_peft_adapter(floats, tmp_path / "adapter", target_modules="all-linear")
    llm = LLM(quantized, enable_lora=True, **SIZES, **BACKENDS["openvino"])
    assert np.abs(logprobs(llm, [adapter]) - peft_logprobs(floats, adapter, PROMPT)).mean() < 1e-4


def test_an_adapter_as_the_model_finds_its_base_and_keeps_its_template(tiny_llama, tmp_path):
    save_peft_adapter(tiny_llama, tmp_path, target_modules=["v_proj"], r=40)
    shutil.copy(tiny_llama / "config.json", tmp_path)  # as some trainers leave it
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    llm = LLM(tmp_path, **SIZES, **BACKENDS["torch"])
    assert np.abs(logprobs(llm, [None]) - peft_logprobs(tiny_llama, tmp_path, PROMPT)).max() < 1e-4
    chat, text = (
        llm.chat([{"role": "user", "content": "a"}], SCORING, use_tqdm=False),
        llm.generate("a!", SCORING, use_tqdm=False),
    )
    assert chat[0].prompt_token_ids == text[0].prompt_token_ids
    with pytest.raises(RequestError, match="enable_lora=True"):
        logprobs(llm, [tmp_path])


def test_llm_rereads_an_adapter_only_when_asked_or_once_it_has_made_room(tiny_llama, tmp_path):
    llm = LLM(tiny_llama, enable_lora=True, max_cpu_loras=1, **SIZES, **BACKENDS["native"])
    first, second = (save_adapter(tmp_path / str(seed), seed) for seed in (1, 2))
    old, new = logprobs(llm, [first, second])[::-1]
    save_adapter(second, 1)
    assert np.array_equal(logprobs(llm, [second])[0], old)
    again = LoRARequest("2", 1, second, load_inplace=True)
    llm.generate([PROMPT], SCORING, use_tqdm=False, lora_request=again)
    assert np.array_equal(logprobs(llm, [second])[0], new)
    save_adapter(first, 2)
    assert np.array_equal(logprobs(llm, [first])[0], old)


def test_a_draft_model_does_not_change_an_adapters_answer(tiny_llama, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    options = SIZES | BACKENDS["native"] | {"enable_lora": True}
    request = LoRARequest("a", 1, save_adapter(tmp_path, lora_alpha=1))
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=0, ignore_eos=True)
    plain = LLM(tiny_llama, **options, speculation=False)
    drafted = LLM(tiny_llama, **options, draft_model=tiny_llama)
    expected, actual = (
        llm.generate([PROMPT], params, use_tqdm=False, lora_request=request)[0].outputs
        for llm in (plain, drafted)
    )
    assert actual == expected
    assert drafted._engine.engine.scheduler.counters.drafted_tokens > 0
