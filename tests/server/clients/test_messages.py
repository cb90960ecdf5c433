"""The end of the context, with Anthropic's client, at a worker and a router."""

import anthropic
import pytest
from support.mock_openai import MockOpenAI
from support.routing import Router
from support.tiny import MAX_LEN

ENDLESS = {"model": "tiny", "extra_body": {"cache_salt": "say:" + "~" * 100}}


def prompt_of(claude, num_tokens):
    def messages(length):
        return [{"role": "user", "content": "~" * length}]  # one token for each

    markup = claude.messages.count_tokens(model="tiny", messages=messages(1)).input_tokens - 1
    return messages(num_tokens - markup)


@pytest.mark.parametrize(
    ("room", "max_tokens", "reason"),
    [
        (20, 32000, "model_context_window_exceeded"),
        (1, 2, "model_context_window_exceeded"),
        (20, 20, "max_tokens"),
        (200, 32000, "end_turn"),
    ],
)
def test_max_tokens_may_exceed_the_room_left(claude, room, max_tokens, reason):
    request = {**ENDLESS, "messages": prompt_of(claude, MAX_LEN - room), "max_tokens": max_tokens}
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, claude.messages.create(**request)):
        assert (message.stop_reason, message.content[0].text) == (reason, "~" * min(room, 100))


@pytest.mark.parametrize(
    ("length", "words"),
    [
        (MAX_LEN, "prompt is too long: 512 tokens > 511 maximum"),
        (2**22, "prompt is too long: .* at least"),  # refused without being tokenised
    ],
)
def test_a_prompt_that_leaves_no_room_gets_the_words_that_make_claude_code_compact(
    claude, length, words
):
    with pytest.raises(anthropic.BadRequestError, match=words):
        claude.messages.create(**ENDLESS, messages=prompt_of(claude, length), max_tokens=32000)


def test_hosted_tools_and_their_blocks_are_skipped_with_one_line_in_the_log(claude, server):
    def count(tools, blocks):
        answer = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "b"}]}
        messages = [{"role": "user", "content": "a"}, answer, {"role": "user", "content": "c"}]
        tools = [{"name": "read", "input_schema": {}}, *tools]
        return claude.messages.count_tokens(model="tiny", messages=messages, tools=tools)

    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "m"}
    blocks = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": []},
    ]
    assert count([search, advisor], blocks) == count([advisor], blocks) == count([], [])
    for words in ("web_search, which is for", "hosted tool advisor", "server_tool_use block"):
        assert server.log.count(words) == 1
    with pytest.raises(anthropic.BadRequestError, match="only tool is web_search"):
        claude.messages.create(
            **ENDLESS, messages=prompt_of(claude, 50), max_tokens=1, tools=[search]
        )


def test_another_refusal_is_passed_on(server):
    schema = {"type": "json_schema", "schema": {"type": "string", "pattern": "("}}
    body = {"messages": [{"role": "user", "content": "a"}], "output_config": {"format": schema}}
    for max_tokens in (1, 32000):
        reply = server.post("/v1/messages", **body, max_tokens=max_tokens)
        assert (reply.status, "cannot be enforced" in reply.text) == (400, True), reply.text


def test_max_tokens_is_lowered_for_a_vllm_worker_too():
    def refuse_once(handler, _):
        mock.misbehave = None
        handler.reply(400, {"error": {"message": "max_tokens is too large", "code": 400}})

    with MockOpenAI("m", "vllm", tokenize=lambda _: [5] * 500) as mock, Router([mock]) as router:
        mock.misbehave = refuse_once
        messages = [{"role": "user", "content": "a"}]
        reply = router.post("/v1/messages", messages=messages, max_tokens=32000)
    assert reply.json["stop_reason"] == "model_context_window_exceeded", reply.text
    assert mock.last_body["max_tokens"] == 12
