"""Bad requests: the status, the shape and the numbers."""

import json

import openai
import pytest
from support.server import read_reply

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "a"}]}, TEXT: {"prompt": "a"}}
MIB = 2**20


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


# route, what differs from a valid body, the parameter blamed, a part of the message
INVALID = [
    (TEXT, {"prompt": None}, "prompt", "required"),
    (TEXT, {"prompt": ""}, "prompt", "empty"),
    (TEXT, {"prompt": []}, "prompt", "empty"),
    (TEXT, {"prompt": ["a", ""]}, "prompt", "prompt 1: the prompt is empty"),
    (TEXT, {"prompt": 5}, "prompt", "must be a string"),
    (TEXT, {"prompt": [403]}, "prompt", "403, but this model's ids run from 0 to 402"),
    (TEXT, {"prompt": [5, -1]}, "prompt", "-1"),
    (TEXT, {"prompt": [5, True]}, "prompt", "True"),
    (TEXT, {"prompt": [5, 1.5]}, "prompt", "1.5"),
    (TEXT, {"prompt": ["a"] * 1025}, "prompt", "1024"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt", "1152 choices; the limit is 1024"),
    (TEXT, {"n": 0}, "n", "from 1 to 128, not 0"),
    (TEXT, {"max_tokens": 0}, "max_tokens", "at least 1"),
    (TEXT, {"max_tokens": -2}, "max_tokens", "-2"),
    (TEXT, {"max_tokens": "5"}, "max_tokens", "integer"),
    (TEXT, {"min_tokens": 9, "max_tokens": 8}, "min_tokens", "(9) is more than max_tokens (8)"),
    (TEXT, {"temperature": -0.5}, "temperature", "-0.5"),
    (TEXT, {"temperature": 10**400}, "temperature", "number"),
    (TEXT, {"top_p": 1.5}, "top_p", "from 0 to 1, not 1.5"),
    (TEXT, {"top_k": -2}, "top_k", "-2"),
    (TEXT, {"presence_penalty": 3}, "presence_penalty", "from -2 to 2"),
    (TEXT, {"repetition_penalty": 0}, "repetition_penalty", "0.01"),
    (TEXT, {"seed": 2**64}, "seed", str(2**64)),
    (TEXT, {"logprobs": 21}, "logprobs", "20"),
    (TEXT, {"logit_bias": {"x": 1}}, "logit_bias", "token ids"),
    (TEXT, {"logit_bias": {"999": 1}}, "logit_bias", "999"),
    (TEXT, {"logit_bias": {"9": 101}}, "logit_bias", "101"),
    (TEXT, {"stop": 5}, "stop", "string"),
    (TEXT, {"stop": [""]}, "stop", "1 to 1024 characters"),
    (TEXT, {"stop": ["a"] * 65}, "stop", "65 entries; the limit is 64"),
    (TEXT, {"stop_token_ids": [403]}, "stop_token_ids", "403"),
    (TEXT, {"bad_words": [" "]}, "bad_words", "1 to 128 characters"),
    (TEXT, {"bad_words": ["a"] * 129}, "bad_words", "129 entries; the limit is 128"),
    (TEXT, {"bad_words": ["a"], "guided_regex": "a"}, "bad_words", "structured"),
    (CHAT, {"bad_words": ["a"], "functions": [{"name": "a"}]}, "bad_words", "tool calls"),
    (TEXT, {"cache_salt": ""}, "cache_salt", "1 to 1024"),
    (TEXT, {"best_of": 2}, "best_of", "not supported"),
    (TEXT, {"suffix": "x"}, "suffix", "no fill-in-the-middle tokens"),
    ("/infill", {"input_prefix": "a", "input_suffix": ""}, "suffix", "no fill-in-the-middle"),
    (TEXT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1 or at least 1"),
    (TEXT, {"temprature": 0}, "temprature", "not supported"),
    (CHAT, {"messages": []}, "messages", "empty"),
    (CHAT, {"messages": "hi"}, "messages", "list"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0]", "role"),
    (CHAT, saying(None), "messages[0].content", "no content"),
    (CHAT, saying(5), "messages[0].content", "string"),
    (CHAT, saying([{"type": "video_url"}]), "messages[0].content[0]", "only text"),
    (CHAT, saying([{"type": "image_url", "image_url": "data:,"}]), "messages", "takes no images"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", "at least 1"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format", "json_object"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0]", "a function"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
    (
        CHAT,
        {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
        "add_generation_prompt",
    ),
    ("/tokenize", {}, "prompt", "either"),
    ("/detokenize", {"tokens": [403]}, "tokens", "403"),
]


@pytest.mark.parametrize(("path", "change", "param", "words"), INVALID)
def test_an_invalid_request_gets_400_before_any_event(server, path, change, param, words):
    for streaming in [{}, {"stream": True}] if path in VALID else [{}]:
        reply = server.post(path, **VALID.get(path, {}) | change | streaming)
        assert reply.status == 400
        assert (reply.error["type"], reply.error["param"]) == ("invalid_request_error", param)
        assert words in reply.error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_over_long_request_is_refused_with_its_numbers(server, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(
            model="tiny", prompt=[5] * 500, max_tokens=13, stream=stream
        )
    assert caught.value.code == "context_length_exceeded"
    assert "512 tokens, but the request needs 513: 500 in the prompt and 13" in caught.value.message


def test_a_request_that_just_fits_is_served(server):
    answer = server.complete(prompt=[5] * 500, max_tokens=12, ignore_eos=True)
    assert answer["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (TEXT, {"prompt": "word " * MIB}, f"{5 * MIB} characters"),
        (TEXT, {"prompt": [5] * MIB}, f"has {MIB} tokens"),
        (CHAT, saying("word " * MIB), "characters"),
        ("/tokenize", {"prompt": "word " * MIB}, "characters"),
    ],
)
def test_a_huge_prompt_is_refused_by_its_size(server, path, body, words):
    error = server.post(path, **body).error
    assert error["code"] == "context_length_exceeded"
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_gets_400(server, body):
    reply = server.request("POST", TEXT, body)
    assert reply.status == 400
    assert "JSON" in reply.error["message"]


def test_a_body_from_curl_or_notepad_is_read(server):
    body = json.dumps({"prompt": "a"}).encode("utf-8-sig")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.request("POST", TEXT, body, form).status == 200


def test_a_body_declared_too_large_is_refused_unread(server):
    reply = server.request("POST", TEXT, None, {"Content-Length": str(16 * MIB + 1)})
    assert reply.status == 413
    assert str(16 * MIB) in reply.error["message"]


def test_a_chunked_body_is_refused_once_it_passes_the_limit(server):
    connection = server.send("POST", TEXT, None, {"Transfer-Encoding": "chunked"})
    connection.send(b"%x\r\n%b\r\n" % (16 * MIB + 1, b" " * (16 * MIB + 1)))  # and no last chunk
    assert read_reply(connection).status == 413


def test_an_error_does_not_repeat_a_huge_value(server):
    for body in ({"model": "x" * MIB}, {"x" * MIB: 1}, {"logit_bias": {"x" * MIB: "y"}}):
        reply = server.post(TEXT, prompt="a", **body)
        assert reply.error["message"]
        assert len(reply.text) < 2000


def test_an_unknown_model_gets_404_with_the_served_names(server):
    with pytest.raises(openai.NotFoundError, match="this server has tiny, org/alias") as caught:
        server.client.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(("path", "status"), [("/v1/nothing", 404), (CHAT, 405)])
def test_an_unknown_route_is_named(server, path, status):
    reply = server.get(path)
    assert (reply.status, reply.error["message"]) == (status, f"there is no route GET {path}")


def test_a_request_that_fails_in_the_engine_harms_no_other(server):
    bystander = server.send("POST", TEXT, {"prompt": "a", "max_tokens": 300, "ignore_eos": True})
    impossible = {"min_tokens": 1, "stop_token_ids": list(range(403))}
    reply = server.post(TEXT, prompt="a", **impossible)
    assert (reply.status, reply.error["type"]) == (500, "server_error")
    with pytest.raises(openai.APIError, match="every token is ruled out"):
        create = server.client.completions.create
        list(create(model="tiny", prompt="a", stream=True, extra_body=impossible))
    assert read_reply(bystander).json["usage"]["completion_tokens"] == 300
    assert server.get("/health").status == 200


def test_prompts_never_reach_the_log(server):
    secret = "my-secret-prompt"
    replies = [
        server.post(TEXT, prompt=secret),
        server.post(TEXT, prompt=secret * 100),
        server.post(CHAT, messages=secret),
        server.post(CHAT, **saying(secret), stream=True, max_tokens=2),
        server.request("POST", f"{TEXT}?q={secret}", secret.encode()),
    ]
    assert [reply.status for reply in replies] == [200, 400, 400, 200, 400]
    assert secret not in server.log
    assert "Traceback" not in server.log
