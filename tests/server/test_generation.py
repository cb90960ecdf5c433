"""Answers, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.tiny import MAX_LEN, random_tokens, reference_logits

HELLO = [{"role": "user", "content": "Hello"}]
EOS = 2


def chat(server, messages=HELLO, extra=None, **options):
    extra_body = {"ignore_eos": True, **(extra or {})}
    return server.client.chat.completions.create(
        model="tiny", messages=messages, extra_body=extra_body, **options
    )


def complete(server, prompt, extra=None, **options):
    extra_body = {"ignore_eos": True, "return_token_ids": True, **(extra or {})}
    return server.client.completions.create(
        model="tiny", prompt=prompt, extra_body=extra_body, **options
    )


def joined(stream):
    """The text and the finish reasons of each choice."""
    texts, reasons = {}, {}
    for choice in (choice for chunk in stream for choice in chunk.choices):
        assert choice.index not in reasons
        text = choice.delta.content if hasattr(choice, "delta") else choice.text
        texts[choice.index] = texts.get(choice.index, "") + text
        if choice.finish_reason:
            reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in sorted(texts)]


def test_a_greedy_chat_answer_is_that_of_transformers(server, tiny_llama, tokenizer):
    answer = chat(server, max_completion_tokens=12, temperature=0, extra={"return_token_ids": True})
    prompt = tokenizer.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n").ids
    (choice,) = answer.choices
    (logits,) = reference_logits(tiny_llama, [prompt + choice.token_ids])
    assert answer.prompt_token_ids == prompt
    assert choice.token_ids == logits[len(prompt) - 1 : -1].argmax(1).tolist()
    assert choice.message.content == tokenizer.decode(choice.token_ids)
    assert (answer.object, answer.model) == ("chat.completion", "tiny")
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)
    assert answer.usage.total_tokens == len(prompt) + 12


def test_sixteen_streams_at_once_equal_the_unstreamed_answers(server):
    def ask(seed, **options):
        messages = [{"role": "user", "content": "tell me " * seed}]
        return chat(server, messages, max_tokens=40, seed=seed, **options)

    alone = [ask(seed).choices[0].message.content for seed in range(16)]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda seed: joined(ask(seed, stream=True)), range(16)))
    assert together == [[(text, "length")] for text in alone]
    assert len(set(alone)) == 16


def test_the_clients_own_stream_helper_assembles_the_answer(server):
    options = {"model": "tiny", "messages": HELLO, "seed": 1, "max_tokens": 20, "n": 2}
    with server.client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = server.client.chat.completions.create(**options)
    assert [(c.message.role, c.message.content) for c in streamed.choices] == [
        ("assistant", c.message.content) for c in whole.choices
    ]


def test_a_stream_ends_with_usage_and_done(server):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(server, [5, 6, 7], max_tokens=4, n=2, **options)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 3, 8)
    reply = server.post("/v1/completions", prompt="a", stream=True)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith("}\n\ndata: [DONE]\n\n")
    assert "usage" not in reply.text


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_across_tokens_cuts_streams_and_wholes_alike(server, tokenizer, keep):
    words = {str(tokenizer.token_to_id(word)): 100 for word in "abcd"}
    options = {"max_tokens": 60, "seed": 3, "logit_bias": words}
    text = complete(server, "x", **options).choices[0].text
    stop = text[20:24]
    expected = text[: text.index(stop) + len(stop) * keep]
    options |= {"stop": ["never", stop], "extra": {"include_stop_str_in_output": keep}}
    (choice,) = complete(server, "x", **options).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (expected, "stop", stop)
    assert len(choice.token_ids) == text.index(stop) + len(stop)
    assert joined(complete(server, "x", stream=True, **options)) == [(expected, "stop")]


def test_text_held_for_a_stop_string_is_released_at_the_end(server, tokenizer):
    options = {"logit_bias": {str(tokenizer.token_to_id("a")): 100}, "max_tokens": 3}
    assert joined(complete(server, "x", stop="aaaa", stream=True, **options)) == [("aaa", "length")]


def test_end_tokens_and_min_tokens(server):
    def ending(token, **options):
        (choice,) = server.complete(
            prompt="x", logit_bias={token: 100}, return_token_ids=True, **options
        )["choices"]
        return len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"]

    assert ending(EOS) == (1, "stop", None)
    assert ending(EOS, min_tokens=5) == (6, "stop", None)
    assert ending(EOS, ignore_eos=True) == (16, "length", None)
    assert ending(70, stop_token_ids=[70]) == (1, "stop", 70)


def test_special_tokens_are_shown_on_request(server):
    options = {"logit_bias": {"1": 100}, "max_tokens": 1}
    assert complete(server, "x", **options).choices[0].text == ""
    shown = complete(server, "x", {"skip_special_tokens": False}, **options)
    assert shown.choices[0].text == "<|im_start|>"


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_filters_reach_the_sampler(server, narrow):
    greedy = complete(server, "x", temperature=0).choices[0].token_ids
    assert complete(server, "x", narrow).choices[0].token_ids == greedy


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_reach_the_sampler(server, name):
    def variety(extra):
        answer = complete(server, "x", extra, temperature=0, max_tokens=150)
        return len(set(answer.choices[0].token_ids))

    assert variety({name: 2}) > variety({})


@pytest.mark.parametrize("as_tokens", [False, True])
def test_lists_times_n_are_ordered_by_prompt_and_echoed(server, tokenizer, as_tokens):
    texts = ["first é", "the second"]
    token_ids = [tokenizer.encode(text).ids for text in texts]
    prompts, options = token_ids if as_tokens else texts, {"n": 3, "seed": 5, "echo": True}
    answer = complete(server, prompts, **options)
    assert [choice.index for choice in answer.choices] == list(range(6))
    for choice in answer.choices:
        assert choice.text == texts[choice.index // 3] + tokenizer.decode(choice.token_ids)
    assert len({choice.text for choice in answer.choices}) == 6
    assert answer.usage.prompt_tokens == sum(map(len, token_ids))
    assert answer.usage.completion_tokens == 6 * 16
    streamed = joined(complete(server, prompts, stream=True, **options))
    assert streamed == [(choice.text, "length") for choice in answer.choices]


def test_a_prefix_is_cached_within_its_salt_only(server):
    def ask(**extra):
        answer = complete(server, random_tokens(200, seed=11), extra, temperature=0)
        return answer.usage.prompt_tokens_details.cached_tokens, answer.choices[0].text

    counts, texts = zip(
        ask(), ask(), ask(cache_salt="a"), ask(cache_salt="b"), ask(cache_salt="a"), strict=True
    )
    assert 160 <= counts[1] < 200
    assert counts == (0, counts[1], 0, 0, counts[1])
    assert len(set(texts)) == 1


def test_chat_without_a_limit_may_fill_the_context(server):
    answer = chat(server, [{"role": "user", "content": "~" * 470}])
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (MAX_LEN, "length")


def test_template_options_and_parts_reach_the_prompt(server, tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "So"}]
    extra = {"continue_final_message": True, "return_token_ids": True}
    prompt = chat(server, messages, extra, max_tokens=1).prompt_token_ids
    text = "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\nSo"
    assert prompt == tokenizer.encode(text).ids
    counted = server.post("/tokenize", messages=messages, continue_final_message=True).json
    assert counted == {"tokens": prompt, "count": len(prompt), "max_model_len": MAX_LEN}
    assert server.post("/detokenize", tokens=prompt).json == {"prompt": text}


def test_parameters_that_ask_for_nothing_are_accepted(server):
    idle = {"user": "u", "tools": [], "response_format": {"type": "text"}, "stop": None}
    assert chat(server, max_tokens=2, **idle).usage.completion_tokens == 2


def test_models_are_listed_under_every_name(server):
    assert [model.id for model in server.client.models.list()] == ["tiny", "org/alias"]
    assert server.client.models.retrieve("org/alias").max_model_len == MAX_LEN
    assert server.complete(model="org/alias", prompt="a")["model"] == "org/alias"
