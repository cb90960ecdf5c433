"""Draft models and the roll-back of recurrent state, on tiny models and the real kernels."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
from support.drafts import always_draft, counters, outputs, without_lookup
from support.families import FAMILIES
from support.server import Server
from support.tiny import random_tokens, save_tiny_checkpoint

from stoker import LLM, SamplingParams, StokerError
from stoker.engine.speculation.draft_model import DraftModelProposer
from stoker.engine.speculation.draft_runner import DraftRunner
from stoker.engine.speculation.proposer import StepCosts
from stoker.runtime.generation import drafting

PROMPTS = [random_tokens(70) + random_tokens(9 * number + 1, number) for number in range(5)]
GREEDY = SamplingParams(max_tokens=70, temperature=0, logprobs=1, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.9, seed=5, frequency_penalty=0.3, n=2)
FOUR = {"num_speculative_tokens": 4}


@pytest.fixture(autouse=True)
def _drafts_keep_all_their_bits(monkeypatch):
    """So that a model that drafts for itself is exact."""
    monkeypatch.setattr(drafting, "_NATIVE_WEIGHTS", "int8")


@pytest.fixture(
    scope="module", params=["llama3", "mistral-window", "qwen3.5", "qwen4-moe", "granite4-mamba"]
)
def model(request, tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), **FAMILIES[request.param])


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_a_model_that_drafts_for_itself_is_always_right(model, monkeypatch, params):
    always_draft(monkeypatch)
    without_lookup(monkeypatch)
    llm = LLM(model, draft_model=model, speculative_config=FOUR)
    assert outputs(llm, PROMPTS, params) == outputs(LLM(model, speculation=False), PROMPTS, params)
    assert counters(llm).accepted_tokens == counters(llm).drafted_tokens > 200 * params.n


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_wrong_drafts_and_a_crowded_cache_change_no_bit(model, monkeypatch, params):
    always_draft(monkeypatch)
    monkeypatch.setattr(drafting, "_NATIVE_WEIGHTS", "int4")
    sizes = {"kv_cache_tokens": 320, "max_num_batched_tokens": 25, "state_cache_slots": 8}
    llm = LLM(model, draft_model=model, **sizes)
    plain = LLM(model, speculation=False, enable_prefix_caching=False, max_num_seqs=1)
    assert outputs(llm, PROMPTS, params) == outputs(plain, PROMPTS, params)
    assert 0 < counters(llm).accepted_tokens < counters(llm).drafted_tokens
    assert counters(llm).preemptions > 0
    assert llm._engine.engine._proposer._runner._cache.usage == 0


def test_a_state_that_was_cached_amid_drafts_is_exact(tmp_path, monkeypatch):
    always_draft(monkeypatch)
    model = save_tiny_checkpoint(tmp_path, **FAMILIES["qwen3.5"])
    llm, plain = LLM(model, draft_model=model), LLM(model, speculation=False)
    ((first,),) = outputs(llm, PROMPTS[:1], replace(GREEDY, max_tokens=300))
    later = [PROMPTS[0] + first.token_ids]
    (result,) = llm.generate(later, GREEDY, use_tqdm=False)
    assert result.num_cached_tokens > 256
    assert [result.outputs] == outputs(plain, later, GREEDY)


@pytest.mark.parametrize("vocab_size", [400, 440])
def test_the_tables_may_be_padded_unequally(tiny_llama, tmp_path, monkeypatch, vocab_size):
    always_draft(monkeypatch)
    llm = LLM(tiny_llama, draft_model=save_tiny_checkpoint(tmp_path, vocab_size=vocab_size))
    params = replace(SAMPLED, logit_bias={402: 4})
    expected = outputs(LLM(tiny_llama, speculation=False), PROMPTS, params)
    assert outputs(llm, PROMPTS, params) == expected
    assert 402 in expected[0][0].token_ids and counters(llm).drafted_tokens


def test_drafts_end_at_the_draft_model_s_context(tiny_llama, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    without_lookup(monkeypatch)
    llm = LLM(tiny_llama, draft_model=save_tiny_checkpoint(tmp_path, max_position_embeddings=90))
    assert len(outputs(llm, PROMPTS[:1], GREEDY)[0][0].token_ids) == 70
    assert 0 < counters(llm).drafted_tokens < 25


@pytest.fixture
def draft_tokens(monkeypatch):
    """The number of tokens in each of the draft model's steps."""
    sizes, forward = [], DraftRunner._forward

    def counted(runner, chunks, is_drafted):
        sizes.extend([sum(len(chunk.token_ids) for chunk in chunks.values())] if chunks else [])
        return forward(runner, chunks, is_drafted)

    monkeypatch.setattr(DraftRunner, "_forward", counted)
    return sizes


