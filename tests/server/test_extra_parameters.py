"""Other servers' and SDKs' parameters mean what Stoker's do, or are refused by name."""

import json

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage

from stoker.protocol.client_json import parse_client_json
from stoker.protocol.errors import RequestError
from stoker.router.gateway.parsing import parse_request
from stoker.server.openai.request import ChatBody, CompletionBody
from stoker.server.validation import join_errors, validation_errors

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "a"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
F, G = ({"name": name, "parameters": SCHEMA} for name in "fg")
CALL = {"name": "f", "arguments": "{}"}


def chat(**body):
    return ChatBody.model_validate({"messages": [USER]} | body).to_request()


def completion(**body):
    return CompletionBody.model_validate({"prompt": "a"} | body).to_request()


def tool(function):
    return {"type": "function", "function": function}


def allowing(mode, *names):
    tools = [tool({"name": name}) for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def structured(**structure):
    return {"structured_outputs": structure}


def refusal(make, **body):
    with pytest.raises((pydantic.ValidationError, RequestError)) as caught:
        make(**body)
    error = caught.value
    return str(
        error if isinstance(error, RequestError) else join_errors(validation_errors(error.errors()))
    )


@pytest.mark.parametrize("make", [chat, completion])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": json.dumps(SCHEMA)}, structured(json=SCHEMA)),
        ({"guided_choice": ["a"], "guided_decoding_backend": "auto"}, structured(choice=["a"])),
        ({"guided_regex": "a"}, structured(regex="a")),
        ({"regex": "a"}, structured(regex="a")),
        ({"grammar": 'root ::= "a"'}, structured(grammar='root ::= "a"')),
        ({"json_schema": SCHEMA, "grammar": ""}, structured(json=SCHEMA)),
        ({"format": SCHEMA}, structured(json=SCHEMA)),
        ({"format": "json"}, structured(json_object=True)),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, structured(json=SCHEMA)),
        ({"response_format": {"type": "json_object", "schema": {}}}, structured(json_object=True)),
        (structured(regex="a", disable_any_whitespace=False, json=None), structured(regex="a")),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"n_predict": 3, "n_cmpl": 2}, {"max_tokens": 3, "n": 2}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        (
            {"no_stop_trim": False, "include_stop_str_in_output": True},
            {"include_stop_str_in_output": True},
        ),
        ({"seed": -1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64}, {}),
        ({"cache_prompt": True, "verbosity": "low", "prompt_cache_options": {"ttl": "30m"}}, {}),
    ],
)
def test_another_spelling_makes_the_same_request(make, theirs, ours):
    one, other = (msgspec.structs.replace(make(**body), presets={}) for body in (theirs, ours))
    assert one == other


@pytest.mark.parametrize(
    ("body", "presets"),
    [
        ({"presence_penalty": None}, {}),
        ({"stop": [], "seed": -1}, {"stop": None, "seed": None}),
        ({"repeat_last_n": 64}, {"repeat_last_n": 64}),
        ({"repeat_last_n": -1}, {"repeat_last_n": None}),
    ],
)
def test_a_setting_that_is_off_or_idle_still_replaces_the_models_own(body, presets):
    assert chat(**body).presets == presets


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"functions": [F], "function_call": {"name": "f"}},
            {"tools": [tool(F)], "tool_choice": tool(F)},
        ),
        ({"functions": [F]}, {"tools": [tool(F)], "parallel_tool_calls": False}),
        (
            {"tools": [tool(F), tool(G)], "tool_choice": allowing("required", "g")},
            {"tools": [tool(G)], "tool_choice": "required"},
        ),
        (
            {"tools": [tool(F) | {"strict": True, "cache_control": {"type": "ephemeral"}}]},
            {"tools": [tool(F | {"strict": True})]},
        ),
        ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"reasoning": {"enabled": False}}, {"think": False}),
        ({"reasoning": {"effort": "low", "enabled": True}}, {"reasoning_effort": "low"}),
        ({"think": "low", "enable_thinking": True}, {"reasoning_effort": "low"}),
    ],
)
def test_another_spelling_makes_the_same_chat(theirs, ours):
    assert chat(**theirs) == chat(**ours)


