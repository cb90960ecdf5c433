"""The three chat APIs with their official clients, at a worker and through a router."""

import json

import anthropic
import openai
import pytest
from support.routing import Router
from support.scripted import SCRIPTED_STOKER
from support.server import RIGGED_STOKER, Server

TEMPLATE = (
    "{# <tool_call> </think> #}{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}"
    "{{ m.reasoning_content }}|{{ m.tool_call_id }}|{{ m.tool_calls }}|"
    "{{ m.content }}<|im_end|>{% endfor %}"
)
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
FUNCTION = {"name": "f", "parameters": SCHEMA}
CALL = '<tool_call>{"name": "f", "arguments": {"n": %d}}</tool_call>'
CALLING = {"extra_body": {"cache_salt": f"say:<think>Hm</think>Wait.{CALL % 1}{CALL % 2}"}}
ANSWERING = {"extra_body": {"cache_salt": "say:It is 3."}}
USER = {"role": "user", "content": "Hi"}
MODEL = {"model": "tiny"}


@pytest.fixture(scope="module")
def worker(tiny_llama):
    flags = ["--served-model-name", "tiny", "--chat-template", TEMPLATE, "--api-key", "key"]
    with Server(tiny_llama, *flags, program=SCRIPTED_STOKER) as running:
        running.api_key = "key"
        yield running


@pytest.fixture(scope="module", params=["worker", "router"])
def server(request, worker):
    if request.param == "worker":
        yield worker
        return
    with Router([worker], "--api-key", "key") as router:
        router.api_key = "key"
        yield router


@pytest.fixture
def gpt(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)