@pytest.fixture
def fixed_costs(monkeypatch, request):
    """Those of a model whose step takes 50 ms, or else 10 ms a token, with a draft of 5 ms."""
    record, record_time = StepCosts.record, DraftModelProposer._record_time
    stalls = iter(getattr(request, "param", ()))  # factors on the draft's first steps

    def fixed(costs, _, num_computed, num_generated, drafting):
        record(costs, max(0.05, 0.01 * num_computed), num_computed, num_generated)

    def fixed_draft(proposer, _, num_tokens):
        stall = next(stalls, 1)
        record_time(proposer, stall * max(0.005, 0.001 * num_tokens), num_tokens)

    monkeypatch.setattr(StepCosts, "record", fixed)
    monkeypatch.setattr(DraftModelProposer, "_record_time", fixed_draft)
    without_lookup(monkeypatch)


@pytest.mark.usefixtures("fixed_costs")
def test_the_length_of_a_draft_follows_its_acceptance(tiny_llama, tmp_path, draft_tokens):
    params = replace(GREEDY, max_tokens=400)
    good = LLM(tiny_llama, draft_model=tiny_llama)
    outputs(good, PROMPTS[:1], params)
    assert counters(good).accepted_tokens > 2 * counters(good).drafts > 100

    draft_tokens.clear()
    bad = LLM(tiny_llama, draft_model=save_tiny_checkpoint(tmp_path, hidden_size=64))
    outputs(bad, PROMPTS[:1], params)
    assert counters(bad).drafted_tokens < 60
    assert 20 < len(draft_tokens) < 200  # it still tries now and then


@pytest.mark.usefixtures("fixed_costs")
def test_a_full_batch_never_runs_the_draft_model(tiny_llama, draft_tokens):
    llm = LLM(tiny_llama, draft_model=tiny_llama, max_num_batched_tokens=2048)
    outputs(llm, [random_tokens(20, number) for number in range(16)], GREEDY)
    assert draft_tokens == []


@pytest.mark.usefixtures("fixed_costs")
def test_a_long_prompt_is_caught_up_in_pieces_and_only_once(tiny_llama, draft_tokens):
    llm, prompts = LLM(tiny_llama, draft_model=tiny_llama), [random_tokens(400)]
    outputs(llm, prompts, GREEDY)
    assert max(draft_tokens) < 70 and counters(llm).accepted_tokens
    draft_tokens.clear()
    outputs(llm, prompts, GREEDY)
    assert sum(draft_tokens) < 120


@pytest.mark.usefixtures("fixed_costs")
def test_choices_share_the_draft_s_prompt_too(tiny_llama, draft_tokens, monkeypatch):
    monkeypatch.setattr(StepCosts, "min_chance", lambda *_: 0)
    llm = LLM(tiny_llama, draft_model=tiny_llama, speculative_config=FOUR)
    outputs(llm, [random_tokens(321)], replace(SAMPLED, n=4, max_tokens=150))
    assert counters(llm).accepted_tokens and sum(draft_tokens) < 321 + 4 * 2 * 150