def test_older_calls_refusals_and_prefills_reach_the_template():
    messages = [
        {"role": "assistant", "function_call": CALL},
        {"role": "function", "name": "f", "content": "result"},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": "Well", "prefix": True},
    ]
    (prompt,) = chat(messages=messages).prompts
    asked, answered, refused, _ = prompt.messages
    assert asked["tool_calls"] == [{"id": answered["tool_call_id"]} | tool(CALL)]
    assert (answered["role"], refused["content"]) == ("tool", "No.")
    assert (prompt.continue_final_message, prompt.add_generation_prompt) == (True, False)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [USER | {"images": ["aGk="]}]}, "messages[0].images is not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "image_url": "x"}]}]},
            "messages[0].content[0].image_url is not",
        ),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.schema is not"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "x": 1}}},
            "response_format.json_schema.x is not",
        ),
        ({"stream_options": {"x": 1}}, "stream_options.x is not"),
        (structured(regex="a", disable_any_whitespace=True), "only false is accepted"),
        ({"typical_p": 0.9, "best_of": 2}, "typical_p, best_of are not supported; for typical_p"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "disagree"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 4097}, "repeat_last_n must be"),
        ({"guided_regex": "a", "format": "json"}, "guided_regex and format ask for different"),
        ({"think": False, "reasoning_effort": "low"}, "reasoning_effort and think disagree"),
        ({"logit_bias": [["word", 1]]}, "token ids"),
        ({"tools": [tool(F)], "functions": [F]}, "not both"),
        ({"tools": [tool(F)], "tool_choice": allowing("auto", "g")}, "not in tools"),
    ],
)
def test_what_would_change_the_answer_is_refused(body, words):
    assert words in refusal(chat, **body)


def test_an_answer_can_be_sent_back_as_an_sdk_dumps_it(server):
    plain = {"role": "assistant", "content": "b"}
    dumped = ChatCompletionMessage(**plain, annotations=[]).model_dump()
    dumped |= {"parsed": None, "provider_specific_fields": {"refusal": None}, "images": []}
    tokens = [server.post("/tokenize", messages=[USER, each]).json for each in (plain, dumped)]
    assert tokens[0] == tokens[1]
    (prompt,) = chat(messages=[USER | {"name": "me", "own_key": 1}]).prompts
    assert prompt.messages == [USER | {"name": "me", "own_key": 1}]


def test_a_gateway_reads_the_prompt_past_what_it_does_not_know():
    body = {"messages": [USER | {"images": ["x"]}], "n_predict": 3, "x": 1, "n_cmpl": "many"}
    assert parse_request("POST", CHAT, json.dumps(body).encode()).request == chat(max_tokens=3)


def test_a_limit_of_minus_one_is_the_rest_of_the_context(server):
    answer = server.complete(prompt=[5] * 480, max_tokens=-1, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 32


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_offers_functions_gets_a_function_call(server, stream):
    function = {"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}}
    function["parameters"]["additionalProperties"] = False
    answer = server.client.chat.completions.create(
        model="tiny",
        messages=[USER],
        functions=[function],
        function_call={"name": "f"},
        stream=stream,
    )
    choices = [each.choices[0] for each in answer] if stream else answer.choices
    messages = [each.delta if stream else each.message for each in choices]
    calls = [message.function_call for message in messages if message.function_call]
    assert not any(message.tool_calls for message in messages)
    assert [call.name for call in calls if call.name] == ["f"]
    assert json.loads("".join(call.arguments for call in calls)) == {"a": 1}
    assert choices[-1].finish_reason == "function_call"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 7}, slice(-7, None)),
        ({"truncate_prompt_tokens": 7, "truncation_side": "right"}, slice(7)),
        ({"truncate_prompt_tokens": -1}, slice(-509, None)),
    ],
)
def test_a_prompt_is_cut_when_the_client_asks(server, tokenizer, fields, kept):
    text = "".join(f"{number} " for number in range(300))
    ids = tokenizer.encode(text).ids[kept]
    shared = {"max_tokens": 3, "temperature": 0, "return_token_ids": True, "echo": True}
    (cut,) = server.complete(prompt=text, **shared, **fields)["choices"]
    assert [cut] == server.complete(prompt=ids, **shared)["choices"]
    assert cut["prompt_token_ids"] == ids


def test_half_an_emoji_is_read_as_the_replacement_character(server):
    halved = server.post("/tokenize", messages=[{"role": "user", "content": "a\ud83d"}])
    assert halved.json == server.post("/tokenize", messages=[USER | {"content": "a\ufffd"}]).json


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", "\ud7ff", '"'])))
def test_only_lone_surrogates_are_replaced(pieces):
    text = "".join(pieces)
    expected = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    assert parse_client_json(json.dumps([text, {text: 1}])) == [expected, {expected: 1}]


@pytest.mark.parametrize(
    ("word", "text"), [("q", "zzzzzz"), ("qqq", "qqzqqz"), ("zq", "qqqqqq"), (" qq", "qzqzqz")]
)
def test_a_bad_word_is_never_completed(server, tokenizer, word, text):
    """The model wants q, and then z. The prompt's own q does not count."""
    bias = {tokenizer.token_to_id("q"): 100, tokenizer.token_to_id("z"): 50}
    answer = server.complete(prompt="q", logit_bias=bias, bad_words=[word], max_tokens=6)
    assert answer["choices"][0]["text"] == text
