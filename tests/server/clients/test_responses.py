"""Stored responses and the kinds of tool, with OpenAI's client, at a worker and a router."""

import json
import re

import openai
import pytest
from support.server import wait_until

SHELL = {"type": "function", "name": "run", "parameters": {"type": "object"}, "strict": False}
NAMESPACE = {"type": "namespace", "name": "shell", "description": "Commands.", "tools": [SHELL]}
PATCH = {"type": "custom", "name": "patch"}


def user(text):
    return {"role": "user", "content": text}


def saying(text):
    return {"model": "tiny", "extra_body": {"cache_salt": f"say:{text}"}}


def calling(name, **arguments):
    return saying(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")


def test_a_conversation_continues_by_id_by_reference_or_in_full(gpt):
    first = gpt.responses.create(**saying("<think>Hm</think>One."), input="a", instructions="Old.")
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    ways = [
        {"previous_response_id": first.id, "input": "b"},
        {"input": [user("a"), *references, user("b")]},
        {"input": [user("a"), *first.output, user("b")]},
    ]
    seconds = [gpt.responses.create(**saying("Two."), **way) for way in ways]
    assert len({each.usage.input_tokens for each in seconds}) == 1
    assert seconds[0].previous_response_id == first.id

    gpt.responses.delete(first.id)
    whole = [user("a"), *first.output, user("b"), *seconds[0].output, user("c")]
    expected = gpt.responses.create(**saying("."), input=whole).usage.input_tokens
    for second in seconds:
        third = gpt.responses.create(**saying("."), previous_response_id=second.id, input="c")
        assert third.usage.input_tokens == expected


def test_a_streamed_response_can_be_read_until_it_is_deleted(gpt):
    *_, last = gpt.responses.create(**saying("One."), input="a", stream=True)
    response = last.response
    assert gpt.responses.retrieve(response.id) == response
    gpt.responses.delete(response.id)
    for method in (gpt.responses.retrieve, gpt.responses.delete):
        with pytest.raises(openai.NotFoundError, match="has expired, was deleted"):
            method(response.id)


@pytest.mark.parametrize(("store", "key"), [(False, "key"), (True, "other")])
def test_nothing_is_found_after_store_false_or_with_another_key(gpt, store, key):
    response = gpt.responses.create(**saying("One."), input="a", store=store)
    responses = gpt.with_options(api_key=key).responses
    for method in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            method(response.id)
    with pytest.raises(openai.BadRequestError, match="has expired") as caught:
        responses.create(model="tiny", input="b", previous_response_id=response.id)
    assert caught.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="has expired"):
        responses.create(model="tiny", input=[{"id": response.output[0].id}])


def test_the_store_is_that_of_the_key_that_was_right(gpt, server):
    path = f"/v1/responses/{gpt.responses.create(**saying('.'), input='a').id}"
    for key, status in (("key", 200), ("other", 404)):
        headers = {"Authorization": "Bearer wrong", "x-api-key": key}
        assert server.request("GET", path, None, headers).status == status


def test_a_stream_that_the_client_stopped_can_be_referred_to(gpt, server):
    with gpt.responses.create(**saying("~" * 480), input="a", stream=True) as events:
        response_id = next(events).response.id
        item_id = next(event.item_id for event in events if event.type.endswith("text.delta"))
    wait_until(lambda: server.get(f"/v1/responses/{response_id}").status == 200)
    reply = server.post("/v1/responses", input=[{"id": item_id}], max_output_tokens=1)
    assert reply.status == 200, reply.text


def test_a_call_carries_its_namespace(gpt):
    request = {**calling("shell__run", cmd="ls"), "tools": [SHELL, NAMESPACE], "input": "a"}
    with gpt.responses.stream(**request) as stream:
        (added,) = (event.item for event in stream if event.type == "response.output_item.added")
        (call,) = stream.get_final_response().output
    assert (added.namespace, added.name) == (call.namespace, call.name) == ("shell", "run")
    assert json.loads(call.arguments) == {"cmd": "ls"}
    (plain,) = gpt.responses.create(**request | calling("run")).output
    assert (plain.namespace, plain.name) == (None, "run")


def test_a_custom_tool_gets_free_text(gpt):
    text = 'a "b"\n\\c'
    events = list(
        gpt.responses.create(**calling("patch", input=text), tools=[PATCH], input="a", stream=True)
    )
    assert [event.type.removeprefix("response.") for event in events[2:]] == [
        "output_item.added",
        "custom_tool_call_input.delta",
        "custom_tool_call_input.done",
        "output_item.done",
        "completed",
    ]
    (call,) = events[-1].response.output
    assert (call.type, call.name, events[2].item.input) == ("custom_tool_call", "patch", "")
    assert call.input == events[3].delta == events[4].input == text
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    second = gpt.responses.create(
        **saying("Done."), tools=[PATCH], previous_response_id=events[0].response.id, input=[result]
    )
    assert second.output_text == "Done."


def test_a_custom_tools_regex_is_enforced(gpt):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|x"}}
    response = gpt.responses.create(
        **calling("patch", input="12 monkeys"), tools=[tool], tool_choice=PATCH, input="a"
    )
    assert re.fullmatch("12[0-9]", response.output[0].input)


def test_the_clients_search_loads_tools(gpt):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    first = gpt.responses.create(**calling("tool_search", query="sh"), tools=[search], input="a")
    (call,) = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "sh"})
    found = {"type": "tool_search_output", "execution": "client", "tools": [NAMESPACE]}
    second = gpt.responses.create(
        **calling("shell__run"),
        tools=[search],
        input=[user("a"), call, found | {"call_id": call.call_id}],
    )
    assert second.output[0].namespace == "shell"


def test_a_hosted_tool_is_skipped_and_logged_once(gpt, server):
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    plain = gpt.responses.create(**saying("One."), input="a")
    for _ in range(2):
        response = gpt.responses.create(
            **saying("One."), tools=[{"type": "web_search"}], input=[user("a"), searched]
        )
        assert response.usage.input_tokens == plain.usage.input_tokens
    assert server.log.count("hosted tool web_search, which Stoker") == 1
    assert server.log.count("web_search_call") == 1
