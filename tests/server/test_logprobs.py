"""Logprobs in each wire format, against transformers."""

import numpy as np
import pytest
from support.tiny import random_tokens, reference_logits

TOLERANCE = 5e-3


@pytest.fixture
def expected(tiny_llama):
    def logprobs(token_ids):
        """Row `i` is the distribution of token `i + 1`."""
        (logits,) = reference_logits(tiny_llama, [token_ids])
        return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:-1]

    return logprobs


def chosen(rows, token_ids):
    return pytest.approx(rows[np.arange(len(rows)), token_ids].tolist(), abs=TOLERANCE)


def likeliest(row, count):
    return pytest.approx(np.sort(row)[::-1][:count].tolist(), abs=TOLERANCE)


def test_chat_logprobs_are_the_models_own_whatever_the_sampling(server, expected):
    options = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 10,
        "logprobs": True,
        "top_logprobs": 3,
        "temperature": 0.5,
        "seed": 2,
        "logit_bias": {"0": -100, "1": -100, "2": -100, "50": 3},
        "extra_body": {"return_token_ids": True, "repetition_penalty": 1.5},
    }
    answer = server.client.chat.completions.create(**options)
    (choice,) = answer.choices
    rows, content = (
        expected(answer.prompt_token_ids + choice.token_ids)[-10:],
        choice.logprobs.content,
    )
    assert [entry.logprob for entry in content] == chosen(rows, choice.token_ids)
    for entry, row in zip(content, rows, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == likeliest(row, 3)
    spelled = b"".join(bytes(entry.bytes) for entry in content)
    assert spelled.decode(errors="replace") == choice.message.content

    stream = server.client.chat.completions.create(**options, stream=True)
    streamed = [entry for chunk in stream for entry in chunk.choices[0].logprobs.content]
    assert [entry.logprob for entry in streamed] == chosen(rows, choice.token_ids)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_and_the_output(server, expected, max_tokens):
    prompt = random_tokens(300, seed=max_tokens)  # more than one step's worth
    (choice,) = server.client.completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=max_tokens,
        echo=True,
        logprobs=2,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    ).choices
    token_ids, logprobs = prompt + choice.token_ids, choice.logprobs
    rows = expected(token_ids)
    assert len(logprobs.tokens) == 300 + max_tokens
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == chosen(rows, token_ids[1:])
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == chosen(rows, rows.argmax(1))


def test_prompt_logprobs_are_complete_when_the_prompt_is_cached(server, expected):
    prompt = random_tokens(100, seed=21)
    server.complete(prompt=prompt, max_tokens=1)
    assert server.complete(prompt=prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    rows = expected(prompt)
    for choice in server.complete(prompt=prompt, prompt_logprobs=1, n=2)["choices"]:
        first, *positions = choice["prompt_logprobs"]
        own = [position[str(token)] for position, token in zip(positions, prompt[1:], strict=True)]
        assert first is None
        assert [entry["logprob"] for entry in own] == chosen(rows, prompt[1:])
        ranks = (rows > rows[np.arange(99), prompt[1:]][:, None]).sum(1) + 1
        assert [entry["rank"] for entry in own] == pytest.approx(ranks.tolist(), abs=2)


def test_offsets_point_into_the_text_across_chunks(server, tokenizer):
    letters = {str(tokenizer.token_to_id(letter)): 100 for letter in "xyz"}
    stream = server.client.completions.create(
        model="tiny", prompt="é the JSON", echo=True, logprobs=0, logit_bias=letters, stream=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    text = "".join(choice.text for choice in choices)
    tokens = [token for choice in choices for token in choice.logprobs.tokens]
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert [text[a:b] for a, b in zip(offsets[2:], [*offsets[3:], None], strict=True)] == tokens[2:]