@pytest.mark.parametrize("fixed_costs", [(40, 40, 40)], indirect=True)
@pytest.mark.parametrize("length", [16, 200])
def test_a_stall_does_not_end_drafting(tiny_llama, fixed_costs, length):
    llm = LLM(tiny_llama, draft_model=tiny_llama)
    for number in range(8):
        before = counters(llm).accepted_tokens
        outputs(llm, [random_tokens(length, number)], GREEDY)
    assert counters(llm).accepted_tokens - before > 30


def test_a_draft_with_another_tokenizer_is_refused(tiny_llama, tmp_path):
    draft = shutil.copytree(tiny_llama, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {token: 402 - number for token, number in vocab.items() if number > 2}
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(StokerError, match=f"draft with {draft}: its tokenizer is not"):
        LLM(tiny_llama, draft_model=draft)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft_model": "/no/such"}, "cannot draft with /no/such: there is no folder"),
        ({"draft_model": " "}, "must be a name"),
        ({"draft_model": "x", "backend": "openvino"}, "does not check drafts"),
        ({"draft_model": "x", "speculation": False}, "contradict"),
        ({"draft_model": "x", "speculative_config": {"method": "mtp"}}, "different drafts"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a model"),
        ({"speculative_config": {"num_speculative_tokens": "3"}}, "positive integer"),
        ({"speculative_config": {"prompt_lookup_min": 5, "prompt_lookup_max": 3}}, "is above"),
        ({"speculative_config": [1]}, "JSON object"),
    ],
)
def test_bad_settings_are_named(tiny_llama, options, cause):
    with pytest.raises(StokerError, match=cause):
        LLM(tiny_llama, **options)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"method": "eagle3", "model": "some/head"}, "'eagle3' of --speculative-config is not"),
        ({"method": "mtp"}, "Not using the MTP head: this family has none"),
    ],
)
def test_vllm_s_drafts_that_cannot_run_here_only_warn(tiny_llama, caplog, settings, warning):
    with caplog.at_level(logging.WARNING):
        assert outputs(LLM(tiny_llama, speculative_config=settings), PROMPTS[:1], GREEDY)
    assert warning in caplog.text


def test_vllm_s_limits_are_followed(tiny_llama, monkeypatch):
    always_draft(monkeypatch)
    settings = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
    llm = LLM(tiny_llama, speculative_config=settings | {"disable_by_batch_size": 2})
    outputs(llm, PROMPTS[:1], GREEDY)
    drafts = counters(llm).drafts
    assert 10 < drafts < counters(llm).drafted_tokens <= 2 * drafts
    outputs(llm, [random_tokens(20, 1), random_tokens(20, 2)], GREEDY)
    assert counters(llm).drafts == drafts


def test_a_draft_model_on_pytorch(tiny_llama, monkeypatch):
    always_draft(monkeypatch)
    on_torch = {"backend": "torch", "device": "cpu"}
    params = replace(GREEDY, logprobs=None, max_tokens=30)
    llm = LLM(tiny_llama, draft_model=tiny_llama, **on_torch)
    plain = LLM(tiny_llama, speculation=False, **on_torch)
    assert outputs(llm, PROMPTS[:2], params) == outputs(plain, PROMPTS[:2], params)
    assert counters(llm).accepted_tokens > 30


@pytest.mark.parametrize(
    "flags",
    [
        ["--speculative-config", '{"model": "%s", "num_speculative_tokens": 3}'],
        ["--speculative_config.model", "%s", "--speculative-config.num-speculative-tokens=3"],
    ],
)
def test_vllm_s_spellings_reach_a_server(tiny_llama, flags):
    with Server(tiny_llama, *(flag.replace("%s", str(tiny_llama)) for flag in flags)) as worker:
        assert f"Drafting up to 3 tokens with {tiny_llama}" in worker.log
