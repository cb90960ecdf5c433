"""What one request costs the others, between the API and the engine."""

import asyncio
import threading
import time
import tracemalloc

import pytest
from support.server import PATIENCE
from support.tiny import random_tokens
from support.workers import registry_of

from stoker import LLM, RequestError, SamplingParams
from stoker.config.engine import EngineConfig
from stoker.protocol.request import GenerationRequest, TextPrompt, TokenPrompt
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.text.structured_outputs import mask_budget, matcher

LETTERS = SamplingParams(seed=1, max_tokens=6, structured_outputs={"regex": "[a-z]{200}"})


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, threads=1)


@pytest.fixture
def admission(llm):
    """For a long context."""
    usual = llm._engine.input_processor
    return InputProcessor(usual.renderer, usual.defaults, 2**17)


def test_choices_share_their_prompt(admission):
    prompts = [TokenPrompt(random_tokens(20_000, seed)) for seed in range(2)]

    def peak(n):
        tracemalloc.start()
        try:
            choices = admission.prepare(GenerationRequest(prompts, SamplingParams(n=n)))
            kept = [(c.sequence.block_hash(600, 32), c.prompt.report(c.sequence)) for c in choices]
            assert len({block_hash for block_hash, _ in kept}) == 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert (peak(128) - peak(1)) / 254 < 4000  # bytes for a choice; a copy would take 160,000


@pytest.mark.parametrize(
    ("params", "fields", "length"),
    [
        ({}, {"echo": True}, 2**14),
        ({}, {"needs_token_ids": True}, 2**14),
        ({"prompt_logprobs": 15}, {}, 2**7),
    ],
)
def test_an_answer_repeats_only_so_much_of_its_prompts(admission, params, fields, length):
    def prepare(n):
        prompts = [TokenPrompt([5] * length)]
        return admission.prepare(
            GenerationRequest(prompts, SamplingParams(n=n, **params), **fields)
        )

    assert len(prepare(65)) == 65
    with pytest.raises(RequestError, match="with n=66, the answer would repeat"):
        prepare(66)


def test_a_slow_grammar_holds_up_no_one_and_gives_the_same_answer(llm, monkeypatch):
    (expected,) = llm.generate("a", LETTERS)
    mask, may_go_on, engine_thread = (
        matcher.LLGuidanceMatcher._mask,
        threading.Event(),
        threading.get_ident(),
    )

    def slow_mask(self):
        if threading.get_ident() != engine_thread:
            assert may_go_on.wait(60)
        end = time.thread_time() + 2 * mask_budget._SLOW_SECONDS
        while time.thread_time() < end:
            pass
        return mask(self)

    monkeypatch.setattr(matcher.LLGuidanceMatcher, "_mask", slow_mask)
    plain = SamplingParams(max_tokens=20, ignore_eos=True)
    requests = [GenerationRequest([TextPrompt("a")], params) for params in (LETTERS, plain)]
    token_ids = []
    for number, delta in llm._engine.run(requests):
        if number == 0:
            token_ids += delta.token_ids
        elif delta.finish_reason:
            assert len(token_ids) == 1
            may_go_on.set()
    assert token_ids == expected.outputs[0].token_ids


def test_grammars_that_are_slow_to_compile_hold_up_no_plain_request(tiny_llama, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr(matcher.GrammarCompiler, "compile", lambda *_: gate.wait() and None)

    async def answer(params):
        async with worker.generate(GenerationRequest([TextPrompt("a")], params)) as generation:
            return [delta async for delta in generation.deltas]

    async def scenario():
        slow = [asyncio.create_task(answer(LETTERS)) for _ in range(40)]  # more than any pool has
        try:
            await asyncio.sleep(0)
            deltas = await asyncio.wait_for(answer(SamplingParams(max_tokens=1)), PATIENCE)
            assert deltas[-1].finish_reason
        finally:
            gate.set()
            await asyncio.gather(*slow)

    with registry_of(EngineConfig(model=str(tiny_llama), threads=1)) as worker:
        asyncio.run(scenario())


def test_llm_takes_a_priority_for_each_prompt(tiny_llama):
    llm = LLM(tiny_llama, threads=1, max_num_seqs=1, scheduling_policy="priority")
    prompts, params = [random_tokens(40, 0)] * 2, SamplingParams(max_tokens=1)
    # The one that runs second finds the other's block.
    assert [r.num_cached_tokens for r in llm.generate(prompts, params, priority=[1, 0])] == [32, 0]
    for wrong, words in (([1], "2 prompts but 1 priorities"), ([0, "a"], "must be an integer")):
        with pytest.raises(RequestError, match=words):
            llm.generate(prompts, params, priority=wrong)
