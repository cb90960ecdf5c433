"""What the Responses and Messages APIs make of the requests that coding agents send."""

import json
from contextlib import suppress

import pytest
from pydantic import ValidationError
from support.valid_bodies import VALID, places

from stoker.protocol.errors import RequestError
from stoker.server.anthropic.request import CountBody, MessagesBody
from stoker.server.openai.responses_api.request import ResponsesBody

USER = {"role": "user", "content": "Hi"}
RUN = {"type": "function", "name": "run", "description": "Runs."}
SHELL = {"type": "namespace", "name": "shell", "description": "Commands.", "tools": [RUN]}
SEARCH, DEFERRED = {"name": "search"}, [{"name": name, "defer_loading": True} for name in "ab"]


def names(prompt):
    return [tool["function"]["name"] for tool in prompt.tools]


def responses_prompt(**body):
    return ResponsesBody(**{"input": "a", **body}).to_request().prompts[0]


def test_claude_codes_billing_line_stays_out_of_the_prompt():
    texts = ["x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief."]
    body = CountBody(system=[{"type": "text", "text": text} for text in texts], messages=[USER])
    assert body.to_prompt().messages == [{"role": "system", "content": "Be brief."}, USER]


def test_leading_developer_messages_are_joined_without_instructions():
    leading = [{"role": "developer", "content": text} for text in "ab"]
    (prompt,) = ResponsesBody(input=[*leading, USER]).to_request().prompts
    assert prompt.messages == [{"role": "developer", "content": "a\n\nb"}, USER]


def test_earlier_calls_have_the_names_and_arguments_that_the_model_knows():
    call = {"call_id": "1", "name": "run", "namespace": "shell"}
    items = [
        {"type": "function_call", **call, "arguments": "{}"},
        {"type": "custom_tool_call", **call, "input": "é\n"},
    ]
    (message,) = responses_prompt(input=items).messages
    assert [each["function"] for each in message["tool_calls"]] == [
        {"name": "shell__run", "arguments": "{}"},
        {"name": "shell__run", "arguments": '{"input": "é\\n"}'},
    ]


def test_all_that_describes_a_tool_reaches_the_model():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    tools = [SHELL, {"type": "custom", "name": "c", "format": grammar}]
    tools.append(RUN | {"output_schema": {"type": "integer"}})
    shown = [tool["function"]["description"] for tool in responses_prompt(tools=tools).tools]
    assert shown[0] == "shell: Commands.\n\nRuns."
    assert shown[1].endswith('start: "x"') and shown[2].endswith('{"type": "integer"}')
    body = CountBody(messages=[USER], tools=[SEARCH | {"input_examples": [{"q": 1}]}])
    assert body.to_prompt().tools[0]["function"]["description"].endswith('[{"q": 1}]')


def test_tool_choice_finds_tools_in_namespaces():
    tools, named = [SHELL, RUN | {"name": "other"}], {"type": "function", "name": "run"}
    request = ResponsesBody(input="a", tools=tools, tool_choice=named).to_request()
    assert request.tool_use.name == "shell__run"
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    request = ResponsesBody(input="a", tools=tools, tool_choice=allowed).to_request()
    assert request.tool_use.is_required and names(request.prompts[0]) == ["shell__run"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [SHELL, RUN | {"name": "shell__run"}]}, "is taken"),
        ({"tools": [SHELL | {"tools": [SHELL]}]}, "type 'namespace'"),
        ({"tools": [{"type": "custom", "name": "c", "format": {"type": "abnf"}}]}, "format must"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "'compaction'"),
        ({"input": []}, "empty"),
    ],
)
def test_what_cannot_be_translated_is_refused(body, words):
    with pytest.raises(RequestError, match=words):
        responses_prompt(**body)


def test_a_deferred_tool_is_shown_once_it_is_found():
    found = [{"type": "tool_reference", "tool_name": "b"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    tools = [SEARCH, *DEFERRED]
    assert names(CountBody(messages=[USER], tools=tools).to_prompt()) == ["search"]
    prompt = CountBody(messages=[USER | {"content": [result]}], tools=tools).to_prompt()
    assert (names(prompt), prompt.messages[0]["content"]) == (["search", "b"], "Tool found: b")
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    prompt = CountBody(messages=[USER], tools=[hosted, *tools]).to_prompt()
    assert names(prompt) == ["search", "a", "b"]


def test_system_messages_change_the_tools_and_the_effort_and_may_lapse():
    def system(content, **fields):
        return {"role": "system", "content": content, **fields}

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    messages = [USER, system("Old.", clear_at="next_user_message"), system(changes)]
    messages += [
        USER,
        system("New.", clear_at="next_user_message", output_config={"effort": "low"}),
    ]
    prompt = CountBody(messages=messages, tools=[SEARCH, *DEFERRED]).to_prompt()
    assert prompt.messages == [USER, USER, system("New.")]
    assert (names(prompt), prompt.template_kwargs["reasoning_effort"]) == (["a", "c"], "low")


def test_hints_change_nothing():
    hints = {
        "max_tool_calls": 3,
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "truncation": "auto",
    }
    assert ResponsesBody(input="a", **hints).to_request() == ResponsesBody(input="a").to_request()
    body, hints = {"messages": [USER], "max_tokens": 1}, {"speed": "fast", "inference_geo": "us"}
    assert MessagesBody(**body, **hints).to_request() == MessagesBody(**body).to_request()


NOTES = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"a": 1}, "index": 0}


