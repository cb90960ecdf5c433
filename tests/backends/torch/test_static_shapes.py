"""After warm-up, traffic meets no new shape, and padding changes nothing."""

import pytest
import torch
from support.families import FAMILIES
from support.static_shapes import OperationLog, mixed_requests
from support.tiny import VOCAB_SIZE, save_tiny_checkpoint
from support.vision import random_picture, save_vision_checkpoint, user_message

from stoker import LLM, SamplingParams, StokerError
from stoker.backends.torch import gather_attention
from stoker.backends.torch.devices.plain import CpuDevice

MAX_LEN = 150
LIMITS = {
    "max_model_len": MAX_LEN,
    "max_num_seqs": 5,
    "max_num_batched_tokens": 75,
    "kv_cache_tokens": 290,
    "threads": 1,
}
STATIC = {"device": "xpu", "dtype": "f32", "static_shapes": True, **LIMITS}


def run(llm, count):
    results = llm.generate(*mixed_requests(count, MAX_LEN, VOCAB_SIZE), use_tqdm=False)
    return [[output.token_ids for output in result.outputs] for result in results]


def engine_of(llm):
    return llm._engine.engine


@pytest.mark.slow
def test_the_compiler_reports_nothing_after_warm_up(tiny_llama, monkeypatch):
    # The tracer decides when to compile again. Generating code would only add minutes.
    monkeypatch.setattr(CpuDevice, "compiler", "eager")
    llm = LLM(tiny_llama, static_shapes=True, **LIMITS)
    engine = engine_of(llm)
    before = engine.backend.counters()
    assert before.compilations > 10 and before.padding_tokens == 0
    run(llm, 500)
    after, counts = engine.backend.counters(), engine.scheduler.counters
    assert after.compilations == before.compilations
    assert after.padding_tokens > 0 and after.padding_attention_blocks > 0
    assert min(counts.preemptions, counts.hit_tokens, counts.accepted_tokens) > 0

    lazy = LLM(tiny_llama, static_shapes=True, skip_warmup=True, **LIMITS)
    assert engine_of(lazy).backend.counters().compilations == before.compilations
    run(lazy, 1)
    assert engine_of(lazy).backend.counters().compilations > before.compilations


@pytest.mark.parametrize("strategy", ["compact", "lin", "file"])
def test_no_single_operation_has_a_new_shape_and_the_tokens_are_the_same(
    tiny_llama, xpu, tmp_path, strategy
):
    (tmp_path / "buckets").write_text("(2, 7, [0, 1])\n(3, 1, 5)\n")
    chosen = (
        {"bucket_file": tmp_path / "buckets"}
        if strategy == "file"
        else {"bucket_strategy": strategy}
    )
    with OperationLog() as warm_up:
        llm = LLM(tiny_llama, **STATIC | chosen)
    with OperationLog() as traffic:
        tokens = run(llm, 30)
    assert traffic.calls.keys() - warm_up.calls.keys() == set()
    assert tokens == run(LLM(tiny_llama, backend="torch", device="cpu", speculation=False), 30)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5-moe"])
def test_nor_with_experts_windows_or_state(xpu, tmp_path, family):
    folder = save_tiny_checkpoint(tmp_path / "model", **FAMILIES[family])
    with OperationLog() as warm_up:
        llm = LLM(folder, **STATIC)
    with OperationLog() as traffic:
        tokens = run(llm, 12)
    assert traffic.calls.keys() - warm_up.calls.keys() == set()
    assert not any("local_scalar" in call[0] for call in traffic.calls)
    assert engine_of(llm).scheduler.counters.hit_tokens > 0
    uncached = {"enable_prefix_caching": False, "speculation": False, "threads": 1}
    assert tokens == run(LLM(folder, backend="torch", device="cpu", **uncached), 12)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_nor_does_a_decoder_that_reads_images(xpu, tmp_path, family):
    folder = save_vision_checkpoint(tmp_path, family)
    chats = [[user_message("Look:", random_picture(40, 20 * n, n))] for n in (1, 2)]
    chats.append([user_message("No picture")])

    def answers(llm):
        params = SamplingParams(temperature=0, max_tokens=4)
        return [each.outputs[0].token_ids for each in llm.chat(chats, params, use_tqdm=False)]

    with OperationLog() as warm_up:
        llm = LLM(folder, **STATIC)
    tokens = answers(llm)
    engine_of(llm).reset()  # the towers' outputs stay cached, and only they have any size
    with OperationLog() as traffic:
        assert answers(llm) == tokens
    assert traffic.calls.keys() - warm_up.calls.keys() == set()
    assert tokens == answers(LLM(folder, backend="torch", device="cpu"))


def test_a_step_has_no_loop_over_sequences_and_reads_nothing_back(tiny_llama):
    llm = LLM(tiny_llama, backend="torch", speculation=False)
    counts = []
    for size in (2, 24):
        with OperationLog() as log:
            prompts = [[5 + number] * (4 + number % 5) for number in range(size)]
            llm.generate(prompts, SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
        assert not any("local_scalar" in call[0] or "item" in call[0] for call in log.calls)
        counts.append(log.calls.total())
    assert counts[0] == counts[1]


def test_an_overflow_does_not_reach_the_next_holder_of_a_block(tiny_llama):
    llm = LLM(tiny_llama, backend="torch", kv_cache_tokens=32, enable_prefix_caching=False)
    greedy = SamplingParams(temperature=0, max_tokens=4)
    expected = llm.generate([5, 6], greedy, use_tqdm=False)[0].outputs[0].token_ids
    with torch.inference_mode():
        engine_of(llm).backend._program.body[0].weights[0][0] = torch.nan  # token 0's embedding
    with pytest.raises(StokerError, match="not finite"):
        llm.generate([0] * 20, greedy, use_tqdm=False)
    assert llm.generate([5, 6], greedy, use_tqdm=False)[0].outputs[0].token_ids == expected


def test_running_out_of_memory_names_the_bucket(tiny_llama, xpu, monkeypatch):
    decode = gather_attention.attend_decode

    def greedy_for_memory(*arguments):
        if len(arguments[8]) == 10:
            raise torch.OutOfMemoryError("XPU out of memory. Tried to allocate 2.00 GiB")
        decode(*arguments)

    monkeypatch.setattr(gather_attention, "attend_decode", greedy_for_memory)
    with pytest.raises(StokerError, match=r"out of memory in the decode bucket \(5, 1, 10\)"):
        LLM(tiny_llama, **STATIC)