def second_turn_tokens(server, call_ids):
    """What each API must make of the conversation so far."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": "f", "arguments": f'{{"n": {n}}}'}}
        for n, id_ in enumerate(call_ids, 1)
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id_, "content": "ok"} for id_ in call_ids),
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    return server.post("/tokenize", messages=messages, tools=tools).json["count"]


def test_chat_completions(gpt):
    request = {
        **MODEL,
        **CALLING,
        "messages": [USER],
        "tools": [{"type": "function", "function": FUNCTION}],
    }
    with gpt.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, gpt.chat.completions.create(**request).choices):
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == (
            "Hm",
            "Wait.",
            "tool_calls",
        )
        assert [call.function.arguments for call in message.tool_calls] == ['{"n": 1}', '{"n": 2}']
        assert len({call.id for call in message.tool_calls}) == 2
    named = {
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "extra_body": {"cache_salt": "say:<tool_call>"},
    }
    message = (
        gpt.chat.completions.create(**request | named, reasoning_effort="none", seed=1)
        .choices[0]
        .message
    )
    assert message.content is None and json.loads(message.tool_calls[0].function.arguments)[
        "n"
    ] in (1, 2)


def test_responses(gpt, server):
    request = {**MODEL, "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    events = server.post(
        "/v1/responses", **request, **CALLING["extra_body"], input="Hi", stream=True
    )
    events = [json.loads(line[5:]) for line in events.text.splitlines() if line.startswith("data:")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = list(dict.fromkeys(event["type"].removeprefix("response.") for event in events))
    assert " ".join(names) == (
        "created in_progress output_item.added content_part.added reasoning_text.delta "
        "reasoning_text.done content_part.done output_item.done output_text.delta output_text.done "
        "function_call_arguments.delta function_call_arguments.done completed"
    )
    with gpt.responses.stream(**request, **CALLING, input=[USER]) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    call_ids = [item.call_id for item in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id_, "output": "ok"} for id_ in call_ids]
    second = gpt.responses.create(**request, **ANSWERING, input=[USER, *first.output, *results])
    assert (second.output_text, second.status) == ("It is 3.", "completed")
    assert second.usage.input_tokens == second_turn_tokens(server, call_ids)
    cut = gpt.responses.create(**MODEL, **ANSWERING, input="Hi", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_messages(claude, server):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {**MODEL, "system": system, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    with claude.messages.stream(**request, **CALLING, messages=[USER], max_tokens=200) as stream:
        first = stream.get_final_message()
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm", "Wait.", "tool_use")
    assert [call.input for call in calls] == [{"n": 1}, {"n": 2}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    request["messages"] = [
        USER,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    for _ in range(2):
        second = claude.messages.create(**request, **ANSWERING, max_tokens=9, stop_sequences=[" 3"])
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == (
        "It is",
        "stop_sequence",
        " 3",
    )
    total = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > 0
    assert total == claude.messages.count_tokens(**request).input_tokens
    assert total == second_turn_tokens(server, [call.id for call in calls])


def test_a_schema_holds_in_each_api(gpt, claude):
    schema = {"type": "json_schema", "schema": {**SCHEMA, "additionalProperties": False}}
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema["schema"]}}
    texts = [
        gpt.chat.completions.create(
            **MODEL, **ANSWERING, messages=[USER], response_format=wrapped, seed=0
        )
        .choices[0]
        .message.content,
        gpt.completions.create(**MODEL, prompt="Hi", extra_body={"response_format": wrapped})
        .choices[0]
        .text,
        gpt.responses.create(
            **MODEL,
            input="Hi",
            text={"format": {"name": "x", **schema}},
            extra_body={"cache_salt": "say:{"},
        ).output_text,
        claude.messages.create(
            **MODEL,
            messages=[USER],
            max_tokens=50,
            extra_body={"output_config": {"format": schema}, "cache_salt": "say:{"},
        )
        .content[0]
        .text,
    ]
    assert all(json.loads(text) in ({"n": 1}, {"n": 2}) for text in texts)


def part(**content):
    return [{"role": "user", "content": [content]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", {"messages": part(type="image_url", uuid="a")}, "must have a url"),
        ("chat/completions", {"messages": part(type="input_audio")}, "only text"),
        ("chat/completions", {"messages": [USER], "tool_choice": "required"}, "1 to 512 tools"),
        (
            "chat/completions",
            {"messages": [USER], "structured_outputs": {"regex": "("}},
            "cannot be enforced",
        ),
        ("responses", {"input": part(type="input_image", file_id="a")}, "send image_url"),
        ("responses", {"input": part(type="input_file")}, "not supported"),
        ("responses", {"input": "a", "previous_response_id": "r"}, "has expired"),
        ("responses", {"input": "a", "tools": [{"type": "local_shell"}]}, "as a function"),
        ("responses", {"input": "a", "truncation": "middle"}, "truncation"),
        ("responses", {"input": [{"type": "function_call_output", "output": ""}]}, "call_id"),
        ("responses", {"input": 5}, "list of objects"),
        ("messages", {"messages": part(type="image"), "max_tokens": 1}, "base64 or url"),
        ("messages", {"messages": part(type="document"), "max_tokens": 1}, "not supported"),
        ("messages", {"messages": [USER]}, "max_tokens"),
        ("messages", {"messages": [USER] * 99, "max_tokens": 1}, "prompt is too long"),
        ("messages/count_tokens", {"messages": []}, "empty"),
    ],
)
def test_a_bad_request_gets_400_in_its_apis_shape(server, path, body, words):
    reply = server.post(f"/v1/{path}", **body, stream=True)
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply.json["error"]["message"]
    assert (reply.json.get("type") == "error") == path.startswith("messages")


def test_anthropics_client_understands_a_wrong_key_and_model(claude):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="no").messages.create(**MODEL, messages=[USER], max_tokens=1)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="other", messages=[USER], max_tokens=1)


def test_comments_keep_a_silent_stream_alive(tiny_llama, tmp_path):
    with Server(tiny_llama, env={"SWITCHES": tmp_path}, program=RIGGED_STOKER) as server:
        (tmp_path / "hold").touch()
        body = {"messages": [USER], "max_tokens": 2, "stream": True}
        response = server.send("POST", "/v1/messages", body).getresponse()
        assert response.readline() == b": keep-alive\n"
        (tmp_path / "hold").unlink()
        assert response.read().rstrip().endswith(b'{"type":"message_stop"}')