@pytest.mark.parametrize("notes", [NOTES, {"novelty": [], "other": ""}])
def test_what_frameworks_leave_on_the_history_changes_nothing(notes):
    def responses(notes):
        text = {"type": "input_text", "text": "a", **notes}
        call = {"type": "function_call", "call_id": "1", "name": "run", "arguments": "{}", **notes}
        return responses_prompt(input=[USER | {"content": [text]}, call], tools=[RUN | notes])

    def messages(notes, **whole):
        call = {"type": "tool_use", "id": "1", "name": "search", "input": {}, **notes}
        answer = {"role": "assistant", "content": [call], **whole}
        return CountBody(messages=[USER, answer], tools=[SEARCH | notes]).to_prompt()

    assert responses(notes) == responses({})
    whole = {"id": "msg_1", "type": "message", "stop_reason": "tool_use", "usage": {"a": 1}}
    assert messages(notes, **whole) == messages({})


def test_a_speakers_name_reaches_the_template():
    named = USER | {"name": "Ada"}
    assert responses_prompt(input=[named], conversation="", prompt={}).messages == [named]


@pytest.mark.parametrize(
    ("kind", "path"), [(ResponsesBody, "/v1/responses"), (MessagesBody, "/v1/messages")]
)
def test_an_unknown_field_is_refused_at_any_depth(kind, path):
    def objects(value):
        """But for schemas and arguments, which may hold anything."""
        if isinstance(value, dict):
            yield value
            free = {"parameters", "input_schema", "schema"} | (
                {"input"} if "id" in value else set()
            )
            value = [each for key, each in value.items() if key not in free]
        for each in value if isinstance(value, list) else ():
            yield from objects(each)

    body = json.loads(json.dumps(VALID[path]))
    found = list(objects(body))
    assert len(found) > 8
    for each in found:
        each["novelty"] = 1
        with pytest.raises(ValueError, match="novelty is not supported"):
            kind(**body)
        del each["novelty"]


CUSTOM = {
    "type": "custom",
    "name": "c",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
}
BY_CLIENT = {"call_id": "1", "execution": "client"}
AGENT_RESPONSES = {
    "input": [
        USER,
        {"type": "custom_tool_call", "call_id": "1", "name": "c", "namespace": "n", "input": "a"},
        {"type": "tool_search_call", **BY_CLIENT, "arguments": {}},
        {"type": "tool_search_output", **BY_CLIENT, "tools": [SHELL]},
    ],
    "tools": [CUSTOM, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "namespace", "name": "shell"}, {"type": "custom", "name": "c"}],
    },
    "reasoning": {"effort": "low"},
}
FOUND = {"type": "tool_reference", "tool_name": "a"}
ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}}
AGENT_MESSAGES = {
    "messages": [
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [FOUND]}],
        },
        {"role": "system", "content": [ADDED], "output_config": {"effort": "low"}},
    ],
    "tools": [SEARCH | {"input_examples": [{}]}, *DEFERRED],
    "tool_choice": {"type": "tool", "name": "b"},
    "thinking": {"type": "adaptive"},
    "max_tokens": 1,
}


@pytest.mark.parametrize(
    ("kind", "valid"), [(ResponsesBody, AGENT_RESPONSES), (MessagesBody, AGENT_MESSAGES)]
)
def test_a_value_of_the_wrong_type_is_the_clients_error(kind, valid):
    body = json.loads(json.dumps(valid))
    kind(**body).to_request()
    for holder, key in list(places(body)):
        right = holder[key]
        for holder[key] in (None, 1, "", "x", [], [1], [{}], {}, {"a": 1}):
            with suppress(RequestError, ValidationError):
                kind(**body).to_request()
        holder[key] = right


def test_loose_forms_that_the_first_release_took_are_taken():
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "thinking": {}}
    assert MessagesBody.model_validate(chat).to_prompt().template_kwargs["enable_thinking"]
    assert ResponsesBody.model_validate({"input": "a", "store": "false"}).store is False
