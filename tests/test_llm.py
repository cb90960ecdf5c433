"""stoker.LLM."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from support.tiny import random_tokens, reference_logits

from stoker import LLM, RequestError, SamplingParams, StokerError
from stoker.runtime.generation.llm_engine import LLMEngine

EXACT = {"backend": "openvino", "weights": "float", "kv_cache_dtype": "f32", "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, **EXACT)


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_a_batch_is_answered_in_order_as_transformers_would(llm, tiny_llama):
    prompts = [random_tokens(length, length) for length in (300, 1, 40)]
    results = llm.generate(prompts, GREEDY)
    assert [result.prompt_token_ids for result in results] == prompts
    whole = [prompt + output for prompt, output in zip(prompts, tokens(results), strict=True)]
    expected = [logits[-9:-1].argmax(1).tolist() for logits in reference_logits(tiny_llama, whole)]
    assert tokens(results) == expected


def test_every_form_of_prompt_gives_the_same_answer(llm, tiny_llama):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    ids = tokenizer.encode("Hello").ids
    (result,) = llm.generate("Hello", GREEDY)
    assert (result.prompt, result.outputs[0].text) == ("Hello", tokenizer.decode(*tokens([result])))
    forms = [ids, [ids], np.array([ids]), {"prompt_token_ids": ids}, iter([{"prompt": "Hello"}])]
    assert [tokens(llm.generate(form, GREEDY)) for form in forms] == [tokens([result])] * 5
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_settings(llm):
    first, second = llm.generate(
        ["a", "b"],
        [
            SamplingParams(n=3, max_tokens=2, seed=np.int64(1), ignore_eos=True),
            SamplingParams(max_tokens=4, logprobs=2, prompt_logprobs=0, ignore_eos=True),
        ],
    )
    assert [(o.index, len(o.token_ids), o.logprobs) for o in first.outputs] == [
        (index, 2, None) for index in range(3)
    ]
    (output,) = second.outputs
    own = [at[token].logprob for at, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(own))
    assert second.prompt_logprobs == [None]


def test_chat_takes_one_conversation_or_many_and_a_template_file(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    llm = LLM(tiny_llama, chat_template=tmp_path / "t.jinja", threads=1)
    options = {"chat_template_kwargs": {"greeting": "Oh"}}
    results = llm.chat(HELLO, GREEDY, **options) + llm.chat([HELLO, HELLO], GREEDY, **options)
    (plain,) = llm.generate("Oh Hello", GREEDY)
    assert [result.prompt_token_ids for result in results] == [plain.prompt_token_ids] * 3


def test_the_progress_bar_counts_answers_and_can_be_turned_off(llm, capsys):
    llm.generate(["a", "b", "c"], GREEDY)
    assert "3/3" in capsys.readouterr().err
    llm.generate("a", GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate(["a", [5] * 600]), "prompt 1: .* 512 tokens.* 600 in the prompt"),
        (lambda llm: llm.generate(b"abc"), "bytes"),
        (lambda llm: llm.generate([None]), "NoneType"),
        (lambda llm: llm.generate({"text": "a"}), "prompt_token_ids"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "sampling_params .* dict"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "2 prompts but 1"),
        (lambda llm: llm.generate("\ud800"), "not valid Unicode"),
        (lambda llm: llm.chat(HELLO[0]), "messages .* dict"),
        (lambda llm: llm.chat("Hello"), "messages .* str"),
        (lambda llm: SamplingParams(temperature=float("nan")), "temperature"),
        (lambda llm: SamplingParams(stop_token_ids=2), "stop_token_ids must be a list"),
    ],
)
def test_bad_input_is_named(llm, call, words):
    with pytest.raises(RequestError, match=words):
        call(llm)


def test_it_works_on_after_an_interrupt(llm, monkeypatch):
    expected, step = tokens(llm.generate("a", GREEDY)), LLMEngine.step

    def interrupted(self):
        step(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LLMEngine, "step", interrupted)
        llm.generate(["b", "c"], GREEDY)
    assert tokens(llm.generate("a", GREEDY)) == expected


def test_threads_take_turns(llm):
    prompts = list("abcd")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda text: llm.generate(text, GREEDY, use_tqdm=False)[0], prompts)
    assert tokens(results) == tokens(llm.generate(prompts, GREEDY))


def with_generation_config(tiny_llama, tmp_path, values, encoding="utf-8"):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(values), encoding)
    return folder


@pytest.mark.parametrize("greedy", [{"do_sample": False, "temperature": 0.7}, {"top_k": 1}])
def test_generation_config_gives_defaults_that_a_request_overrides(
    llm, tiny_llama, tmp_path, greedy
):
    values = {"max_new_tokens": 8, "eos_token_id": [70, 71], **greedy}
    own = LLM(with_generation_config(tiny_llama, tmp_path, values, "utf-16"), **EXACT)
    expected = tokens(llm.generate("a", GREEDY))
    assert tokens(own.generate("a", SamplingParams(ignore_eos=True))) == expected
    free = SamplingParams(temperature=1, top_k=0, max_tokens=12, seed=1, ignore_eos=True)
    assert tokens(own.generate("a", free)) == tokens(llm.generate("a", free))
    for end in (70, 71, 2):  # the last is the tokenizer's
        assert tokens(own.generate("a", SamplingParams(logit_bias={end: 100}))) == [[end]]


@pytest.mark.parametrize(
    "values",
    [{"do_sample": "false"}, {"temperature": "0.7"}, {"eos_token_id": "2"}, {"max_new_tokens": 0}],
)
def test_a_wrong_value_in_generation_config_is_named(tiny_llama, tmp_path, values):
    with pytest.raises(StokerError, match=f"generation_config.json: {next(iter(values))} must"):
        LLM(with_generation_config(tiny_llama, tmp_path, values))
